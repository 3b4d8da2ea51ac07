"""One call's story: who made it, under which policy, who approved it, and how it ended."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

from msgspec import Struct

from daemon_runtime.admin.history.reading import PastPolicy, policy_at
from daemon_runtime.audit.digests import KEYED, DigestKey, policy_digest
from daemon_runtime.audit.follower import TrailReader, is_running
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.home import Home
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.subject import Identity
from daemon_runtime.store.protocol import EntityStore, Record, RecordQuery

_SHOWN_CHANGES = 5


class NoSuchCall(InputError):
    def __init__(self) -> None:
        super().__init__("no record has that call id; `grantgate audit` lists the ids, and pruned calls are gone")


class PolicyThen(Struct, frozen=True):
    grants: list[dict[str, Any]]
    roles: dict[str, dict[str, Any]]
    acl: list[dict[str, str]]
    changes: list[dict[str, Any]]
    """The last few that led to it, oldest first."""
    matches: bool | None
    """Whether it has the record's `policy_digest`. None where the record has none."""


class Story(Struct, frozen=True):
    record: Record
    op: str
    """The capability that names exactly this call."""
    policy: PolicyThen | None
    lines: list[tuple[str, str]]
    """The same for a person: a label and a text. A line without a label goes on from the one above."""


def find_call(read: TrailReader, call_id: str) -> Record:
    if record := next(read(RecordQuery(call_id=call_id.strip().lower(), newest_first=True, limit=1)), None):
        return record
    raise NoSuchCall


def tell_story(store: EntityStore | None, record: Record) -> Story:
    """Without a store, the policy is left out."""
    past, policy = None, None
    if store and record.get("observed_at"):
        caller = Identity(
            subject=record.get("agent_sub"), operator=record.get("operator", ""), thumbprint=record.get("thumbprint")
        )
        past = policy_at(store, caller, record["observed_at"])
        policy = _policy_then(past, record.get("policy_digest"))
    call = Call(str(record.get("mcp_server")), str(record.get("tool_name")), {}, kind=record.get("kind", "tool"))
    lines = [*_call_lines(record, call), *_consent_lines(record), *_outcome_lines(record)]
    if past and policy:
        lines += _policy_lines(past, policy)
    if record.get("chain_id"):
        lines.append(("journal", f"{record['chain_id']}, line {int(record.get('chain_seq', 0)) + 1}"))
    return Story(record, call.op, policy, lines)


def _policy_then(past: PastPolicy, digest: str | None) -> PolicyThen:
    policy = past.policy
    return PolicyThen(
        grants=[dict(grant.fields) for grant in policy.grants],
        roles={name: dict(role.fields) for name, role in policy.roles.items()},
        acl=[{"operator": it.operator, "agent": it.agent, "tool": it.tool, "effect": it.effect} for it in policy.acl],
        changes=[entry.as_json() for entry in past.changes[-_SHOWN_CHANGES:]],
        matches=policy_digest(policy) == digest if digest else None,
    )


def _labelled(label: str, texts: list[Any]) -> Iterator[tuple[str, str]]:
    return ((label if number == 0 else "", str(text)) for number, text in enumerate(texts))


def _present(record: Record, **labels: str) -> Iterator[tuple[str, str]]:
    return ((label, str(record[name])) for name, label in labels.items() if record.get(name))


def _call_lines(record: Record, call: Call) -> Iterator[tuple[str, str]]:
    yield from _present(record, call_id="call", observed_at="decided")
    yield "agent", record.get("agent_sub") or "none was named"
    yield from _present(record, subagent="sub-agent", operator="operator", thumbprint="proved key", run_id="run")
    yield from _present(record, session_id="session", traceparent="trace", only="narrowed to")
    yield "called", call.op
    yield from _present(record, args_summary="arguments")
    yield from _labelled("commands", record.get("commands", []))
    yield from _present(record, folder="folder", cwd="current folder", sandbox="sandbox")
    yield "result", f"{record.get('result')} in mode {record.get('mode')} ({record.get('decision')})"
    yield from _present(record, reason="reason", grant_id="grant")
    if marks := record.get("marks"):
        yield "marked the run", ", ".join(map(str, marks))


def _consent_lines(record: Record) -> Iterator[tuple[str, str]]:
    if answer := record.get("consent"):
        by = f" by {record['consent_by']}" if record.get("consent_by") else ""
        waited = f", after {ms / 1000:.1f} s" if (ms := record.get("consent_latency_ms")) else ""
        yield "consent", f"{answer}{by}{waited}"
        if approvers := record.get("approvers"):
            yield "approvers", f"{', '.join(map(str, approvers))} (each proved by a token)"
        yield from _present(record, consent_id="prompt")


def _outcome_lines(record: Record) -> Iterator[tuple[str, str]]:
    if record.get("result") == "denied":
        yield "outcome", "it did not run"
    elif is_running(record):
        yield "outcome", "unknown: it is still running, or its end was not seen"
    else:
        yield "outcome", f"{record.get('outcome')}, after {record.get('latency_ms', 0):,.1f} ms"
    if "result_digest" in record:
        yield "came back", f"{int(record.get('result_bytes', 0)):,} bytes, {record['result_digest']}"


def _policy_lines(past: PastPolicy, policy: PolicyThen) -> Iterator[tuple[str, str]]:
    standing = {
        True: "as it stood; it has the record's digest",
        False: "as the store's history has it, which differs from what decided; the host's copy may have lagged",
        None: f"as the store's history has it{'' if past.is_certain else ', which cannot date every change'}",
    }
    parts = [*(("grant", it) for it in policy.grants), *(("role", it) for it in policy.roles.values())]
    texts = [f"{kind} {exact_json.encode(fields).decode()}" for kind, fields in parts]
    texts += ("ACL row {effect} {tool} for {agent} of {operator}".format(**row) for row in policy.acl)
    yield from _labelled("policy", [standing[policy.matches], *(texts or ["no grant named the agent"])])
    changes = [
        f"{(it.changed_at or 'undated')[:19]}  {it.action} of {it.revision.kind} {it.revision.name}"
        f" by {it.author or 'another program'}{f': {it.reason}' if it.reason else ''}"
        for it in past.changes[-_SHOWN_CHANGES:]
    ]
    yield from _labelled("last changes", changes)


def has_digest(home: Home, record: Record, field: str, text: bytes) -> bool:
    """Whether `text` is the JSON behind the record's `args_digest` or `result_digest`."""
    if not (digest := record.get(field)):
        raise InputError(f"this call's record has no `{field}`, so there is nothing to compare with")
    try:
        value = exact_json.decode(text := text.removeprefix(b"\xef\xbb\xbf").strip())
    except exact_json.DECODE_ERRORS as error:
        raise InputError(f"the file to compare is not JSON ({error}); save the value as JSON in UTF-8") from None
    # A server's result is digested as it was written.
    spellings = [exact_json.canonical(value), exact_json.encode(value), text]
    if not digest.startswith(KEYED):
        return any(sha256(it).hexdigest() == digest for it in spellings)
    if (key := DigestKey.read(home)) is None or not key.made(digest):
        raise InputError("this home lacks the key of that digest; run this in the home that recorded the call")
    return any(key.digest(record["call_id"], it) == digest for it in spellings)
