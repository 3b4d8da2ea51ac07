"""A whole policy in memory: as it once was, or as it would be."""

from collections import defaultdict
from collections.abc import Iterable

from daemon_runtime.base.spelling import visible_form
from daemon_runtime.store.entity_table import EntityTable, holder_of
from daemon_runtime.store.protocol import POLICY_TYPES, Entity


class PolicyState(EntityTable):
    """Answers the reads of gate/agents.py, so that it is read exactly as a gate would read it. It has no file."""

    def __init__(self, entities: Iterable[Entity]) -> None:
        self.by_id = {entity.entity_id: entity for entity in entities}
        self._by_type: dict[str, list[Entity]] = defaultdict(list)
        self._by_holder: dict[str, dict[str, list[Entity]]] = defaultdict(lambda: defaultdict(list))
        self._by_form: dict[tuple[str, ...], defaultdict[str, list[str]]] = {}
        for entity in self.by_id.values():
            self._by_type[entity.entity_type].append(entity)
            self._by_holder[entity.entity_type][holder_of(entity.entity_type, entity.snapshot)].append(entity)

    @classmethod
    def of(cls, table: EntityTable) -> "PolicyState":
        """The home's, at one instant."""
        with table.database.snapshot():
            return cls([entity for kind in POLICY_TYPES for entity in table.of_type(kind)])

    def get(self, entity_id: str) -> Entity | None:
        return self.by_id.get(entity_id)

    def of_type(self, entity_type: str) -> list[Entity]:
        return self._by_type[entity_type]

    def held_by(self, entity_type: str, *holders: str) -> list[Entity]:
        return [entity for holder in holders for entity in self._by_holder[entity_type].get(holder, ())]

    def holders(self, *entity_types: str) -> list[str]:
        return list(dict.fromkeys(holder for kind in entity_types for holder in self._by_holder[kind]))

    def holders_like(self, subject: str, *entity_types: str) -> list[str]:
        if entity_types not in self._by_form:
            by_form = self._by_form[entity_types] = defaultdict[str, list[str]](list)
            for holder in self.holders(*entity_types):
                by_form["*" if "*" in holder or "," in holder else visible_form(holder)].append(holder)
        by_form = self._by_form[entity_types]
        return list(dict.fromkeys([subject, *by_form.get(visible_form(subject), ()), *by_form.get("*", ())]))
