"""Keeps deliveries within half of Neotoma's write limit, which all clients of one user share.

The state is a file in the home, so that the worker and `grantgate sync` count together.
"""

import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from daemon_runtime.home import write_atomically
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.schemas import name_digest

# No header, and no clock that was set back, stops deliveries for longer.
_LONGEST_WAIT = 120.0


class _RateState(msgspec.Struct):
    limit: int = 120
    window: float = 60.0
    sent_at: list[float] = []
    not_before: float = 0.0


def number(text: str | None) -> int | None:
    return int(text) if text and text.strip().isdecimal() and len(text) < 10 else None


class RateLimiter:
    def __init__(self, location: StoreLocation) -> None:
        self._path = location.home.path / f"rate-limit-{name_digest(location.url)[:12]}.json"

    def _read(self) -> _RateState:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._path.read_bytes(), type=_RateState)
        return _RateState()

    def delay(self) -> float:
        """Seconds until the next delivery may go."""
        state = self._read()
        share = max(state.limit // 2, 1)
        free_at = state.sent_at[-share] + state.window if len(state.sent_at) >= share else 0.0
        return min(max(free_at - time.time(), state.not_before - time.time(), 0.0), _LONGEST_WAIT)

    def count_write(self, headers: Mapping[str, str], retry_after: float | None) -> None:
        """The headers tell what other hosts and clients have used."""
        state, now = self._read(), time.time()
        state.limit = number(headers.get("ratelimit-limit")) or state.limit
        state.window = number(headers.get("ratelimit-policy", "").partition(";w=")[2]) or state.window
        state.sent_at = [*(at for at in state.sent_at if now - state.window < at <= now), now]
        remaining = number(headers.get("ratelimit-remaining"))
        half_used = remaining is not None and remaining <= state.limit / 2
        reset = number(headers.get("ratelimit-reset")) if half_used else None
        state.not_before = now + (retry_after if retry_after is not None else reset or 0)
        # A full disk must not keep the journals from being shipped.
        with suppress(OSError):
            write_atomically(self._path, msgspec.json.encode(state))
