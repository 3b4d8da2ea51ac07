"""The tools. Each names its table `data_type`, which a grant's `tables` binds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.in_server import protect
from parquet_mcp import tables
from parquet_mcp.filters import OPERATORS
from parquet_mcp.folder import Folder

_FILTERS = (
    'By column: a value, a list of values, or operators such as {"gte": 5, "lt": 9}.'
    f" All must hold. Operators: {', '.join(OPERATORS)}."
)
DataType = Annotated[str, Field(description="The table's name.")]
Filters = Annotated[dict[str, Any], Field(description=_FILTERS)]

_READS = ToolAnnotations(read_only_hint=True, destructive_hint=False, idempotent_hint=True, open_world_hint=False)
_ADDS = ToolAnnotations(read_only_hint=False, destructive_hint=False, idempotent_hint=False, open_world_hint=False)
_DESTROYS = ToolAnnotations(read_only_hint=False, destructive_hint=True, idempotent_hint=True, open_world_hint=False)


@contextmanager
def _for_the_model() -> Iterator[None]:
    """The SDK hides the words of any other error."""
    try:
        yield
    except GrantgateError as error:
        raise ToolError(str(error)) from None


def new_server(folder: Folder, name: str) -> MCPServer[Any]:
    app: MCPServer[Any] = MCPServer(name, log_level="WARNING")
    protect(app)

    def tool(annotations: ToolAnnotations) -> Callable[[Callable[..., Any]], object]:
        return lambda function: app.tool(annotations=annotations)(_for_the_model()(function))

    @tool(_READS)
    def list_data_types() -> dict[str, Any]:
        """List the tables."""
        return {"data_types": folder.names()}

    @tool(_READS)
    def get_schema(data_type: DataType) -> dict[str, Any]:
        """Give a table's columns, their types, and its number of rows."""
        return tables.describe(folder, data_type)

    @tool(_READS)
    def read_parquet(
        data_type: DataType,
        columns: Annotated[list[str] | None, Field(description="Only these; by default all.")] = None,
        filters: Annotated[dict[str, Any] | None, Field(description=_FILTERS)] = None,
        limit: Annotated[int, Field(ge=1, le=tables.MOST_ROWS)] = 100,
        offset: Annotated[int, Field(ge=0, description="Matching rows to skip.")] = 0,
    ) -> dict[str, Any]:
        """Read a table's rows, in the order in which they are stored."""
        return tables.read(folder, data_type, columns, filters or {}, limit, offset)

    @tool(_ADDS)
    def add_record(data_type: DataType, record: dict[str, Any]) -> dict[str, Any]:
        """Add one row; a column left out is null. A table that does not exist is made, with this row's types."""
        return tables.add(folder, data_type, record)

    @tool(_DESTROYS)
    def update_records(data_type: DataType, filters: Filters, updates: dict[str, Any]) -> dict[str, Any]:
        """Set the columns in `updates` on every row that matches."""
        return tables.update(folder, data_type, filters, updates)

    @tool(_DESTROYS)
    def delete_records(data_type: DataType, filters: Filters) -> dict[str, Any]:
        """Delete every row that matches."""
        return tables.delete(folder, data_type, filters)

    return app
