"""Reads the policy of many callers as their gates would, and parses only once what they share."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from daemon_runtime.gate.agents import Agent, policy_of, read_agent
from daemon_runtime.policy.acl import AclRow, listed
from daemon_runtime.policy.subject import Identity, SubjectPolicy
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.protocol import ACL


class RowsByAgent:
    """Finds the ACL rows that may cover an agent, by the literal start of their patterns."""

    def __init__(self, rows: Iterable[AclRow]) -> None:
        self._rows = list(rows)
        self._by_start: dict[str, list[int]] = defaultdict(list)
        for at, row in enumerate(self._rows):
            for start in {re.split(r"[*?\[]", it.casefold(), maxsplit=1)[0] for it in (row.agent, *listed(row.agent))}:
                self._by_start[start].append(at)
        self._lengths = set(map(len, self._by_start))

    def near(self, agent: str) -> list[AclRow]:
        """In their order."""
        folded = agent.casefold()
        found = {at for length in self._lengths for at in self._by_start.get(folded[:length], ())}
        return [self._rows[at] for at in sorted(found)]


class PolicyReader:
    def __init__(self, table: EntityTable, agents: Mapping[str, Agent] = {}) -> None:
        """`table` must not change meanwhile. `agents` are those that were read from it already."""
        self._table, self._agents = table, agents
        self._rows = RowsByAgent(AclRow.from_fields(it.entity_id, it.snapshot) for it in table.of_type(ACL))

    def read(self, identity: Identity) -> SubjectPolicy:
        subject, proved = identity.subject or "", [*filter(None, [identity.thumbprint, *identity.other_keys])]
        agent = self._agents.get(subject) if subject else None
        if subject and not (agent and set(proved) <= set(agent.keys)):
            agent = read_agent(self._table, subject, proved)
        rows = [row for row in self._rows.near(subject) if row.covers(identity.operator, subject)]
        return policy_of(self._table, identity, agent, rows)
