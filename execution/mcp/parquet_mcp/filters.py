"""`{"column": value}`, `{"column": [values]}` or `{"column": {"gte": 5, "lt": 9}}`. All conditions must hold."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.redaction import shorten
from parquet_mcp.values import Object, array_of, field_named, plain_type

RowFilter = Callable[[pa.Array], pa.Array]

_ORDERINGS = {"gt": pc.greater, "gte": pc.greater_equal, "lt": pc.less, "lte": pc.less_equal}
OPERATORS = ("eq", "ne", *_ORDERINGS, "in", "contains")


class Filter:
    def __init__(self, conditions: Object, schema: pa.Schema) -> None:
        self.columns = list(conditions)
        self._tests = [
            (name, test)
            for name, condition in conditions.items()
            for test in _tests(field_named(schema, name), condition)
        ]

    def matches(self, batch: pa.RecordBatch) -> pa.Array:
        """True or false for each row, and never null."""
        results = (test(batch[name].cast(plain_type(batch[name].type))) for name, test in self._tests)
        return reduce(pc.and_, results, pa.repeat(True, batch.num_rows)).fill_null(False)


def _tests(field: pa.Field, condition: Any) -> Iterator[RowFilter]:
    if type(condition) is not dict:
        condition = {"in" if type(condition) is list else "eq": condition}
    if not condition:
        raise InputError(f"the filter on `{field.name}` is empty; send a value, or one of {', '.join(OPERATORS)}")
    for operator, operand in condition.items():
        try:
            test = _test(field, operator.removeprefix("$"), operand)
            test(array_of([], field))
        except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
            raise InputError(f"`{operator}` does not apply to {field.type}; filter on another column") from None
        yield test


def _test(field: pa.Field, operator: str, operand: Any) -> RowFilter:
    if operator == "ne":
        equal = _test(field, "eq", operand)
        return lambda column: pc.invert(equal(column).fill_null(False))
    if operator == "eq" and operand is None:
        return lambda column: column.is_null()
    if operator == "eq" or (operator in _ORDERINGS and operand is not None):
        compare, value = _ORDERINGS.get(operator, pc.equal), array_of([operand], field)[0]
        return lambda column: compare(column, value)
    if operator == "in" and type(operand) is list:
        values = array_of(operand, field)
        return lambda column: pc.is_in(column, values)
    if operator == "contains" and type(operand) is str:
        return lambda column: pc.match_substring(column, operand)
    if operator in OPERATORS:
        wanted = {"in": "a list", "contains": "a string"}.get(operator, "a value that is not null")
        raise InputError(f"the filter on `{field.name}` misuses `{operator}`; give it {wanted}")
    raise InputError(f"there is no operator `{shorten(operator, 40)}`; use one of {', '.join(OPERATORS)}")
