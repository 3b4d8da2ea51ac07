"""JSON whose numbers keep their digits: fractions are `Decimal`, integers are unbounded."""

from decimal import Decimal
from hashlib import sha256
from typing import Any

import msgspec

decode = msgspec.json.Decoder(float_hook=Decimal).decode
encode = msgspec.json.Encoder(decimal_format="number").encode
encode_lines = msgspec.json.Encoder(decimal_format="number").encode_lines
# Compact and key-sorted: what digests are taken of.
canonical = msgspec.json.Encoder(decimal_format="number", order="sorted").encode

# All that `decode` raises for bad input. ArithmeticError is an exponent beyond Decimal's range.
DECODE_ERRORS = (ValueError, ArithmeticError, RecursionError, msgspec.DecodeError)
# Well within what every Python can recurse through.
MOST_DEPTH = 200


def is_too_deep(value: dict[str, Any] | list[Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MOST_DEPTH):
        level = [
            child
            for holder in level
            for child in (holder.values() if type(holder) is dict else holder)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True


def digest(value: Any) -> str:
    return sha256(canonical(value)).hexdigest()


def plain_copy(value: Any) -> Any:
    """A Python value as JSON would carry it to a tool. Raises for what JSON cannot hold."""
    return msgspec.json.decode(encode(value))


def by_value(value: Any) -> Any:
    """A copy whose fractions are floats, however they were written."""
    return msgspec.json.Decoder(float_hook=float).decode(encode(value))
