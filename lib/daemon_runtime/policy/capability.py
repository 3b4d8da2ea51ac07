"""One entry of a grant's `capabilities`, or of its `deny`."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, Any

import msgspec

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.exact_json import digest
from daemon_runtime.base.spelling import near_miss, snake_case
from daemon_runtime.base.timestamps import parse_time
from daemon_runtime.policy.builtins import COMMAND_TOOLS, current_name
from daemon_runtime.policy.calls import BUILTIN, KINDS, Kind, split_label
from daemon_runtime.policy.consent import Consent, parse_consent
from daemon_runtime.policy.constraints import Constraints, intended_key, is_constraint_key, parse_constraints
from daemon_runtime.policy.limits import OWN, Limit, Purse, parse_limits
from daemon_runtime.policy.marks import parse_marks

if TYPE_CHECKING:
    from daemon_runtime.policy.shell.rule_set import RuleSet

KEYS = ("op", "param_constraints", "consent", "limits", "rules", "marks", "expires_at")
DENY_KEYS = ("op", "param_constraints", "rules", "after", "expires_at")
# The ops that Neotoma itself knows. It drops a grant that has any other.
NEOTOMA_OPS = (
    "store", "store_structured", "create_relationship", "correct", "retrieve",
    "github_harness:read", "github_harness:write", "github_harness:*",
)  # fmt: skip
OP_FORMS = "tool:<server>:<tool>, builtin:<Name>, resource:<server>:<uri> or prompt:<server>:<name>"
_OTHER_NAMES = {
    "constraints": "param_constraints", "params": "param_constraints", "parameter_constraints": "param_constraints",
    "budget": "limits", "budgets": "limits", "require_consent": "consent", "requires_consent": "consent",
    "expires": "expires_at", "expiry": "expires_at", "expiration": "expires_at", "until": "expires_at",
}  # fmt: skip
_FORMS_BY_KIND = {
    "tool": "tool:<server>:<tool>, tool:<server>:* or tool:*",
    "builtin": "builtin:<Name> or builtin:*",
    "resource": "resource:<server>:<uri glob>",
    "prompt": "prompt:<server>:<name glob>",
}


class Capability(msgspec.Struct, frozen=True, eq=False):
    op: str
    entry: Mapping[str, Any]
    """As stored."""
    kind: Kind | None = None
    """None for an op that is not ours, such as Neotoma's `retrieve`."""
    server: str = ""
    name: str = ""
    constraints: Constraints = Constraints()
    consent: Consent | None = None
    """None where it says nothing, and so inherits."""
    limits: tuple[Limit, ...] = ()
    rules: "RuleSet | None" = None
    """The commands of a shell that it speaks of."""
    marks: frozenset[str] = frozenset()
    """Put on the run by a call that it speaks of."""
    after: frozenset[str] = frozenset()
    """A deny applies only once the run has all of these."""
    expires_at: float = inf
    ignored: tuple[str, ...] = ()
    problem: str = ""
    """Why this entry is malformed. It then denies every call that it could have spoken of."""

    @property
    def asks(self) -> bool:
        return self.consent is not None and self.consent.when != "never"

    @property
    def has_conditions(self) -> bool:
        return bool(self.constraints.checks) or self.rules is not None or bool(self.after)

    @property
    def is_bare(self) -> bool:
        return not (self.problem or self.has_conditions or self.limits or self.asks)

    @property
    def drops_constraints(self) -> bool:
        return self.entry.get("param_constraints") == {}

    @property
    def drops_limits(self) -> bool:
        return self.entry.get("limits") == []


def entries_of(raw: object, key: str = "capabilities") -> list[Mapping[str, Any]]:
    """The entries of a `capabilities` or `deny` value, in any of the shapes that stores hold."""
    if isinstance(raw, str):
        try:
            raw = msgspec.json.decode(raw) if raw.lstrip().startswith(("[", "{")) else raw.split(",")
        except msgspec.DecodeError:
            raise InputError(f"`{key}` holds broken JSON; write it as a list") from None
    if not isinstance(raw, list):
        raise InputError(f'`{key}` must be a list, as in ["tool:github:*"]')
    entries = [{"op": item.strip()} if isinstance(item, str) else item for item in raw if item != ""]
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, Mapping) or not isinstance(entry.get("op"), str):
            raise InputError(f'entry {number} of `{key}` has no `op`; write it as {{"op": "tool:<server>:<tool>"}}')
    return [entry for entry in entries if entry["op"].strip() or len(entry) > 1]


