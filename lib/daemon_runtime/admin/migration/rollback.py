"""Undoes steps, the latest first."""

from daemon_runtime.admin.grants.registry import StoredGrant
from daemon_runtime.admin.migration.fleet import Fleet
from daemon_runtime.admin.migration.stages import fallback_change
from daemon_runtime.admin.migration.steps import (
    Edit,
    Move,
    Step,
    capabilities_digest,
    in_force,
    lists_digest,
    read_steps,
    take,
)
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.policy.grant import AgentGrant, identity_of, mode_of
from daemon_runtime.store.entity_table import flag_fields
from daemon_runtime.store.protocol import ENFORCED_FLAG, GRANT, Change


def rollback(fleet: Fleet, name: str | None, by: str, *, force: bool = False) -> list[Step]:
    """Of one agent's last step. With None, of the last command if that was for the fleet, else of each agent's last.

    Refuses to overwrite what someone has changed since, unless forced.
    """
    undos = [_Undo(fleet, step, by) for step in _chosen(in_force(read_steps(fleet.store)), name)]
    drifted = [undo for undo in undos if undo.drift]
    if drifted and not force:
        step = drifted[0].step
        raise InputError(
            f"{drifted[0].drift} of {step.agent_sub} changed after its `{step.step}` step, and a rollback would"
            " lose that; see `grantgate grant show`, and add --force to go on"
        )
    created = [grant_id for undo in undos for grant_id in undo.created]
    return take(fleet, [undo.move for undo in undos], by, for_all=name is None, forced=bool(drifted), deleted=created)


def _chosen(steps: list[Step], name: str | None) -> list[Step]:
    latest = {step.agent_sub: step for step in steps}
    if name is not None:
        if name.strip() not in latest:
            hint = suggestion(name, filter(None, latest))
            raise InputError(f"`{name}` has no step to undo{hint}; see `grantgate migrate log`")
        return [latest[name.strip()]]
    if not steps:
        raise InputError("there is no step to undo; see `grantgate migrate log`")
    if steps[-1].for_all:
        return [step for step in latest.values() if step.sequence == steps[-1].sequence]
    finished = latest[None].sequence if None in latest else 0
    return [step for step in latest.values() if step.sequence > finished]


class _Undo:
    def __init__(self, fleet: Fleet, step: Step, by: str) -> None:
        self.step = step
        self.drift = ""
        """What has changed since the step."""
        self.created: list[str] = []
        self._fleet = fleet
        if (agent := step.agent_sub) is None:
            self.move = Move(Step(step="rollback", undoes=step.step_id), [fallback_change(None, by)])
            return
        if step.from_mode == "permissive" and fleet.default_ended:
            raise InputError(
                f"{agent} was permissive, which nobody is after `finish`;"
                " undo that first with `grantgate migrate rollback --all`"
            )
        changes = [change for edit in step.edits if (change := self._restore(agent, edit))]
        if fleet.mode(agent) not in (step.to_mode, step.from_mode):
            self.drift = "the mode"
        grants = self._grants_after(agent, changes)
        marked = agent in fleet.flags and (step.was_marked or mode_of(grants, fleet.roles, fleet.now) == "enforced")
        if not marked:
            changes += [
                Change(ENFORCED_FLAG, flag_fields(holder, enforced=False)) for holder in fleet.flags.get(agent, ())
            ]
        to_mode = mode_of(grants, fleet.roles, fleet.now, was_enforced=marked, default_ended=fleet.default_ended)
        record = Step(
            step="rollback", agent_sub=agent, from_mode=fleet.mode(agent), to_mode=to_mode, undoes=step.step_id
        )
        self.move = Move(record, changes)

    def _restore(self, agent: str, edit: Edit) -> Change | None:
        stored = self._grant_of(agent, edit)
        if stored is None:
            if edit.grant_id:
                self.drift = "the grant"
            return None
        grant = stored.grant
        restored = {name: value for name, value in edit.before.items() if stored.entity.snapshot.get(name) != value}
        if edit.grant_id and not restored:
            return None
        if edit.capabilities_digest not in (None, capabilities_digest([it.entry for it in grant.capabilities])):
            self.drift = "the capabilities"
        if edit.lists_digest not in (None, lists_digest(stored.entity.snapshot)):
            self.drift = "the denies, files or hosts"
        if edit.grant_id:
            return Change(GRANT, restored, edit.grant_id)
        if (state := grant.state(self._fleet.now)) != "active":
            raise InputError(f"the grant of {agent} is {state}, and removing it would free the agent; leave it")
        if grant.expires_at or grant.recipients or grant.roles or grant.fields.get("env"):
            self.drift = "the grant"
        self.created.append(grant.grant_id)
        return None

    def _grant_of(self, agent: str, edit: Edit) -> StoredGrant | None:
        for stored in self._fleet.grants(agent):
            is_new = edit.grant_id is None and identity_of(stored.entity.snapshot) == (agent, None)
            if is_new or stored.grant.grant_id == edit.grant_id:
                return stored
        return None

    def _grants_after(self, agent: str, changes: list[Change]) -> list[AgentGrant]:
        restored = {change.entity_id: change.fields for change in changes}
        return [
            AgentGrant.from_entity({**stored.entity.snapshot, **restored.get(stored.grant.grant_id, {})})
            for stored in self._fleet.grants(agent)
            if stored.grant.grant_id not in self.created
        ]
