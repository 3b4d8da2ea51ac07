"""Who is calling, and all the policy that bears on them."""

from collections.abc import Mapping, Sequence
from math import inf

from msgspec import Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.terminal import printable
from daemon_runtime.policy.acl import AclRow
from daemon_runtime.policy.grant import AgentGrant, Mode, mode_of
from daemon_runtime.policy.role import Role

LONGEST_SUBJECT = 512


def subject_problem(subject: str) -> str:
    """Why this text cannot be a subject, if so."""
    if not subject.strip() or len(subject) > LONGEST_SUBJECT:
        return f"a subject has 1 to {LONGEST_SUBJECT} characters; give the agent's AGENT_SUB"
    if printable(subject) != subject:
        return f"`{printable(subject)}` holds an invisible character; type it again"
    return ""


def checked_subject(text: str) -> str:
    if problem := subject_problem(subject := text.strip(" ")):
        raise InputError(problem)
    return subject


class Identity(Struct, frozen=True, kw_only=True):
    """A caller after its proof, if it needs one, was checked."""

    subject: str | None
    operator: str = ""
    grant_id: str | None = None
    run_id: str = ""
    thumbprint: str | None = None
    other_keys: tuple[str, ...] = ()
    """The subject's other keys. Their grants do not count, but do set the mode."""
    issuer: str | None = None
    only: str | None = None
    """The JSON of `--only`: a second set of capabilities, which every call of this run must satisfy too."""
    expires_at: float = inf
    """When the proof runs out."""
    refusal: str = ""
    """Why the caller is not believed, with the remedy."""
    refusal_code: str = "bad_identity"


class SubjectPolicy(Struct, frozen=True, kw_only=True):
    identity: Identity
    grants: Sequence[AgentGrant] = ()
    """All that name the subject or its key, live or not."""
    roles: Mapping[str, Role] = {}
    """Those that the grants name, as far as they exist."""
    acl: Sequence[AclRow] = ()
    """The rows that cover this operator and agent."""
    pins: Mapping[str, Mapping[str, str]] = {}
    """Digests by server and tool."""
    was_enforced: bool = False
    default_ended: bool = False
    anyone_enforced: bool = False
    """Only looked up for a caller without a subject."""
    near_subject: str | None = None
    """For a caller without a grant: a restricted agent whose name its own was probably meant to be."""
    unavailable: str = ""
    """Why there is no policy to go by, with the remedy."""

    def mode(self, now: float) -> Mode:
        return mode_of(self.grants, self.roles, now, was_enforced=self.was_enforced, default_ended=self.default_ended)

    def state_of(self, grant: AgentGrant, now: float) -> str:
        """The grant's state for this caller: `active` exactly when it counts."""
        identity = self.identity
        if (state := grant.state(now)) != "active":
            return state
        if grant.match_thumbprint and grant.match_thumbprint != identity.thumbprint:
            return "bound to another key"
        # An issuer is only a claim until a key vouches for it.
        if grant.match_iss and identity.thumbprint and grant.match_iss != identity.issuer:
            return "bound to another issuer"
        return state
