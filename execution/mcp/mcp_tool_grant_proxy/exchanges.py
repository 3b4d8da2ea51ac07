"""The client's requests that await an answer, and the one way in which each gets it."""

from collections.abc import Callable

from msgspec import Struct

from daemon_runtime.gate.gate import Ticket
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.fields import Number, as_number
from mcp_tool_grant_proxy import messages
from mcp_tool_grant_proxy.messages import Id, Message

Send = Callable[[bytes], None]

MOST_OPEN = 100_000
MOST_OPEN_BYTES = 256 << 20
_REMEMBERED_TOKENS = 1024


def _bounded(value: object) -> Number | None:
    """Adding to a larger number could overflow a Decimal."""
    return number if (number := as_number(value)) is not None and -(10**18) < number < 10**18 else None


class BatchAnswer:
    """Gathers the answers to an array of requests, which revision 2025-03-26 wants back as one array."""

    def __init__(self, to_client: Send) -> None:
        self._to_client = to_client
        self._answers: list[bytes] = []
        self._awaited = 1  # the reading of the array itself

    def expect(self) -> None:
        self._awaited += 1

    def add(self, answer: bytes) -> None:
        self._answers.append(answer.rstrip())

    def done(self) -> None:
        self._awaited -= 1
        if not self._awaited and self._answers:
            self._to_client(b"[%b]\n" % b",".join(self._answers))


class Exchange(Struct, gc=False):
    id: Id
    method: str
    message: Message
    size: int
    batch: BatchAnswer | None
    junk_before: int
    token: Id | None = None
    call: Call | None = None
    ticket: Ticket | None = None
    forwarded: bool = False
    consent_frames: tuple[Id, ...] = ()
    """The `call_id`s, as the server wrote them, of its questions that await our answer."""
    last_progress: Number = -1
    own_progress: int = 0
    """How many progress notices we sent, by which the server's values are raised so that they keep rising."""
    progress_due: float = 0.0
    recheck_due: float = 0.0
    """When a pinned tool may next be listed again, while a person is asked about it."""


class Exchanges:
    def __init__(self, to_client: Send) -> None:
        self.open: dict[Id, Exchange] = {}
        self._to_client = to_client
        self._bytes = 0
        self._by_token: dict[Id, Exchange] = {}
        self._silenced: dict[Id, None] = {}

    def begin(self, exchange: Exchange) -> str | None:
        """Returns why not, if the request cannot be taken."""
        if exchange.id in self.open:
            return "this id belongs to a request that is still open; give each request an id of its own"
        if len(self.open) >= MOST_OPEN or self._bytes + exchange.size > MOST_OPEN_BYTES:
            return (
                f"too many requests are open (at most {MOST_OPEN}, and {MOST_OPEN_BYTES >> 20} MiB); wait for answers"
            )
        self.open[exchange.id] = exchange
        self._bytes += exchange.size
        if exchange.batch:
            exchange.batch.expect()
        if exchange.token is not None:
            self._by_token[exchange.token] = exchange
            self._silenced.pop(exchange.token, None)
        return None

    def end(self, exchange: Exchange, answer: bytes | None) -> None:
        """Without an answer the request was cancelled, and nothing more is sent for it."""
        if exchange.batch is not None:
            if answer:
                exchange.batch.add(answer)
            exchange.batch.done()
        elif answer:
            self._to_client(answer)
        del self.open[exchange.id]
        self._bytes -= exchange.size
        if exchange.token is not None:
            self._by_token.pop(exchange.token, None)

    def silence(self, exchange: Exchange) -> None:
        """Drops the progress that a server goes on sending for a request that we ended."""
        if exchange.token is not None:
            self._silenced[exchange.token] = None
            if len(self._silenced) > _REMEMBERED_TOKENS:
                del self._silenced[next(iter(self._silenced))]

    def report_waiting(self, exchange: Exchange, text: str) -> None:
        if exchange.token is not None:
            exchange.last_progress += 1
            exchange.own_progress += 1
            params = {"progressToken": exchange.token, "progress": exchange.last_progress, "message": text}
            self._to_client(messages.notification("notifications/progress", params))

    def relay_progress(self, params: Message, line: bytes) -> None:
        token = params.get("progressToken")
        if not messages.is_id(token) or token in self._silenced:
            return
        # A task's progress goes on after its request was answered.
        exchange, progress = self._by_token.get(token), _bounded(params.get("progress"))  # type: ignore[arg-type]
        if exchange and progress is not None:
            exchange.last_progress = progress + exchange.own_progress
            if exchange.own_progress:
                raised = {"progress": exchange.last_progress}
                if (total := _bounded(params.get("total"))) is not None:
                    raised["total"] = total + exchange.own_progress
                line = messages.notification("notifications/progress", params | raised)
        self._to_client(line)
