"""Copies one store into another, through the protocol alone.

Each round compares the two and writes what the target lacks. So a copy that was cut off resumes by itself, and a
round that finds nothing to write is the check of the result.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial

import msgspec
from msgspec import Struct

from daemon_runtime.admin.history.author import Author, current_author
from daemon_runtime.admin.history.changes import HISTORY, STORE_COPY, Revision, to_stored
from daemon_runtime.admin.store_copy import compare
from daemon_runtime.admin.store_copy.compare import Snapshot, by_identity, is_later_state, normalized, portable
from daemon_runtime.audit.shipper import ship
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.progress import report_progress
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.budget.ledger import Ledger
from daemon_runtime.home import write_atomically
from daemon_runtime.store.location import followed
from daemon_runtime.store.protocol import (
    GRANT,
    POLICY_TYPES,
    RECORD,
    Change,
    Entity,
    EntityStore,
    Record,
    RecordQuery,
    Schema,
    position,
)
from daemon_runtime.store.schemas import merged, name_digest, our_schemas
from daemon_runtime.sync.refresh import refresh

# A source that is in use changes between rounds. Each says whether it writes: the last only looks.
_ROUNDS = (True, True, False)
_MOST_PROBLEMS = 50
# Names the entities of a type that has no identity rule.
_COPIED_FROM = "copied_from"
_FIELD_TYPES = {bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_CHANGED = "differs in the target, where this copy did not write it so; pass --overwrite to replace it"
_NOT_KEPT = "is not in the target as it was sent; if the source is in use, run the copy again"


class CopyCount(Struct):
    what: str
    in_source: int = 0
    written: int = 0


class Report(Struct):
    tallies: list[CopyCount] = []
    grant_ids: dict[str, str] = {}
    """From old to new, for the grants whose id differs in the target."""
    differences: int = 0
    problems: list[str] = []
    """The first of those differences, in words."""


class _Round(Struct):
    writes: bool
    in_source: int = 0
    written: int = 0
    differences: int = 0
    problems: list[str] = []

    def differs(self, what: str, why: str) -> None:
        self.differences += 1
        if len(self.problems) < _MOST_PROBLEMS:
            self.problems.append(f"{what} {why}")


class StoreCopy:
    def __init__(self, source: EntityStore, target: EntityStore, *, overwrites: bool = False) -> None:
        """Without `overwrites`, a copy run again after the move cannot bring back a grant that was revoked since."""
        if source.location.url == target.location.url:
            raise InputError("the source and the target are one store; name two")
        self._source, self._target, self._overwrites = source, target, overwrites
        self._home = source.location.home
        self._report = Report()
        # By identity: each entity's digest in the target after we wrote it; empty until that is seen.
        self._written_digests: dict[str, str] = {}
        self._digests_path = self._home.folder("copies") / name_digest(source.location.url, target.location.url)

    def run(self, other_types: Sequence[str] = ()) -> Report:
        source, target = self._source, self._target
        if followed(self._home) == source.location.url:
            ship(source)
        # What restricts comes before what grants, and grants before what may name them.
        first = [*(kind for kind in POLICY_TYPES if kind != GRANT), GRANT]
        kinds = dict.fromkeys([*first, *our_schemas(), *source.entity_types(), *other_types])
        del kinds[RECORD]
        for kind in other_types:
            if not (source.entities(kind) or source.schema(kind)):
                raise InputError(f"{source.location.url} has no type `{kind}`; correct --type")
        if not any(map(source.entities, kinds)) and not any(source.records(RecordQuery(limit=1))):
            raise InputError(f"{source.location.url} holds nothing; check the source, which comes before the target")
        author = current_author(self._home, source.location.environ)
        with self._home.locked("copy"):
            with suppress(FileNotFoundError, msgspec.DecodeError):
                self._written_digests = msgspec.json.decode(self._digests_path.read_bytes(), type=dict[str, str])
            for kind in kinds:
                self._until_settled(kind, partial(self._entities, kind))
            self._note_in_history(author)
            self._until_settled("budget", self._budgets, rounds=(True,))
            target.extend_schema(merged(source.schema(RECORD), our_schemas()[RECORD]))
            self._until_settled(RECORD, partial(self._records, format_time(time.time())))
        if not target.location.is_remote or followed(self._home) == target.location.url:
            refresh(target)
        return self._report

    def _note_in_history(self, author: Author) -> None:
        """The changes themselves come with the source's history, and keep their authors."""
        if written := {it.what: it.written for it in self._report.tallies if it.written and it.what in POLICY_TYPES}:
            note = Revision(STORE_COPY, None, {"source": self._source.location.url, "written": written})
            reason = "with --overwrite" if self._overwrites else ""
            [fields] = to_stored([note], format_time(time.time()), "store copy", reason, author)
            self._target.write([Change(HISTORY, fields)])

    def _until_settled(self, what: str, run_round: Callable[[_Round], None], rounds: Sequence[bool] = _ROUNDS) -> None:
        written = 0
        for writes in rounds:
            report_progress(f"Copying {what}")
            run_round(last := _Round(writes))
            written += last.written
            if not last.written:
                break
        self._report.tallies.append(CopyCount(what, last.in_source, written))
        self._report.differences += last.differences
        self._report.problems += last.problems

    def _entities(self, kind: str, this: _Round) -> None:
        entities = self._source.entities(kind)
        this.in_source = len(entities)
        schema = self._schema_for(kind, entities)
        wanted = by_identity(schema, entities, partial(self._for_target, schema))
        held = by_identity(schema, self._target.entities(kind), portable)
        changes: list[Change] = []
        for key, twins in wanted.items():
            if key != compare.NO_IDENTITY and len(twins) == 1:
                changes += self._edit(key, *twins[0], held[key][0][0] if key in held else None, this)
                continue
            for entity, _ in twins:
                why = "shares its identity with another" if key else f"has none of {schema.identity}"
                this.differs(f"{kind} {entity.entity_id}", f"{why}; mend that in the source")
        # Removed from the source since we copied it.
        gone = {key: it[0][0] for key, it in held.items() if key not in wanted and self._is_ours(key, it[0][0])}
        write_atomically(self._digests_path, msgspec.json.encode(self._written_digests))
        if this.writes and (changes or gone):
            self._target.write(changes)
            for key, entity in gone.items():
                self._target.delete(entity.entity_id)
                del self._written_digests[key]
            this.written = len(changes) + len(gone)
            return
        for entity in gone.values():
            this.differs(f"{kind} {entity.entity_id}", "is still in the target; run the copy again")

    def _edit(self, key: str, entity: Entity, fields: Snapshot, there: Entity | None, this: _Round) -> Iterator[Change]:
        kind = entity.entity_type
        if there and normalized(kind, portable(there)) == normalized(kind, fields):
            if key in self._written_digests:
                self._written_digests[key] = exact_json.digest(there.snapshot)
            if kind == GRANT and there.entity_id != entity.entity_id:
                self._report.grant_ids[entity.entity_id] = there.entity_id
        elif not this.writes:
            this.differs(f"{kind} {entity.entity_id}", _NOT_KEPT)
        elif self._overwrites or (self._is_ours(key, there) if there else not self._written_digests.get(key)):
            self._written_digests.setdefault(key, "")
            removed = dict.fromkeys(portable(there)) if there else {}
            yield Change(kind, removed | fields, there.entity_id if there else None)
        else:
            this.differs(f"{kind} {entity.entity_id}", _CHANGED)

    def _is_ours(self, key: str, there: Entity) -> bool:
        return self._written_digests.get(key) == exact_json.digest(there.snapshot)

    def _schema_for(self, kind: str, entities: Sequence[Entity]) -> Schema:
        """Registers the type with the target. Some stores drop the fields that a schema does not declare."""
        in_use = {
            name: {"type": _FIELD_TYPES.get(type(value), "string")}
            for entity in entities
            for name, value in entity.snapshot.items()
        }
        schema = our_schemas().get(kind)
        if declared := self._source.schema(kind):
            schema = merged(schema, declared)
        if schema is None or not schema.identity:
            schema = merged(schema, Schema(kind, "1.0.0", {_COPIED_FROM: {"type": "string"}}, [_COPIED_FROM]))
        schema = merged(schema, Schema(kind, schema.version, in_use, schema.identity))
        if (current := self._target.schema(kind)) != merged(current, schema):
            self._target.extend_schema(schema)
        return schema

    def _for_target(self, schema: Schema, entity: Entity) -> Snapshot:
        """The entity's fields as the target should hold them."""
        fields: Snapshot = compare.renamed(portable(entity), self._report.grant_ids)
        return {_COPIED_FROM: entity.entity_id} | fields if schema.identity == [_COPIED_FROM] else fields

    def _budgets(self, this: _Round) -> None:
        """Or the move would give every agent a fresh budget. Two stores that keep them in this home share them."""
        with closing(Ledger.open(self._source.location)) as old, closing(Ledger.open(self._target.location)) as new:
            for account in old.accounts():
                this.in_source += 1
                if (added := new.catch_up(old, account)) is None:
                    this.differs(f"budget {account}", "was spent from in both stores; the target's count stands")
                this.written += bool(added)
            if not self._target.location.is_neotoma and (others := old.other_homes(time.time())):
                remedy = "lower the limits until their windows have passed"
                this.differs("budgets", f"were also spent by {others} other homes, which is not copied; {remedy}")

    def _records(self, until: str, this: _Round) -> None:
        """Both stores list records in one order, so they are compared in one pass and in little memory."""
        # A record without a time is only the end of a call that was pruned.
        query = RecordQuery(since=format_time(0), until=until)
        held = self._target.records(query)
        there = next(held, None)
        batch: list[Record] = []
        for record in self._source.records(query):
            this.in_source += 1
            while there and position(there) < position(record):
                there = next(held, None)
            if this.in_source % self._target.batch_size == 0:
                report_progress(f"{this.in_source:,} records compared, {this.written:,} written")
            if there and position(there) == position(record):
                if there == record or is_later_state(there, record) or record.items() <= there.items():
                    continue
                if not is_later_state(record, there) and not self._overwrites:
                    this.differs(f"call {record['call_id']}", _CHANGED)
                    continue
            if not this.writes:
                this.differs(f"call {record['call_id']}", _NOT_KEPT)
                continue
            batch.append(record)
            if len(batch) == self._target.batch_size:
                self._deliver(batch, this)
        self._deliver(batch, this)

    def _deliver(self, batch: list[Record], this: _Round) -> None:
        refused = self._target.deliver(batch) if batch else {}
        for call_id, why in refused.items():
            this.differs(f"call {call_id}", f"was refused: {why}")
        this.written += len(batch) - len(refused)
        batch.clear()
