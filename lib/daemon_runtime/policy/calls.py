"""What is decided on: a call, and what its server says of the tool."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from msgspec import Struct

from daemon_runtime.base.exact_json import by_value, digest

Kind = Literal["tool", "builtin", "resource", "prompt", "network"]
KINDS: tuple[Kind, ...] = ("tool", "builtin", "resource", "prompt")
# Stands in for the server's name in calls of built-in tools.
BUILTIN = "builtin"
# And in connections, whose name is `host:port`.
NETWORK = "network"

# Follows `..` and symlinks, and gives "" for a path that is ambiguous. Handed in, because policy touches no file.
ResolvePath = Callable[[str], str]

_PINNED_FIELDS = ("title", "description", "inputSchema", "outputSchema", "annotations")


def pinned_part(definition: Mapping[str, Any]) -> dict[str, Any]:
    """What a pin holds of a `tools/list` entry: all that a model reads or a decision trusts."""
    return {field: definition[field] for field in _PINNED_FIELDS if definition.get(field) is not None}


def split_label(text: str) -> tuple[str, str]:
    """The two parts of SERVER:TOOL, trimmed; "" for one that is missing. Only a tool's name may hold a colon."""
    server, _, name = text.partition(":")
    return server.strip(), name.strip()


class ToolInfo(Struct, frozen=True):
    """The default describes a tool that its server does not list."""

    properties: frozenset[str] | None = None
    read_only: bool = False
    digest: str = ""

    @classmethod
    def from_definition(cls, definition: Mapping[str, Any]) -> "ToolInfo":
        schema, annotations = definition.get("inputSchema"), definition.get("annotations")
        properties = schema.get("properties") if isinstance(schema, dict) else None
        return cls(
            properties=frozenset(properties) if properties and isinstance(properties, dict) else None,
            read_only=isinstance(annotations, dict) and annotations.get("readOnlyHint") is True,
            # By value, so that 1.50 from the wire and 1.5 from an SDK are one definition.
            digest=digest(by_value(pinned_part(definition))),
        )


class Workspace(Struct, frozen=True):
    """Where an agent's own tools run. All are absolute paths on the agent's host."""

    folder: str
    """Where the run started: `${CWD}` in a grant."""
    home: str
    """The user's home: `${HOME}` in a grant, and `~` in a call."""
    scratch: tuple[str, ...] = ()
    """Folders of the run's own, such as its temporary one, which it may read and write."""
    provided: tuple[str, ...] = ()
    """What the run is given to read, such as the user's skills."""
    hidden: tuple[str, ...] = ()
    """The globs of `files.deny` that the sandbox or the client's own rules keep out of a search's results."""


class FileUse(Struct, frozen=True):
    path: str
    """Absolute, starting with `~/`, or relative to the call's `cwd`."""
    writes: bool


class Call(Struct, gc=False):
    server: str
    name: str
    """The tool's or prompt's name, or the resource's URI."""
    arguments: dict[str, Any]
    tool: ToolInfo | None = None
    """None where nobody has asked the server."""
    kind: Kind = "tool"
    workspace: Workspace | None = None
    """For a built-in. The gate fills in its own where none is given."""
    cwd: str | None = None
    """Where a built-in's relative paths start, if the agent has left the workspace's folder."""

    @property
    def label(self) -> str:
        return f"{self.server}:{self.name}"

    @property
    def op(self) -> str:
        """The capability that grants exactly this."""
        return self.label if self.kind == "builtin" else f"{self.kind}:{self.label}"
