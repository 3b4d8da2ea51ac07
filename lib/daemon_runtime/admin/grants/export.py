"""The policy in the form that `grant apply` reads."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import yaml

from daemon_runtime.admin.acl import PARTS, is_freeze
from daemon_runtime.admin.grants.validation import GRANT_KEYS, ROLE_KEYS
from daemon_runtime.admin.history.changes import Fields, Revision, plain_fields
from daemon_runtime.base.documents import NUMBER
from daemon_runtime.base.progress import tracked
from daemon_runtime.policy.acl import AclRow
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.role import Role
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.protocol import ACL, GRANT, ROLE, Entity


def export_policy(table: EntityTable) -> list[Fields]:
    """In an order that no store affects. Freezes and temporary entries belong in no file."""

    def place(entity: Entity) -> tuple[str, str]:
        revision = Revision(entity.entity_type, None, entity.snapshot)
        return revision.name, repr(revision.key)

    entities = (it for kind in (ROLE, GRANT, ACL) for it in sorted(table.of_type(kind), key=place))
    return [exported(it) for it in tracked([*entities], "Exporting") if it.entity_type != ACL or not is_freeze(it)]


def exported(entity: Entity) -> Fields:
    if entity.entity_type == ACL:
        row = AclRow.from_fields("", entity.snapshot)
        return {part: getattr(row, part) for part in PARTS}
    fields = plain_fields(entity.entity_type, entity.snapshot)
    keys: Sequence[str] = ROLE_KEYS
    if entity.entity_type == ROLE:
        problem = Role.from_fields("", fields).problem
    else:
        grant, keys = AgentGrant.from_entity(fields), GRANT_KEYS
        problem = grant.problem
        if grant.is_active:
            fields |= {"status": None, "status_reason": None}
        if grant.label == grant.holder:
            fields["label"] = None
        # An empty list would make an agent enforced that is not.
        if not (grant.capabilities or grant.enforcement or problem):
            fields["capabilities"] = None
    for name in ("capabilities", "deny"):
        if isinstance(entries := fields.get(name), list):
            fields[name] = [_short(entry) for entry in entries]
    # What makes it unreadable stays in, so that applying it is refused, and does not lift the restriction it meant.
    return {key: fields[key] for key in (*keys, *(fields if problem else ())) if fields.get(key) is not None}


def _short(entry: Any) -> Any:
    if not isinstance(entry, dict) or "op" not in entry:
        return entry
    return entry["op"] if len(entry) == 1 else {"op": entry["op"], **entry}


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# Text that our reader would take for something else gets quotes.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(rf"(?:{NUMBER}|(?i:null|true|false))\Z"), None)


def as_yaml(items: Iterable[Fields]) -> str:
    return yaml.dump(list(items), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
