"""Reads and changes tables a batch at a time, so that memory does not grow with their size."""

from collections.abc import Callable, Iterator, Sequence

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from daemon_runtime.base.errors import InputError
from parquet_mcp.filters import Filter
from parquet_mcp.folder import Folder
from parquet_mcp.values import Object, batch_of, field_named, plain_type, rows_of, schema_like, storable

MOST_ROWS = 10_000
# The answer holds the rows twice, as indented text and as structure, and TypeScript clients stop reading at 10 MiB.
MOST_BYTES = 2 << 20
_BATCH_ROWS = 65_536
_ROWS_PER_STEP = 256
# Where the writer's name for a codec is not the file's.
_CODECS = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}

# Makes a batch's next version, given which of its rows match.
BatchEdit = Callable[[pa.RecordBatch, pa.Array], pa.RecordBatch]


def describe(folder: Folder, name: str) -> Object:
    with folder.reading(name) as file:
        columns = [{"name": it.name, "type": str(it.type), "nullable": it.nullable} for it in file.schema_arrow]
        return {"data_type": name, "rows": file.metadata.num_rows, "columns": columns}


def read(folder: Folder, name: str, columns: Sequence[str] | None, filters: Object, limit: int, offset: int) -> Object:
    with folder.reading(name) as file:
        schema = file.schema_arrow
        shown = [field_named(schema, column).name for column in dict.fromkeys(columns or schema.names)]
        records: list[Object] = []
        room = MOST_BYTES
        for batch in _matching(file, shown, Filter(filters, schema), offset):
            if len(records) == limit:
                return {"records": records, "has_more": True}
            wanted = batch.slice(0, limit - len(records))
            text = rows_of(wanted)
            if (room := room - len(text)) < 0:
                raise InputError(f"the rows come to over {MOST_BYTES >> 20} MiB; ask for fewer rows or columns")
            records += msgspec.json.decode(text)
            if wanted.num_rows < batch.num_rows:
                return {"records": records, "has_more": True}
        return {"records": records, "has_more": False}


def _matching(file: pq.ParquetFile, shown: list[str], where: Filter, offset: int) -> Iterator[pa.RecordBatch]:
    """The matching rows from `offset` on, in small batches, none of which is empty."""
    for batch in file.iter_batches(_BATCH_ROWS, columns=list(dict.fromkeys([*shown, *where.columns]))):
        found = batch.select(shown).filter(where.matches(batch))
        for start in range(offset, found.num_rows, _ROWS_PER_STEP):
            yield found.slice(start, _ROWS_PER_STEP)
        offset = max(offset - found.num_rows, 0)


def _compression(file: pq.ParquetFile) -> str:
    codec: str = file.metadata.row_group(0).column(0).compression if file.num_row_groups else "SNAPPY"
    return _CODECS.get(codec, codec)


def add(folder: Folder, name: str, record: Object) -> Object:
    if not record:
        raise InputError("the record is empty; send at least one column")
    with folder.locked(name):
        if not folder.has(name):
            schema = schema_like(record)
            with folder.drafting(name, schema, "SNAPPY") as draft:
                draft.write(batch_of(record, schema))
                draft.changed = True
            return {"added": 1, "created": True}
        with folder.reading(name) as file, folder.drafting(name, file.schema_arrow, _compression(file)) as draft:
            added, last = batch_of(record, file.schema_arrow), None
            for batch in file.iter_batches(_BATCH_ROWS):
                if last is not None:
                    draft.write(last)
                last = batch
            # With the rows before it, or each added row would get a row group of its own.
            draft.write(pa.Table.from_batches([added] if last is None else [last, added]))
            draft.changed = True
        return {"added": 1, "created": False}


def update(folder: Folder, name: str, filters: Object, updates: Object) -> Object:
    if not updates:
        raise InputError("`updates` is empty; send the columns to set")

    def editor(schema: pa.Schema) -> BatchEdit:
        values = {column: storable(value, field_named(schema, column)) for column, value in updates.items()}

        def edit(batch: pa.RecordBatch, matches: pa.Array) -> pa.RecordBatch:
            # By position, since `if_else` does not take every type.
            positions = pc.if_else(matches, batch.num_rows, pa.arange(0, batch.num_rows))
            columns = [
                pa.concat_arrays([old.cast(plain_type(it.type)), values[it.name]]).take(positions).cast(it.type)
                if it.name in values
                else old
                for it, old in zip(schema, batch.columns, strict=True)
            ]
            return pa.record_batch(columns, schema=schema)

        return edit

    return {"updated": _rewrite(folder, name, filters, editor)}


def delete(folder: Folder, name: str, filters: Object) -> Object:
    return {"deleted": _rewrite(folder, name, filters, lambda _: lambda batch, gone: batch.filter(pc.invert(gone)))}


def _rewrite(folder: Folder, name: str, filters: Object, editor: Callable[[pa.Schema], BatchEdit]) -> int:
    """Says how many rows matched."""
    if not filters:
        raise InputError("`filters` is empty, which would match every row; send at least one condition")
    matched = 0
    with folder.locked(name), folder.reading(name) as file:
        where, edit = Filter(filters, file.schema_arrow), editor(file.schema_arrow)
        with folder.drafting(name, file.schema_arrow, _compression(file)) as draft:
            for batch in file.iter_batches(_BATCH_ROWS):
                matches = where.matches(batch)
                matched += matches.true_count
                draft.write(edit(batch, matches) if matches.true_count else batch)
            draft.changed = matched > 0
    return matched
