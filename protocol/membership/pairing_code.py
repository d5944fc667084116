"""The code that a new machine shows, and that its owner types on a member."""

import re
import unicodedata
from random import Random

from peerd.protocol.errors import InvalidRequest

_ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"  # Crockford's, in which no two look alike
_LOOKALIKES = str.maketrans("OIL", "011")
_LENGTH = 8
_LABEL_LENGTH = 2


def new_code(random: Random) -> str:
    return _grouped("".join(random.choice(_ALPHABET) for _ in range(_LENGTH)))


def parse_code(text: str) -> str:
    plain = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text)).upper().translate(_LOOKALIKES)
    if len(plain) != _LENGTH or not set(plain) <= set(_ALPHABET):
        raise InvalidRequest(
            f"that is not a pairing code, which has {_LENGTH} letters and digits, and no U. "
            "`peerd --pair` shows one on the new machine."
        )
    return _grouped(plain)


def label_of(code: str) -> str:
    """The part that is public, and tells waiting machines apart. The other 30 bits are secret."""
    return code[:_LABEL_LENGTH]


def _grouped(plain: str) -> str:
    return f"{plain[:4]}-{plain[4:]}"
