"""Reads text as any system's editor or shell saves it."""

import codecs

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes) -> str:
    """Drops a byte order mark and turns CRLF into LF. Raises `ValueError` rather than guess a code page."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        name = encoding.removesuffix("-sig").upper()
        raise ValueError(f"line {line} is not valid {name}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is binary or UTF-16 without a mark; save it as UTF-8")
    return text.replace("\r\n", "\n")
