"""Tool lists as agent definitions write them, and the capabilities that their entries stand for. Pure.

`split_list` and `ToolNames.resolve` take any JSON value or text, and raise nothing but InputError.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.policy.acl import escape_glob, matches
from daemon_runtime.policy.builtins import BUILTINS, COMMAND_TOOLS, MCP_PREFIX, claude_spelling, current_name
from daemon_runtime.policy.capability import parse_capability

GrantEntry = dict[str, Any]

_LONGEST_ENTRY = 1000
_OLD_BASH = "bash:"
_NAMED_BY = {"Agent": "allowed_subagent_type", "Skill": "allowed_skill"}
_MAP_IT = "say what it means in a --mapping file"


def split_list(value: object) -> list[str]:
    """The entries of a YAML list, of a string split by commas or spaces, or of a JSON array inside a string."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError, ValueError):
            raise InputError('the list is broken JSON; write it as ["Read", "mcp__ledger__store"]') from None
    if isinstance(value, str):
        return list(dict.fromkeys(_entries_of_text(value)))
    if not isinstance(value, list):
        raise InputError("the list is neither a list nor text; write it as [Read, mcp__ledger__store]")
    return list(dict.fromkeys(entry for item in value for entry in _entries_of_item(item)))


def _entries_of_item(item: object) -> list[str]:
    if isinstance(item, dict) and len(item) == 1 and all(isinstance(it, str) for it in (*item, *item.values())):
        # YAML reads `- bash: git status` as a mapping.
        item = ": ".join(*item.items())
    if isinstance(item, str):
        return [item.strip()] if item.strip().lower().startswith(_OLD_BASH) else _entries_of_text(item)
    if isinstance(item, list | dict):
        raise InputError("the list holds a nested list or object; write one tool in each item")
    return [] if item is None else [str(item)]


def _entries_of_text(text: str) -> list[str]:
    return [entry for piece in _split(text, ",\n") for entry in _words(piece)]


def _split(text: str, separators: str) -> Iterator[str]:
    """Splits outside of parentheses."""
    depth = start = 0
    for found in re.finditer(f"[(){separators}]", text):
        depth = max(0, depth + (found[0] == "(") - (found[0] == ")"))
        if depth == 0 and found[0] not in "()":
            yield text[start : found.start()]
            start = found.end()
    yield text[start:]


def _words(piece: str) -> list[str]:
    entries: list[list[str]] = []
    for word in filter(None, _split(piece, r"\s")):
        if entries and entries[-1][0].lower().startswith(_OLD_BASH):
            # An old-style rule holds spaces, so it runs to the next comma.
            entries[-1] += [" ", word]
        elif entries and word.startswith("("):
            # `Bash (git:*)` must not read as all of Bash.
            entries[-1].append(word)
        else:
            entries.append([word])
    return ["".join(entry) for entry in entries]


def split_scope(entry: str) -> tuple[str, str]:
    """The tool of `Tool(scope)` and its scope; two empty strings for an entry of another form."""
    match = re.fullmatch(r"(\w+) ?\((.*)\)", entry, re.DOTALL)
    return (current_name(match[1]), match[2].strip()) if match else ("", "")


