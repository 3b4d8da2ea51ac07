"""What `doctor` reports."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    check: str
    level: Literal["ok", "warn", "fail"]
    detail: str
    """Unless all is well, it ends in the remedy."""
