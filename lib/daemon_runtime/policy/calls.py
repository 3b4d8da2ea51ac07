"""What is decided on: a call, and what its server says of the tool."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal
from urllib.parse import unquote

from msgspec import Struct

from daemon_runtime.base.exact_json import by_value, digest
from daemon_runtime.policy.builtins import claude_spelling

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


def spellings_of(call: "Call") -> set[str]:
    """Its name as a lenient server might read it, without case."""
    name = call.name
    spellings = {name, name.strip(), claude_spelling(name)}
    if call.kind == "resource":
        spellings |= {re.sub(r"(?<![:/])/(?:\.?/)+", "/", unquote(name).strip())}
    return {it.casefold() for it in spellings}


def climbs(uri: str) -> bool:
    """A server may resolve `..`, and so lead outside of what a glob seemed to match."""
    plain = re.sub(r"[\t\r\n]", "", uri)
    return bool(re.search(r"(?i)(^|[/\\:]|%2f|%5c)(\.|%2e){2}($|[/\\?#\s]|%2f|%5c)", plain))


class ToolInfo(Struct, frozen=True):
    """The default describes a tool that its server does not list."""

    properties: frozenset[str] | None = None
    read_only: bool = False
    digest: str = ""
    defaults: Mapping[str, Any] = {}
    """What the server takes for an argument that is left out."""

    def lacks(self, argument: str) -> bool:
        return bool(self.digest) and argument not in (self.properties or ())

    @classmethod
    def from_definition(cls, definition: Mapping[str, Any]) -> "ToolInfo":
        schema, annotations = definition.get("inputSchema"), definition.get("annotations")
        properties = schema.get("properties") if isinstance(schema, dict) else None
        properties = properties if isinstance(properties, dict) else {}
        defaults = {name: it.get("default") for name, it in properties.items() if isinstance(it, dict)}
        return cls(
            properties=frozenset(properties) or None,
            read_only=isinstance(annotations, dict) and annotations.get("readOnlyHint") is True,
            # By value, so that 1.50 from the wire and 1.5 from an SDK are one definition.
            digest=digest(by_value(pinned_part(definition))),
            defaults={name: value for name, value in defaults.items() if value is not None},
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
    unconfined: bool = False
    """The run is enforced and has no sandbox, which its records say."""
    in_tmp: tuple[str, ...] | None = None
    """Where the sandbox has a /tmp of its own: the entries of it that lead to the host's files. The rest is free."""


# For a recorded call that does not say where it ran. Only `files.deny` is then judged.
UNRECORDED = Workspace("/unrecorded", "/unrecorded")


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
    subagents: tuple[str, ...] | None = ()
    """The types of sub-agent that lead to the caller, outermost first. None where nobody can say whose call it is."""
    use_id: str | None = None
    """The client's id for this use of the tool, by which a hook and a proxy know the same call."""
    marks: Mapping[str, str] | None = None
    """The run's marks, each with the call that set it. The gate fills them in where the decision needs them."""
    session_id: object = None
    """The client's name for its conversation. Only recorded, and only if it is a string."""
    traceparent: object = None
    """The caller's W3C trace context. Only recorded, and only if it is well formed."""
    unconfined: bool = False
    """Its run is enforced and has no sandbox. Only recorded."""

    @property
    def label(self) -> str:
        return f"{self.server}:{self.name}"

    @property
    def op(self) -> str:
        """The capability that grants exactly this."""
        return self.label if self.kind == "builtin" else f"{self.kind}:{self.label}"