class ToolNames:
    """Says what an entry stands for, or why that is not certain."""

    def __init__(
        self,
        servers: Mapping[str, Sequence[str] | None] | None = None,
        aliases: Mapping[str, str] = {},
    ) -> None:
        """`servers` holds each configured server's tools, or None for a server that did not list them.

        `aliases` holds the client's name for a server, where that is not the one that grants go by.
        """
        self.mapping: Mapping[str, Sequence[GrantEntry]] = {}
        """What the operator says entries mean. It comes before all else."""
        self._servers = servers
        self._prefixes = {it: MCP_PREFIX + claude_spelling(aliases.get(it, it)) for it in servers or ()}
        self._silent = [server for server, tools in (servers or {}).items() if tools is None]
        self._by_claude_name: dict[str, list[str]] = defaultdict(list)
        self._by_bare_name: dict[str, list[str]] = defaultdict(list)
        for server, tools in (servers or {}).items():
            prefix = self._prefixes[server]
            for name in (prefix, f"{prefix}__*"):
                self._by_claude_name[name].append(f"tool:{server}:*")
            # A tool named `*` must not pass for the wildcard.
            for tool in dict.fromkeys(tool for tool in tools or () if "*" not in tool):
                self._by_claude_name[f"{prefix}__{claude_spelling(tool)}"].append(f"tool:{server}:{tool}")
                self._by_bare_name[tool].append(f"tool:{server}:{tool}")

    def resolve(self, entry: str) -> list[GrantEntry]:
        if entry in self.mapping:
            return [dict(it) for it in self.mapping[entry]]
        if len(entry) > _LONGEST_ENTRY:
            raise InputError(f"it is longer than {_LONGEST_ENTRY} characters; look for an unclosed parenthesis")
        # Text that was copied from a web page has no-break spaces, with which a rule would match nothing.
        plain = re.sub(r"[^\S\n]", lambda it: it[0] if it[0].isascii() else " ", entry)
        if not re.sub(r"[\t\n]", "", plain).isprintable():
            raise InputError("it holds an invisible character; type it again")
        return [checked(it) for it in self._resolve(plain)]

    def _resolve(self, entry: str) -> list[GrantEntry]:
        if entry == "*":
            raise InputError("the agent is unrestricted; let it run, then use `grantgate migrate learn`")
        if entry.startswith(MCP_PREFIX):
            if "(" in (entry := entry.removesuffix("(*)")):
                raise InputError("a server's tool takes no rule; grant it by hand with `param_constraints`")
            return [{"op": op} for op in (self._by_spelling(entry) if self._servers is None else self._by_list(entry))]
        if entry.lower().startswith(_OLD_BASH):
            return [_old_rule(entry[len(_OLD_BASH) :].strip())]
        tool, scope = split_scope(entry)
        if tool:
            return [_with_rule(tool, scope)]
        if "(" in entry or ")" in entry:
            raise InputError("its parentheses do not pair up; write a rule as Bash(git status:*)")
        if entry in BUILTINS:
            return [{"op": f"builtin:{entry}"}]
        if ":" in entry and parse_capability({"op": entry}).kind:
            return [{"op": entry}]
        return [{"op": self._by_tool_alone(entry)}]

    def _by_spelling(self, entry: str) -> list[str]:
        name = entry.removeprefix(MCP_PREFIX)
        if len(re.findall("(?=__)", name)) > 1:
            raise InputError("it is unclear where the server's name ends; give --mcp-config to look it up")
        server, separator, tool = name.partition("__")
        if "*" in server or not server or (separator and not tool) or ":" in server:
            raise InputError("it names no one server; write mcp__<server>__<tool> or mcp__<server>__*")
        if "*" in tool and tool != "*":
            raise InputError("only the server knows which tools match it; give --mcp-config")
        return [f"tool:{server}:{tool or '*'}"]

    def _by_list(self, entry: str) -> list[str]:
        spelling = "*".join(map(claude_spelling, entry.split("*")))
        ops = self._by_claude_name.get(spelling, [])
        servers = [server for server, prefix in self._prefixes.items() if spelling.startswith(f"{prefix}__")]
        if not spelling.endswith("__*") and (silent := [server for server in servers if server in self._silent]):
            raise InputError(f"the server `{silent[0]}` did not list its tools; mend it, or {_MAP_IT}")
        if not ops and "*" in spelling and len(servers) == 1:
            glob = "*".join(map(escape_glob, spelling.split("*")))
            groups = (ops for name, ops in self._by_claude_name.items() if "*" not in name and matches(name, glob))
            if matching := [op for ops in groups for op in ops if op.startswith(f"tool:{servers[0]}:")]:
                return matching
        if not ops:
            own = tuple(f"{self._prefixes[server]}__" for server in servers)
            hint = suggestion(spelling, (it for it in self._by_claude_name if it.startswith(own) and "*" not in it))
            raise InputError(f"no configured server has it{hint}; correct it, or {_MAP_IT}")
        return [_only(ops)]

    def _by_tool_alone(self, name: str) -> str:
        if self._servers is None:
            raise InputError(f"it names no server{_like_builtin(name)}; give --mcp-config, or {_MAP_IT}")
        if self._silent:
            raise InputError(f"it may belong to `{self._silent[0]}`, which listed no tools; mend that, or {_MAP_IT}")
        if not (ops := self._by_bare_name.get(name)):
            raise InputError(f"no configured server has a tool of that name{_like_builtin(name)}; {_MAP_IT}")
        return _only(ops)


def _like_builtin(name: str) -> str:
    return suggestion(name, [builtin for builtin in BUILTINS if abs(len(builtin) - len(name)) <= 1 < len(name) - 2])


def _only(ops: Sequence[str]) -> str:
    if len(ops) > 1:
        raise InputError(f"it could be {' or '.join(ops[:5])}; {_MAP_IT}")
    return ops[0]


def _old_rule(rule: str) -> GrantEntry:
    if any(word in BUILTINS or word.lower().startswith((MCP_PREFIX, _OLD_BASH)) for word in rule.split()):
        raise InputError("it is unclear where the command ends; put commas between the entries")
    return _with_rule("Bash", rule)


def _with_rule(tool: str, rule: str) -> GrantEntry:
    if tool in BUILTINS and rule == "*":
        return {"op": f"builtin:{tool}"}
    names = [re.sub(r"[: ]\*$", "", it.strip()) for it in rule.split(",")]
    if tool in _NAMED_BY and all(it and "*" not in it for it in names):
        return {"op": f"builtin:{tool}", "param_constraints": {_NAMED_BY[tool]: names}}
    if tool not in COMMAND_TOOLS:
        raise InputError(
            f"a grant has no such rule, and all of {tool} would be more than it says;"
            " grant it by hand with `param_constraints`"
        )
    return {"op": f"builtin:{tool}", "rules": [rule]}


def checked(entry: GrantEntry) -> GrantEntry:
    """Refuses an entry that the gate would not read as written."""
    capability = parse_capability(entry)
    if capability.problem:
        raise InputError(capability.problem)
    if capability.kind is None or not entry["op"].isprintable():
        raise InputError(f"{entry['op']!r} is not a capability; write tool:<server>:<tool> or builtin:<Name>")
    return entry | {"op": capability.op}