def parse_op(text: str) -> tuple[str, Kind | None, str, str]:
    """(op, kind, server, name), with the op in its usual spelling. Raises nothing: see `op_problem`."""
    head, target = split_label(text)
    meant = head.lower() if head.lower() in KINDS else near_miss(head, KINDS) if ":" in text else None
    kind = next((kind for kind in KINDS if kind == meant), None)
    if kind is None:
        return text.strip(), None, "", ""
    if kind == "builtin":
        return f"builtin:{current_name(target)}", kind, BUILTIN, current_name(target)
    if kind == "tool" and target in ("*", "*:*"):
        return "tool:*", kind, "*", "*"
    server, name = split_label(target)
    return f"{kind}:{server}:{name}", kind, server, name


def op_problem(capability: Capability) -> str:
    kind, server, name, written = capability.kind, capability.server, capability.name, capability.entry["op"]
    if kind is None:
        return f"`{written}` is not an op; write {OP_FORMS}"
    stray_star = ("*" in server and capability.op != "tool:*") or (kind in ("tool", "builtin") and "*" in name != "*")
    if (
        split_label(written)[0].lower() != kind
        or not (server and name)
        or stray_star
        or (server, "(" in name) == (BUILTIN, True)
    ):
        return f"`{written}` is not a capability; write {_FORMS_BY_KIND[kind]}"
    return ""


def parse_capability(entry: Mapping[str, Any], recipients: Sequence[str] = (), purse: Purse = OWN) -> Capability:
    """Never raises: a malformed entry carries its `problem`."""
    op, kind, server, name = parse_op(entry["op"])
    capability = Capability(op, entry, kind, server, name)
    if kind is None:
        return capability
    try:
        if problem := op_problem(capability):
            raise InputError(problem)
        return _with_terms(capability, recipients, purse) if len(entry) > 1 else capability
    except InputError as error:
        return msgspec.structs.replace(capability, problem=str(error))


def parse_denial(entry: Mapping[str, Any], recipients: Sequence[str] = ()) -> Capability:
    """Raises InputError where not even its op can be read. With any other `problem` it denies all of its op."""
    denial = parse_capability({key: value for key, value in entry.items() if key != "after"}, recipients)
    if problem := op_problem(denial):
        raise InputError(f"in `deny`, {problem}")
    if stray := next((key for key in entry if key not in DENY_KEYS), None):
        problem = denial.problem or f"`{stray}` has no meaning in a deny; it takes {', '.join(DENY_KEYS)}"
    elif denial.constraints.optional:
        problem = (
            "`optional` in a deny could mean that a call without the argument is denied, or that it is let through;"
            " for the first remove `optional`, and for the second write `json_schema` with `required`"
        )
    try:
        after = parse_marks("after", entry["after"]) if "after" in entry else frozenset()
    except InputError as error:
        after, problem = frozenset(), str(error)
    return msgspec.structs.replace(denial, entry=entry, after=after, problem=problem or denial.problem)


def _with_terms(capability: Capability, recipients: Sequence[str], purse: Purse) -> Capability:
    entry = capability.entry
    unknown = [str(key) for key in entry if key not in KEYS]
    for key in unknown:
        if meant := _OTHER_NAMES.get(snake_case(key)) or near_miss(key, KEYS[1:]):
            raise InputError(f"unknown key `{key}`; write `{meant}`")
        if key in ("after", "unless", "approvers", "quorum", "wait"):
            raise InputError(f"`{key}` has no effect beside `op`; put it inside `consent`, or the entry under `deny`")
        if is_constraint_key(key) or intended_key(key):
            raise InputError(f"`{key}` has no effect beside `op`; put it inside `param_constraints`")
    raw_constraints = entry.get("param_constraints")
    constraints = parse_constraints({} if raw_constraints is None else raw_constraints, recipients)
    rules = _rules(capability, entry["rules"]) if "rules" in entry else None
    condition = digest([raw_constraints or None, entry.get("rules")])[:16] if "limits" in entry else ""
    return msgspec.structs.replace(
        capability,
        constraints=constraints,
        consent=parse_consent(entry["consent"], recipients) if "consent" in entry else None,
        limits=parse_limits(capability.op, entry.get("limits", []), condition, purse),
        rules=rules,
        marks=parse_marks("marks", entry.get("marks", [])),
        expires_at=_expiry(entry["expires_at"]) if "expires_at" in entry else inf,
        ignored=(*unknown, *constraints.ignored),
    )


def _expiry(value: object) -> float:
    try:
        return parse_time(value)
    except InputError as error:
        raise InputError(f"`expires_at`: {error}") from None


def _rules(capability: Capability, value: object) -> "RuleSet":
    from daemon_runtime.policy.shell.rule_set import RuleSet  # few of a proxy's callers have a shell

    if capability.kind != "builtin" or capability.name not in COMMAND_TOOLS:
        raise InputError("`rules` apply to a shell such as builtin:Bash; limit other tools with `param_constraints`")
    if not isinstance(value, list) or not all(isinstance(rule, str) and rule.strip() for rule in value):
        raise InputError('`rules` must be a list of commands, as in ["git status:*"]')
    return RuleSet(value)
