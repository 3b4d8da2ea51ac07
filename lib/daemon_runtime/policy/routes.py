"""All that can be said of one tool before its arguments are known."""

from collections.abc import Sequence

from msgspec import Struct

from daemon_runtime.policy.decision import Decision
from daemon_runtime.policy.entries import Entry, Reading
from daemon_runtime.policy.fields import Field
from daemon_runtime.policy.limits import Limit


class Route(Struct, frozen=True):
    settled: Decision | None = None
    """What holds for any arguments, unless one of `denials` matches or the call's files or hosts are refused."""
    denials: Sequence[Entry] = ()
    readings: Sequence[Reading] = ()
    pre_approved_by: str | None = None
    """The ACL row that answers for a person."""
    pin: str | None = None
    needs_tool: bool = False
    """The decision depends on what the server says of the tool."""
    has_terms: bool = False
    """Some entry asks for consent or has a limit."""
    limits: Sequence[Limit] = ()
    marking: Sequence[Entry] = ()
    """The entries whose `marks` a call may set."""
    fields: Sequence[Field] = ()
    """Those whose values are checked or summed."""
    sole: Entry | None = None
    """The only entry that speaks of the tool, if it has nothing but constraints. There is then nothing to combine."""

    def approver_of(self, decision: Decision) -> str | None:
        """No row answers in the place of named approvers."""
        return None if decision.approval and decision.approval.panels else self.pre_approved_by

    @property
    def entries(self) -> Sequence[Entry]:
        """The live entries that can permit a call."""
        return self.readings[0].levels[0] if self.readings else ()

    @property
    def all_entries(self) -> list[Entry]:
        return _entries_in(self.readings)


def _entries_in(readings: Sequence[Reading]) -> list[Entry]:
    return list(dict.fromkeys(entry for reading in readings for level in reading.levels for entry in level))


def make_route(
    settled: Decision | None, denials: Sequence[Entry], readings: Sequence[Reading], pre_approved_by: str | None,
    pin: str | None, marking: Sequence[Entry],
) -> Route:  # fmt: skip
    capabilities = [entry.capability for entry in _entries_in(readings)]
    limits = [limit for capability in capabilities for limit in capability.limits]
    constraints = [it.constraints for it in (*capabilities, *(entry.capability for entry in (*denials, *marking)))]
    constraints += (it.consent.unless for it in capabilities if it.consent and it.consent.unless)
    checks = [check for it in constraints for check in it.checks]
    fields = [field for check in checks if check.kind != "forbidden" for field in check.all_fields]
    has_terms = bool(limits) or any(capability.asks for capability in capabilities)
    may_run = settled is None or settled.allowed
    needs_tool = may_run and bool(pin is not None or checks or has_terms)
    summed = [field for limit in limits for field in limit.fields]
    is_plain = len(readings) == len(capabilities) == 1 and not (settled or denials or marking or has_terms)
    sole = (
        readings[0].levels[0][0]
        if is_plain and not (capabilities[0].problem or capabilities[0].rules is not None)
        else None
    )
    return Route(
        settled, denials, readings, pre_approved_by, pin, needs_tool, has_terms, limits, marking, (*fields, *summed),
        sole,
    )  # fmt: skip
