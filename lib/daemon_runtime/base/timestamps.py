"""Times and durations as people write them and as records hold them. Reads no clock."""

import re
from datetime import UTC, date, datetime

from daemon_runtime.base.errors import InputError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION = r"(\d{1,9}(?:\.\d{1,6})?) *(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?)"


class AmbiguousDuration(InputError):
    """Says more than a caller's own message about its argument could."""


def format_time(seconds: float) -> str:
    """Fixed-width UTC, so that text order is time order in every store."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def parse_time(value: object) -> float:
    """An ISO 8601 date or time, in seconds since the epoch. Without an offset it is UTC."""
    text = value.isoformat() if isinstance(value, date) else value
    try:
        moment = datetime.fromisoformat(text.strip().upper() if isinstance(text, str) else "")
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).astimezone(UTC).timestamp()
    except (ValueError, OverflowError):
        raise InputError(f"{value!r} is not a time; write it as 2027-01-31 or 2027-01-31T09:30:00Z") from None


def parse_duration(value: object) -> float:
    """`90s`, `5m`, `24h`, `7d` or `2w`, in seconds."""
    match = re.fullmatch(_DURATION, value.strip().lower()) if isinstance(value, str) else None
    if match is None:
        raise InputError(f"{value!r} is not a duration; write it as 90s, 5m, 24h or 7d")
    if str(value).strip().endswith("M"):
        remedy = f"write {match[1]}m for minutes, or {float(match[1]) * 30:g}d for months of 30 days"
        raise AmbiguousDuration(f"{value!r} could mean minutes or months; {remedy}")
    return float(match[1]) * _SECONDS[match[2][0]]


def parse_moment(text: str, now: float) -> str:
    """An ISO time, or a duration counted back from `now`, as records hold times."""
    if re.fullmatch(_DURATION, text.strip().lower()):
        return format_time(max(0.0, now - parse_duration(text)))
    try:
        return format_time(parse_time(text))
    except InputError:
        raise InputError(
            f"{text!r} is not a time; write an age such as 2h or 7d, or a date such as 2027-01-31"
        ) from None


def format_duration(seconds: float) -> str:
    """The largest unit that keeps at least two of itself."""
    for unit in "dhm":
        if seconds >= 2 * _SECONDS[unit]:
            return f"{seconds / _SECONDS[unit]:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"
