"""Whether those who approved a call are enough."""

from collections.abc import Iterable, Sequence

from daemon_runtime.base.spelling import loose
from daemon_runtime.policy.consent import Panel


def counted(panel: Panel, names: Iterable[str]) -> list[str]:
    """A member is named exactly, and two spellings of one name are one operator."""
    members = (name for name in names if name in panel.approvers or not panel.approvers)
    return list({loose(name): name for name in members}.values())


def is_met(panels: Sequence[Panel], names: Sequence[str]) -> bool:
    """`names` are the operators who proved themselves and approved."""
    return all(len(counted(panel, names)) >= panel.quorum for panel in panels)


def describe(panel: Panel) -> str:
    return f"{panel.quorum} of {', '.join(panel.approvers) or 'the operators of this agent'}"
