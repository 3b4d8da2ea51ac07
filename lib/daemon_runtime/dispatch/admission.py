"""Whether a subject may be started at all, and what it then starts with."""

import json
import shlex
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.base import environment
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.grant_checker import GrantChecker
from daemon_runtime.home import Home
from daemon_runtime.identity.claim import Claim, operator_name
from daemon_runtime.identity.tokens import issue_run_token
from daemon_runtime.policy.builtins import BUILTINS, MCP_PREFIX, current_name
from daemon_runtime.policy.calls import BUILTIN, Workspace
from daemon_runtime.policy.confinement import View
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.grant import Mode, subject_of
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import locate
from daemon_runtime.store.protocol import GRANT

LONGEST_TOOL_NAME = 128


class Refused(GrantgateError):
    """The policy does not let this subject run. Nothing was started."""


class LaunchPolicy(Struct, frozen=True):
    """What a subject's grants say about its launch. A gateway answers in this form too."""

    mode: Mode
    grant_id: str | None
    """None where several grants count."""
    servers: list[str]
    """Those on which anything could be allowed."""
    builtins: list[Mapping[str, Any] | str]
    """The live `builtin:` entries."""
    tools: list[str] | None = None
    """The built-ins that it is offered. None is all of them, less the `withheld`."""
    withheld: list[str] = []
    hooks_servers: bool = False
    """Whether the hook must see the calls of MCP tools too: to say whose they are, or to park the run."""
    view: View | None = None
    """What it may touch in the workspace that was asked about."""
    too_long: list[str] = []
    """The granted tools that `claude` leaves out in silence."""

    @classmethod
    def of(cls, decider: Decider, servers: Iterable[str], workspace: Workspace | None = None) -> "LaunchPolicy":
        entries = (it.capability for it in decider.held.capabilities.entries if not it.ended)
        deciders = filter(None, [decider, decider.narrowing.only])
        of_servers = [
            it.capability for one in deciders for it in one.held.capabilities.entries if it.capability.kind == "tool"
        ]
        granted = list(map(current_name, decider.builtins))
        is_listed = decider.mode == "enforced" and "*" not in granted
        names = dict.fromkeys(granted if is_listed else map(current_name, BUILTINS))
        withheld = [
            name for name in names if decider.mode == "enforced" and not decider.shows("builtin", BUILTIN, name)
        ]
        return cls(
            decider.mode,
            decider.grant_id if len(decider.live) == 1 else None,
            [name for name in servers if decider.reaches(name)],
            [capability.entry for capability in entries if capability.kind == "builtin"],
            [name for name in names if name not in withheld] if is_listed else None,
            withheld,
            bool(decider.held.subagents) or any(it.consent and it.consent.wait for it in of_servers),
            decider.confinement(workspace).view if workspace else None,
            list(
                dict.fromkeys(
                    it.op for it in of_servers if len(f"{MCP_PREFIX}{it.server}__{it.name}") > LONGEST_TOOL_NAME
                )
            ),
        )

    @property
    def enforced(self) -> bool:
        return self.mode == "enforced"

    def offers(self, builtin: str) -> bool:
        return builtin not in self.withheld if self.tools is None else builtin in self.tools


def parse_workspace(text: str | None) -> Workspace | None:
    """As a dispatcher sends it to a gateway."""
    try:
        return msgspec.json.decode(text or "null", type=Workspace | None)
    except msgspec.DecodeError as error:
        raise InputError(f"`workspace` is malformed ({error}); send a JSON object with `folder` and `home`") from None


def admit(
    subject: str,
    grant_id: str | None,
    servers: Iterable[str],
    environ: Mapping[str, str],
    workspace: Workspace | None = None,
    only: str | None = None,
) -> LaunchPolicy:
    """Raises Refused unless the subject has a live grant, as the store has it now."""
    claim = Claim(subject=subject, operator=operator_name(environ), grant_id=grant_id, only=only)
    with closing(GrantChecker(subject, environ=environ, claim=claim).load()) as checker:
        decider = checker.decider()
    if not (decider.policy.grants or decider.policy.unavailable or decider.policy.identity.refusal):
        raise Refused(_unknown(subject, environ))
    if decider.blocked:
        raise Refused(decider.blocked.reason)
    return LaunchPolicy.of(decider, servers, workspace)


def _unknown(subject: str, environ: Mapping[str, str]) -> str:
    with closing(EntityTable(locate(environ))) as table:
        known = {name for grant in table.of_type(GRANT) if (name := subject_of(grant.snapshot))}
    grant = shlex.quote(json.dumps({"match_sub": subject, "capabilities": []}))
    return (
        f"the store has no grant for `{subject}`{suggestion(subject, known)};"
        f" to add one, list its capabilities in: echo {grant} | grantgate grant apply -"
    )


def identity_variables(claim: Claim) -> dict[str, str]:
    """Under both sets of names. What the claim lacks is empty, so that no inherited value stands in for it."""
    return {
        **dict.fromkeys(environment.SUBJECT, claim.subject or ""),
        **dict.fromkeys(environment.GRANT_ID, claim.grant_id or ""),
        environment.OPERATOR: claim.operator,
        **({environment.ONLY: claim.only} if claim.only else {}),
        **({environment.RUN_ID: claim.run_id} if claim.run_id else {}),
    }


def signed(home: Home, claim: Claim, lifetime: float) -> Claim:
    """With a fresh token, where the home has the subject's key."""
    bound = {"grant_id": claim.grant_id, "operator": claim.operator, "only": claim.only}
    token = issue_run_token(home, claim.subject or "", run_id=claim.run_id or "", lifetime=lifetime, **bound)
    return replace(claim, token=token)
