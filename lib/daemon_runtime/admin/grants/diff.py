"""What changed in one entity, as lines for a person."""

from collections.abc import Iterator, Mapping
from typing import Any

from daemon_runtime.admin.history.changes import Revision
from daemon_runtime.base.exact_json import canonical, encode

# Ids, signatures, and what the history says better.
_UNSHOWN = frozenset(
    "role_id rule_id pin_id mark_id statement_id step_id created_by created_at pinned_by pinned_at changed_by taken_by"  # noqa: SIM905
    " taken_at sequence was_marked statement signature public_key".split()
)
_NAMED_PARTS = ("files", "subagents", "digests")


def diff_lines(revision: Revision) -> list[str]:
    """`- ` and `+ ` lines, one for each field or item of a list. Their order in a list means nothing."""
    before, after = (
        {(name, canonical(value)): value for name, value in _facts(fields or {})}
        for fields in (revision.before, revision.after)
    )
    order = {name: at for at, name in enumerate(dict.fromkeys(name for name, _ in (*after, *before)))}
    lines = [(key, "-", value) for key, value in before.items() if key not in after]
    lines += [(key, "+", value) for key, value in after.items() if key not in before]
    return [
        f"{sign} {name}: {value_text(value)}"
        for (name, _), sign, value in sorted(lines, key=lambda it: order[it[0][0]])
    ]


def _facts(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if not prefix and (name in _UNSHOWN or (name, value) == ("capabilities", [])):
            continue
        if value and isinstance(value, Mapping) and not prefix and name in _NAMED_PARTS:
            yield from _facts(value, f"{name}.")
        else:
            yield from ((prefix + name, item) for item in (value if isinstance(value, list) and value else [value]))


def value_text(value: Any) -> str:
    if isinstance(value, Mapping) and isinstance(value.get("op"), str):
        terms = {key: it for key, it in value.items() if key != "op"}
        return f"{value['op']} {encode(terms).decode()}" if terms else str(value["op"])
    return value if isinstance(value, str) else encode(value).decode()
