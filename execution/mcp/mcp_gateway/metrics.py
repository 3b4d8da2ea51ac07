"""Prometheus metrics. Calls are counted from the home's journals, so those of every proxy and hook count too."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf, nan

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from daemon_runtime.audit.chain import journal_ids, open_journal, read_lines
from daemon_runtime.audit.shipper import backlog
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.store.protocol import Record
from mcp_gateway.services import Services

_CALL_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)
_CONSENT_BUCKETS = (0.1, 1, 5, 15, 30, 60, 120, 300)


def _or_nan(read: Callable[[], float]) -> Callable[[], float]:
    """During an outage the other figures are needed most."""

    def value() -> float:
        with suppress(GrantgateError, OSError):
            return read()
        return nan

    return value


class Metrics:
    """Counts from the moment that it is made."""

    def __init__(self, services: Services, session_count: Callable[[], int]) -> None:
        self._services = services
        self._home = home = services.location.home
        self._lock = threading.Lock()
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._decisions = Counter(
            "grantgate_decisions", "Calls decided on this host.", ["result", "decision"], registry=registry
        )
        self._call_seconds = Histogram(
            "grantgate_call_latency_seconds", "From an allowed call's decision to its outcome.", ["outcome"],
            buckets=_CALL_BUCKETS, registry=registry,
        )  # fmt: skip
        self._consent_seconds = Histogram(
            "grantgate_consent_latency_seconds", "How long a call waited for consent.", ["answer"],
            buckets=_CONSENT_BUCKETS, registry=registry,
        )  # fmt: skip
        gauges: list[tuple[str, str, Callable[[], float]]] = [
            ("backlog_records", "Calls on this host of which the store lacks something.", lambda: backlog(home)),
            ("policy_age_seconds", "Since this host last read its policy from the store.", self._policy_age),
            ("pending_prompts", "Calls that wait for a person.", lambda: len(services.broker.pending())),
            ("gateway_sessions", "Agents' open sessions at this gateway.", session_count),
        ]
        for name, meaning, read in gauges:
            Gauge(f"grantgate_{name}", meaning, registry=registry).set_function(_or_nan(read))
        self._offsets: dict[str, int] = {}
        for chain_id in journal_ids(home):
            if file := open_journal(home, chain_id):
                with file:
                    self._offsets[chain_id] = file.seek(0, 2)
        self._finished = set(journal_ids(home, shipped=True))

    def _policy_age(self) -> float:
        refreshed_at = self._services.policy_state().get("refreshed_at", -inf)
        return max(time.time() - float(refreshed_at), 0) if self._services.location.is_remote else 0

    def _count(self, record: Record) -> None:
        if "result" in record:
            self._decisions.labels(record["result"], record.get("decision")).inc()
        if "latency_ms" in record:
            self._call_seconds.labels(record.get("outcome")).observe(record["latency_ms"] / 1000)
        if "consent_latency_ms" in record:
            self._consent_seconds.labels(record.get("consent")).observe(record["consent_latency_ms"] / 1000)

    def _catch_up(self) -> None:
        # In this order, a journal that is moved meanwhile is in both lists, and not in neither.
        live, shipped = journal_ids(self._home), set(journal_ids(self._home, shipped=True))
        for chain_id in {*live, *shipped} - self._finished:
            if file := open_journal(self._home, chain_id):
                with file:
                    offset = self._offsets.get(chain_id, 0)
                    for line in read_lines(file, chain_id, offset, number=min(offset, 1)):
                        self._offsets[chain_id] = line.end
                        if line.record:
                            self._count(line.record)
        self._offsets = {chain_id: self._offsets.get(chain_id, 0) for chain_id in live if chain_id not in shipped}
        self._finished = shipped

    def scrape(self) -> bytes:
        with self._lock:
            self._catch_up()
            return generate_latest(self._registry)
