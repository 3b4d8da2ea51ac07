"""What came of asking a person."""

from typing import Any

from msgspec import Struct


class ConsentOutcome(Struct, frozen=True):
    answer: str
    by: str | None = None
    latency_ms: float = 0.0

    def fields(self) -> dict[str, Any]:
        return {"consent": self.answer, "consent_by": self.by, "consent_latency_ms": round(self.latency_ms, 3)}
