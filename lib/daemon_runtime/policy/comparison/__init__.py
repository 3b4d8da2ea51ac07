"""Says whether a change of policy lets an agent do more.

    found = compare(before, after, now)  # two SubjectPolicy values
    effect_of(found)                     # "widens", "may widen", "narrows" or "none"

It tries to prove that no call fares better afterwards: none is newly allowed, asked about less or charged less.
Whatever it cannot prove, it reports. So "narrows" and "none" can be relied on, and a person judges "may widen".
"""

from daemon_runtime.policy.comparison.agents import compare
from daemon_runtime.policy.comparison.differences import Difference, Impact, compare_rows, effect_of

__all__ = ["Difference", "Impact", "compare", "compare_rows", "effect_of"]
