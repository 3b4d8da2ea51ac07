"""Less than the whole grant: `--only` for one run, and `subagents` for its sub-agents.

Each is decided as a grant of its own would be, and a call must satisfy all that apply to it.
"""

from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING

from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.redaction import shorten
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.holdings import Holdings
from daemon_runtime.policy.limits import ONLY
from daemon_runtime.policy.role import Permissions, parse_narrowing, subagent_part
from daemon_runtime.policy.subject import Identity, SubjectPolicy

if TYPE_CHECKING:
    from daemon_runtime.policy.decider import Decider

# What Claude Code starts where a call of Agent names no type.
DEFAULT_SUBAGENT = "general-purpose"


class Narrowing:
    def __init__(
        self, policy: SubjectPolicy, held: Holdings, make_decider: Callable[[SubjectPolicy], "Decider"]
    ) -> None:
        self._subject, self._make_decider = policy.identity.subject or "this run", make_decider
        self.problem = ""
        self.only: Decider | None = None
        if (text := policy.identity.only) is not None:
            try:
                recipients = [payee for grant in held.live for payee in grant.recipients]
                only = parse_narrowing(exact_json.decode(text), ONLY + policy.identity.run_id, recipients)
                self.only = self._decider("--only", [only])
            except (InputError, *exact_json.DECODE_ERRORS) as error:
                self.problem = f"this run's --only cannot be read ({error}); dispatch the agent again"
        self._has_subagents = bool(held.subagents)
        # Every grant or role that names a type narrows it, and only a live one lets it start.
        self._by_type: dict[str, list[Decider]] = {
            name: [] for _, is_live, types in held.subagents if is_live for name in types
        }
        for grant, _, types in held.subagents:
            for name, subagent in ((name, it) for name, it in types.items() if name in self._by_type):
                roles = (policy.roles[it] for it in subagent.roles if it in policy.roles)
                shared = [role.permissions_for(grant.recipients, subagent_part(name)) for role in roles]
                self._by_type[name].append(self._decider(grant.grant_id, [subagent.permissions, *shared]))
        self.all_deciders = [*filter(None, [self.only]), *(it for its in self._by_type.values() for it in its)]
        self.applies = self._has_subagents or self.only is not None
        self.valid_until: float = min((it.valid_until for it in self.all_deciders), default=inf)

    def _decider(self, grant_id: str, parts: list[Permissions]) -> "Decider":
        # Their own `subagents` are left out: the grant alone says which types there are.
        plain = (Permissions(it.capabilities, it.deny, it.reach) for it in parts)
        grants = [AgentGrant(grant_id, enforcement="enforced", permissions=it) for it in plain]
        return self._make_decider(SubjectPolicy(identity=Identity(subject=self._subject), grants=grants))

    def deciders(self, subagents: tuple[str, ...]) -> list["Decider"]:
        return [*filter(None, [self.only]), *(it for name in subagents for it in self._by_type.get(name, ()))]

    def for_subagents(self, call: Call) -> list[tuple["Decider", str]] | str:
        """Each narrowing of the caller with its name, or why the call is denied. A connection is the whole run's."""
        if not self._has_subagents or call.kind == "network":
            return []
        if call.subagents is None:
            return "nothing says which sub-agent's call this is; start the agent with `grantgate dispatch`"
        started = [call.arguments.get("subagent_type") or DEFAULT_SUBAGENT] if call.op == "builtin:Agent" else []
        for name in (*call.subagents, *started):
            if not isinstance(name, str) or name not in self._by_type:
                known = shorten(", ".join(self._by_type), 200) or "none"
                return f"the grant's `subagents` does not name the type `{shorten(str(name), 60)}`; it names {known}"
        return [(it, f"the sub-agent {name}") for name in call.subagents for it in self._by_type[name]]
