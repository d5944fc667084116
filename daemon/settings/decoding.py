"""Reads text as any system's editor or shell saves it."""

import json


def decode_text(data: bytes) -> str:
    """Drops a byte order mark and turns CRLF into LF. Raises `ValueError` rather than guess a code page."""
    try:
        text = data.decode(encoding := json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ValueError(f"line {line} is not valid {error.encoding.upper()}; save it as UTF-8") from None
    if "\0" in text or encoding.endswith(("-le", "-be")):  # the name of a guess from NUL bytes
        raise ValueError("it holds NUL bytes, so it is binary or UTF-16 without a mark; save it as UTF-8")
    return text.replace("\r\n", "\n")
