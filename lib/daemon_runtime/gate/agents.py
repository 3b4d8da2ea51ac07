"""Which keys, grants and mode are an agent's. The gate, the commands, migration and the console all ask here."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import Any

from msgspec import Struct, json

from daemon_runtime.base.spelling import visible_form
from daemon_runtime.policy.acl import AclRow, matches
from daemon_runtime.policy.grant import AgentGrant, Mode, key_holder, mode_of
from daemon_runtime.policy.role import Permissions, Role, parse_permissions
from daemon_runtime.policy.subject import Identity, SubjectPolicy
from daemon_runtime.store.entity_table import EVERYONE, EntityTable, holder_of, is_raised_flag, roles_among
from daemon_runtime.store.protocol import ACL, DEFAULT_ENDED, ENFORCED_FLAG, GRANT, KEY, PIN, ROLE, SETTING, setting_of

# Up to this many agents are looked up by index; for more it is quicker to read everyone's.
_FEW = 100
_NAMING = frozenset(["match_sub", "aauth_sub", "match_thumbprint", "label"])


class Agent(Struct, frozen=True):
    subject: str
    """`key:<thumbprint>` where the store binds the key to no subject."""
    keys: tuple[str, ...]
    grants: tuple[AgentGrant, ...]
    """All that name its subject or one of its keys, live or not."""
    flagged: tuple[str, ...]
    """The names under which it has been enforced."""
    roles: Mapping[str, Role]
    """Those that its grants name, as far as they exist."""
    mode: Mode

    @property
    def holders(self) -> list[str]:
        return [self.subject, *map(key_holder, self.keys)]


def default_ended(table: EntityTable) -> bool:
    """Whether `migrate finish` has ended the permissive default."""
    return setting_of(table.of_type(SETTING), DEFAULT_ENDED) is not None


def read_agent(table: EntityTable, subject: str, proved_keys: Iterable[str] = ()) -> Agent:
    """`proved_keys` are its own even if the store has lost them."""
    keys = [*(str(key.snapshot.get("thumbprint")) for key in table.held_by(KEY, subject)), *proved_keys]
    keys = list(dict.fromkeys(keys))
    holders = [subject, *map(key_holder, keys)]
    grants = [AgentGrant.from_entity(entity) for entity in table.held_by(GRANT, *holders)]
    flagged = [
        holder_of(ENFORCED_FLAG, it.snapshot) for it in table.held_by(ENFORCED_FLAG, *holders) if is_raised_flag(it)
    ]
    return _agent(subject, keys, grants, flagged, _role_reader(table), default_ended(table))


def read_agents(table: EntityTable, names: Collection[str] | None = None) -> dict[str, Agent]:
    """By subject: those named, also as `key:<thumbprint>`, or all that have a grant or have been enforced."""
    if names is not None and len(names) <= _FEW and not any(name.startswith(key_holder("")) for name in names):
        return {name: read_agent(table, name) for name in names}
    subjects, roles, ended = subjects_by_key(table), _role_reader(table), default_ended(table)
    keys, grants, flagged = defaultdict(list), defaultdict(list), defaultdict(list)
    for holder, subject in subjects.items():
        keys[subject].append(holder.removeprefix(key_holder("")))
    parse = _permissions_parser()
    for grant in (AgentGrant.from_entity(it, parse) for it in table.of_type(GRANT)):
        grants[subjects.get(grant.holder, grant.holder)].append(grant)
    for holder in (holder_of(ENFORCED_FLAG, it.snapshot) for it in table.of_type(ENFORCED_FLAG) if is_raised_flag(it)):
        flagged[subjects.get(holder, holder)].append(holder)
    wanted = [*grants, *flagged] if names is None else [subjects.get(name, name) for name in names]
    return {it: _agent(it, keys[it], grants[it], flagged[it], roles, ended) for it in dict.fromkeys(wanted)}


def _permissions_parser() -> Callable[[Mapping[str, Any]], Permissions]:
    """Most grants of a large fleet differ only in whom they name."""
    parsed: dict[bytes, Permissions] = {}

    def parse(fields: Mapping[str, Any]) -> Permissions:
        if (text := json.encode({name: it for name, it in fields.items() if name not in _NAMING})) not in parsed:
            parsed[text] = parse_permissions(fields)
        return parsed[text]

    return parse


def read_roles(table: EntityTable) -> dict[str, Role]:
    return roles_among(table.of_type(ROLE))


def _role_reader(table: EntityTable) -> Callable[[str], Role | None]:
    """Most agents name no role, and the others only a few."""
    stored = cache(lambda: [(str(it.snapshot.get("role", "")).strip(), it) for it in table.of_type(ROLE)])
    return cache(lambda name: roles_among(it for own, it in stored() if own == name).get(name))


def _agent(
    subject: str, keys: list[str], grants: list[AgentGrant], flagged: list[str],
    role_named: Callable[[str], Role | None], ended: bool,
) -> Agent:  # fmt: skip
    roles = {name: role for grant in grants for name in grant.named_roles if (role := role_named(name))}
    mode = mode_of(grants, roles, time.time(), was_enforced=bool(flagged), default_ended=ended)
    return Agent(subject, tuple(keys), tuple(grants), tuple(flagged), roles, mode)


def subjects_by_key(table: EntityTable) -> dict[str, str]:
    """By `key:<thumbprint>`."""
    named = ((key.snapshot.get("thumbprint"), holder_of(KEY, key.snapshot)) for key in table.of_type(KEY))
    return {key_holder(str(thumbprint)): subject for thumbprint, subject in named if subject}


def read_policy(table: EntityTable, identity: Identity) -> SubjectPolicy:
    subject, proved = identity.subject, filter(None, [identity.thumbprint, *identity.other_keys])
    agent = read_agent(table, subject, proved) if subject else None
    return policy_of(table, identity, agent, _acl_rows(table, identity.operator, subject or ""))


def policy_of(table: EntityTable, identity: Identity, agent: Agent | None, acl: list[AclRow]) -> SubjectPolicy:
    """For a caller whose agent and ACL rows have been read already."""
    pins = [pin.snapshot for pin in table.of_type(PIN)]
    return SubjectPolicy(
        identity=identity,
        grants=agent.grants if agent else (),
        roles=agent.roles if agent else {},
        acl=acl,
        # A broken pin lists no tool, and so denies all of its server's.
        pins={
            str(pin.get("mcp_server")): pin["digests"] if isinstance(pin.get("digests"), dict) else {} for pin in pins
        },
        was_enforced=bool(agent and agent.flagged),
        default_ended=default_ended(table),
        near_subject=_near_subject(table, agent.subject) if agent and not (agent.grants or agent.flagged) else None,
        anyone_enforced=agent is None and any(it.mode == "enforced" for it in read_agents(table).values()),
    )


def _acl_rows(table: EntityTable, operator: str, subject: str) -> list[AclRow]:
    holders = [EVERYONE, *table.holders_like(subject, ACL)]
    rows = (AclRow.from_fields(row.entity_id, row.snapshot) for row in table.held_by(ACL, *holders))
    return [row for row in rows if row.covers(operator, subject)]


def _near_subject(table: EntityTable, subject: str) -> str | None:
    """A caller without a grant is permissive, so a slip in its name must not take it out from under a restriction."""
    for holder in table.holders_like(subject, GRANT, ENFORCED_FLAG, KEY):
        if holder == subject or not (visible_form(holder) == visible_form(subject) or matches(subject, holder)):
            continue
        near, now = read_agent(table, holder), time.time()
        restricts = (
            it.state(now) != "active" or it.roles or it.permissions.deny or it.permissions.reach.deny
            for it in near.grants
        )
        if near.keys or any(restricts) or ((near.grants or near.flagged) and near.mode != "permissive"):
            return holder
    return None
