"""Compares the consent and the limits on the calls of one tool. It mirrors `Weighing._gather`."""

from collections.abc import Iterator
from math import inf

from msgspec import Struct

from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.combining import Heirs
from daemon_runtime.policy.comparison.conditions import Condition, Scope, conditions_of, loosened, own_conditions
from daemon_runtime.policy.comparison.differences import Difference, may_widen, widens
from daemon_runtime.policy.entries import Levels
from daemon_runtime.policy.limits import Limit


class _ComparedTerm(Struct, frozen=True):
    capability: Capability
    limit: Limit | None
    """None stands for the entry's consent."""
    scope: Scope
    scope_once_permitted: Scope
    """Without the conditions that every permitted call meets."""
    inherited: bool


def shed_terms(before: Levels, after: Levels) -> Iterator[Difference]:
    kept = list(_terms(after))
    for old in _terms(before):
        alike = [new for new in kept if _is_alike(old, new)]
        as_strict = [new for new in alike if not _weakening(old, new)]
        what = f"the limit of {old.limit}" if old.limit else "consent"
        for part in old.scope.parts():
            if any(new.scope_once_permitted.holds(part) for new in as_strict):
                continue
            if as_strict:
                yield may_widen(f"{what}{part} may apply to fewer calls")
            elif alike:
                yield widens(f"{what}{part} {_weakening(old, alike[0])}")
            else:
                # The calls that it applied to may be permitted no longer.
                yield (widens if _all_apply(old, after) else may_widen)(f"{what}{part} is gone")


def _all_apply(old: _ComparedTerm, after: Levels) -> bool:
    return old.scope_once_permitted == Scope() or any(Scope.of(it.capability).holds(old.scope) for it in after[0])


def _terms(
    levels: Levels, heirs: Heirs = (), met: tuple[Condition, ...] = (), open_: tuple[Condition, ...] = (),
    *, is_sole: bool = True,
) -> Iterator[_ComparedTerm]:  # fmt: skip
    """`met` are the conditions on the way up while each level has one entry, and `open_` those from there on."""
    is_sole = is_sole and len(levels[0]) == 1
    for capability in (entry.capability for entry in levels[0]):
        own = tuple(own_conditions(capability, heirs))
        now_met, now_open = (met + own, open_) if is_sole else (met, open_ + own)
        rules = Scope.of((*heirs, capability)[0]).rules
        scopes = Scope(now_met + now_open, rules), Scope(now_open, rules)
        if capability.asks and all(heir.consent is None for heir in heirs):
            yield _ComparedTerm(capability, None, *scopes, bool(heirs))
        if not any(heir.drops_limits for heir in heirs):
            yield from (_ComparedTerm(capability, limit, *scopes, bool(heirs)) for limit in capability.limits)
        if len(levels) > 1:
            yield from _terms(levels[1:], (*heirs, capability), now_met, now_open, is_sole=is_sole)


def _is_alike(old: _ComparedTerm, new: _ComparedTerm) -> bool:
    if old.limit is None or new.limit is None:
        return old.limit is new.limit
    return old.limit.measures == new.limit.measures


def _weakening(old: _ComparedTerm, new: _ComparedTerm) -> str:
    """How the new term is weaker than the old one that it resembles, if it is."""
    if old.limit is None or new.limit is None:
        return _weaker_consent(old.capability, new.capability)
    was, now = old.limit, new.limit
    is_as_long = now.window == was.window or (now.window or 0) >= (was.window or inf)
    if now.most > was.most or not is_as_long or now.purse != was.purse:
        return f"becomes {now}"
    if now.asks and not was.asks:
        return "now asks once it is used up"
    if now.op != was.op and not (now.op.endswith("*") and was.op.startswith(now.op[:-1])):
        return f"now counts only {now.op}"
    if not was.fields and old.capability.rules and not new.capability.rules:
        return "now counts a line of commands as one call"
    if was.fields and (
        new.inherited > old.inherited or new.capability.constraints.optional - old.capability.constraints.optional
    ):
        return "now lets a call without that argument through"
    return ""


def _weaker_consent(old: Capability, new: Capability) -> str:
    was, now = old.consent, new.consent
    assert was and now
    if (was.when, now.when) == ("always", "mutating"):
        return "is no longer asked for a tool that only reads"
    if not now.after <= was.after:
        return f"is now asked only after {', '.join(sorted(now.after))}"
    if now.unless and not was.unless:
        return "gains an `unless`"
    if now.unless and was.unless:
        exempt = (conditions_of(it, of.entry["consent"]["unless"]) for it, of in ((was.unless, old), (now.unless, new)))
        if found := next(loosened(*exempt), None):
            return f"exempts more calls, since {found.text}"
    if was.panel:
        if now.panel is None or now.panel.quorum < was.panel.quorum:
            return "needs fewer approvers"
        if was.panel.approvers and not (now.panel.approvers and set(now.panel.approvers) <= set(was.panel.approvers)):
            return "may be given by other approvers"
    return "may now be given for a whole session" if now.session and not now.panel and not was.session else ""
