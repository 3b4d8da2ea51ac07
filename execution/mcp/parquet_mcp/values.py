"""Between JSON and Arrow's types. A value that its column cannot hold is refused, never cut to fit."""

from base64 import b64decode
from collections.abc import Sequence
from math import isfinite
from typing import Any

import msgspec
import pyarrow as pa
from pyarrow import types

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.redaction import shorten
from daemon_runtime.base.spelling import suggestion

Object = dict[str, Any]

_MISFITS = (pa.ArrowException, ValueError, TypeError, OverflowError)


def _is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_binary(kind: pa.DataType) -> bool:
    return bool(types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind))


def plain_type(kind: pa.DataType) -> pa.DataType:
    """How a column is encoded says nothing of its values."""
    return kind.value_type if types.is_dictionary(kind) else kind


def _json_type(kind: pa.DataType) -> pa.DataType:
    """The nearest type that JSON holds without loss. Python's own times stop at microseconds."""
    kind = plain_type(kind)
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_time(kind) or types.is_decimal(kind):
        return pa.string()
    if types.is_duration(kind):
        return pa.int64()
    if _is_list(kind):
        return pa.large_list(_json_type(kind.value_type))
    if types.is_map(kind):
        return pa.map_(_json_type(kind.key_type), _json_type(kind.item_type))
    return pa.struct([it.with_type(_json_type(it.type)) for it in kind]) if types.is_struct(kind) else kind


def rows_of(batch: pa.RecordBatch) -> bytes:
    """As a JSON array. Bytes become base64; NaN and the infinities become null."""
    schema = pa.schema([it.with_type(_json_type(it.type)) for it in batch.schema])
    return msgspec.json.encode(batch.cast(schema).to_pylist())


def field_named(fields: pa.Schema | pa.StructType, name: str) -> pa.Field:
    if (index := fields.get_field_index(name)) < 0:
        hint = suggestion(name[:200], [it.name for it in fields])
        raise InputError(f"there is no column `{shorten(name, 100)}`{hint}; see get_schema")
    return fields.field(index)


def _converted(value: Any, kind: pa.DataType) -> Any:
    """The Python value from which Arrow makes exactly `value`. Left alone, it would take 1.5 for 1, or true for 1."""
    kind = plain_type(kind)
    if value is None:
        return None
    if _is_list(kind) and type(value) is list:
        return [_converted(item, kind.value_type) for item in value]
    if types.is_struct(kind) and type(value) is dict:
        return {name: _converted(item, field_named(kind, name).type) for name, item in value.items()}
    if types.is_map(kind) and type(value) in (dict, list):
        pairs = value.items() if type(value) is dict else value
        return [(_converted(key, kind.key_type), _converted(item, kind.item_type)) for key, item in pairs]
    if types.is_decimal(kind) and type(value) in (str, int, float):
        return pa.scalar(str(value)).cast(kind)
    if types.is_time(kind) and type(value) is str:
        return pa.scalar(f"1970-01-01 {value}").cast(pa.timestamp(kind.unit)).cast(kind)
    if (types.is_timestamp(kind) or types.is_date(kind)) and type(value) is str:
        return pa.scalar(value).cast(kind)
    if _is_binary(kind) and type(value) is str:
        return b64decode(value, validate=True)
    if (types.is_integer(kind) or types.is_duration(kind)) and type(value) in (int, float) and value == int(value):
        return int(value)
    if types.is_floating(kind) and type(value) in (int, float) and isfinite(pa.scalar(value, kind).as_py()):
        return value
    is_text = types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)
    if type(value) is (bool if types.is_boolean(kind) else str if is_text else None):
        return value
    raise TypeError


def _remedy(kind: pa.DataType) -> str:
    if types.is_timestamp(kind):
        return f"send it as 2027-01-31T09:30:00{'Z' if kind.tz else ''}"
    if types.is_date(kind):
        return "send it as 2027-01-31"
    return "send it as base64" if _is_binary(kind) else "send a value of that type"


def array_of(values: Sequence[Any], field: pa.Field) -> pa.Array:
    kind = plain_type(field.type)
    try:
        return pa.array([_converted(value, kind) for value in values], kind)
    except _MISFITS:
        raise InputError(f"`{field.name}` holds {kind}, and the value does not fit; {_remedy(kind)}") from None


def storable(value: Any, field: pa.Field) -> pa.Array:
    """An array of the one value."""
    if value is None and not field.nullable:
        raise InputError(f"`{field.name}` cannot be null; send a value for it")
    return array_of([value], field)


def batch_of(record: Object, schema: pa.Schema) -> pa.RecordBatch:
    for name in record:
        field_named(schema, name)
    return pa.record_batch([storable(record.get(it.name), it).cast(it.type) for it in schema], schema=schema)


def _is_vague(kind: pa.DataType) -> bool:
    parts = [kind.field(index).type for index in range(kind.num_fields)]
    return bool(types.is_null(kind) or (types.is_struct(kind) and not parts) or any(map(_is_vague, parts)))


def schema_like(record: Object) -> pa.Schema:
    fields = []
    for name, value in record.items():
        try:
            kind = pa.scalar(value).type
        except _MISFITS:
            kind = pa.null()
        if _is_vague(kind):
            raise InputError(
                f"a table's first record sets its types, and `{shorten(name, 100)}` shows none;"
                " send it without nulls, empty lists or mixed lists"
            )
        fields.append(pa.field(name, kind))
    return pa.schema(fields)
