"""One entry of a grant's `capabilities`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import near_miss, snake_case
from daemon_runtime.policy.calls import BUILTIN, KINDS, Kind, split_label
from daemon_runtime.policy.constraints import Constraints, intended_key, is_constraint_key, parse_constraints
from daemon_runtime.policy.limits import Limit, parse_limits

Consent = Literal["never", "mutating", "always"]
KEYS = ("op", "param_constraints", "consent", "limits", "rules")
SHELLS = ("Bash", "PowerShell")
# The ops that Neotoma itself knows. It drops a grant that has any other.
NEOTOMA_OPS = (
    "store", "store_structured", "create_relationship", "correct", "retrieve",
    "github_harness:read", "github_harness:write", "github_harness:*",
)  # fmt: skip
_OTHER_NAMES = {
    "constraints": "param_constraints", "params": "param_constraints", "parameter_constraints": "param_constraints",
    "budget": "limits", "budgets": "limits", "require_consent": "consent", "requires_consent": "consent",
}  # fmt: skip
_OP_FORMS = {
    "tool": "tool:<server>:<tool>, tool:<server>:* or tool:*",
    "builtin": "builtin:<Name> or builtin:*",
    "resource": "resource:<server>:<uri glob>",
    "prompt": "prompt:<server>:<name glob>",
}


class Capability(msgspec.Struct, frozen=True):
    op: str
    entry: Mapping[str, Any]
    """As stored."""
    kind: Kind | None = None
    """None for an op that is not ours, such as Neotoma's `retrieve`."""
    server: str = ""
    name: str = ""
    constraints: Constraints = Constraints()
    consent: Consent = "never"
    limits: tuple[Limit, ...] = ()
    rules: tuple[str, ...] | None = None
    """Command prefixes, for a shell."""
    ignored: tuple[str, ...] = ()
    problem: str = ""
    """Why this entry is malformed. It then denies, and still outranks a wildcard."""

    @property
    def has_terms(self) -> bool:
        """It needs more than a look at the arguments: a person, a ledger or the client's own rules."""
        return self.consent != "never" or bool(self.limits) or self.rules is not None

    @property
    def is_bare(self) -> bool:
        return not (self.problem or self.constraints.checks or self.limits) and self.consent == "never"


def entries_of(raw: object) -> list[Mapping[str, Any]]:
    """The entries of a `capabilities` value, in any of the shapes that stores hold."""
    if isinstance(raw, str):
        try:
            raw = msgspec.json.decode(raw) if raw.lstrip().startswith(("[", "{")) else raw.split(",")
        except msgspec.DecodeError:
            raise InputError("`capabilities` holds broken JSON; write it as a list") from None
    if not isinstance(raw, list):
        raise InputError('`capabilities` must be a list, as in ["tool:github:*"]')
    entries = [{"op": item.strip()} if isinstance(item, str) else item for item in raw if item != ""]
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, Mapping) or not isinstance(entry.get("op"), str):
            raise InputError(f'capability {number} has no `op`; write it as {{"op": "tool:<server>:<tool>"}}')
    return [entry for entry in entries if entry["op"].strip() or len(entry) > 1]


def parse_capability(entry: Mapping[str, Any], recipients: Sequence[str] = ()) -> Capability:
    """Never raises: a malformed entry carries its `problem`."""
    head, colon, target = (part.strip() for part in entry["op"].partition(":"))
    meant = head.lower() if head.lower() in KINDS else near_miss(head, KINDS) if colon else None
    kind = next((kind for kind in KINDS if kind == meant), None)
    if kind is None:
        return Capability(entry["op"].strip(), entry)
    if kind == "builtin":
        server, name, op = BUILTIN, target, f"builtin:{target}"
    elif kind == "tool" and target in ("*", "*:*"):
        server, name, op = "*", "*", "tool:*"
    else:
        server, name = split_label(target)
        op = f"{kind}:{server}:{name}"
    capability = Capability(op, entry, kind, server, name)
    try:
        stray_star = ("*" in server and op != "tool:*") or (kind in ("tool", "builtin") and "*" in name and name != "*")
        if head.lower() != kind or not server or not name or stray_star or (kind == "builtin" and "(" in name):
            raise InputError(f"`{entry['op']}` is not a capability; write {_OP_FORMS[kind]}")
        return _with_terms(capability, recipients)
    except InputError as error:
        return msgspec.structs.replace(capability, problem=str(error))


def _with_terms(capability: Capability, recipients: Sequence[str]) -> Capability:
    entry = capability.entry
    unknown = [str(key) for key in entry if key not in KEYS]
    for key in unknown:
        if meant := _OTHER_NAMES.get(snake_case(key)) or near_miss(key, KEYS[1:]):
            raise InputError(f"unknown key `{key}`; write `{meant}`")
        if is_constraint_key(key) or intended_key(key):
            raise InputError(f"`{key}` has no effect beside `op`; put it inside `param_constraints`")
    raw_constraints = entry.get("param_constraints")
    constraints = parse_constraints({} if raw_constraints is None else raw_constraints, recipients)
    return msgspec.structs.replace(
        capability,
        constraints=constraints,
        consent=_consent(entry.get("consent", "never")),
        limits=parse_limits(capability.op, entry.get("limits", [])),
        rules=_rules(capability, entry["rules"]) if "rules" in entry else None,
        ignored=(*unknown, *constraints.ignored),
    )


def _consent(value: object) -> Consent:
    choices: tuple[Consent, ...] = ("always", "mutating", "never")
    for choice in choices:
        if str(value).strip().lower() == choice:
            return choice
    raise InputError(f"`consent` cannot be {value!r}; write always, mutating or never")


def _rules(capability: Capability, value: object) -> tuple[str, ...]:
    if capability.kind != "builtin" or capability.name not in SHELLS:
        raise InputError("`rules` apply to builtin:Bash alone; limit other tools with `param_constraints`")
    if not isinstance(value, list) or not all(isinstance(rule, str) and rule.strip() for rule in value):
        raise InputError('`rules` must be a list of commands, as in ["git status:*"]')
    return tuple(rule.strip() for rule in value)


def starts_with_rule(command: object, rules: Sequence[str]) -> bool:
    """Only the start is ours to judge. The client's own permission rules check each part of the command."""
    if not isinstance(command, str):
        return False
    command = command.lstrip()
    for rule in rules:
        prefix, star, _ = rule.removesuffix(":*").removesuffix(" *").partition("*")
        rest = command[len(prefix) : len(prefix) + 1]
        if command.startswith(prefix) and (star or not (rest.isalnum() or rest in ("-", "_"))):
            return True
    return False
