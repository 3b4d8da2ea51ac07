"""ACL rows and pins that no longer meet a tool."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import filter as matching

from daemon_runtime.admin.lint.problems import Note, Problem
from daemon_runtime.admin.lint.toolset import Names, Sample, Toolset, meant_builtin
from daemon_runtime.admin.pins import Pin, review
from daemon_runtime.policy.acl import AclRow, ToolPattern, is_glob, listed
from daemon_runtime.policy.calls import BUILTIN


def check_rows(rows: Iterable[AclRow], tools: Toolset, holders: Names, *, partial: bool) -> Iterator[Problem]:
    """`partial` says that `holders` and `tools` are those of only some agents."""
    for row in (row for row in rows if not row.freeze):
        if note := _check_row(row, tools, holders, partial=partial):
            remedy = f"correct the row, or run `grantgate acl remove {row.entity_id}`"
            yield Problem(note[0], note[1], f"{note[2]}; {remedy}", row.agent, row.tool, row.entity_id)


def _check_row(row: AclRow, tools: Toolset, holders: Names, *, partial: bool) -> Note | None:
    if row.problem:
        return "error", "malformed", row.problem
    if row.agent != "*" and not any(map(holders.matching, listed(row.agent))):
        hint = "" if partial else tools.suggest(row.agent, holders.all)
        return None if partial else ("error", "acl_no_agent", f"the ACL row matches no agent that has a grant{hint}")
    for text, pattern in zip(listed(row.tool), row.patterns, strict=True):
        if _may_match(pattern, tools):
            continue
        hint = tools.suggest(text, (tools.labels if ":" in text else tools.names).all)
        # The row may be meant for the servers of other agents, or for a built-in tool that we do not know.
        is_doubtful = (partial and is_glob(row.agent)) or (
            pattern.server == BUILTIN and not meant_builtin(pattern.name)
        )
        renamed = "" if matching([*tools.listed, BUILTIN], pattern.server) else ", as if its server had been renamed"
        return "warn" if is_doubtful else "error", "acl_no_tool", f"the ACL row matches no tool{hint}{renamed}"
    return None


def _may_match(pattern: ToolPattern, tools: Toolset) -> bool:
    if "tool" not in pattern.kinds and "builtin" not in pattern.kinds:
        return bool(matching(tools.listed, pattern.server))
    silent = [server for server, offered in tools.listed.items() if offered is None]
    return bool(tools.covered_by(pattern) or matching(silent, pattern.server))


def check_pins(pins: Mapping[str, Pin], tools: Toolset) -> Iterator[Problem]:
    for server, pin in pins.items():
        if server not in tools.listed:
            if heir := _renamed_to(pin, pins, tools):
                message = f"no server is called `{server}`, and `{heir}` has its tools without a pin"
                remedy = f"run `grantgate pin --server {heir}`, then `grantgate pin --remove {server}`"
                yield Problem("warn", "renamed_server", f"{message}; {remedy}", None, server, pin.entity.entity_id)
            continue
        changes = review(server, offered, pin).changes if (offered := tools.listed[server]) is not None else ()
        if changed := Sample.of([it.tool for it in changes if it.after is not None]):
            message = f"new or changed since the pin, and so denied: {changed}; review with `grantgate pin`"
            yield Problem("warn", "pin_outdated", message, None, server, pin.entity.entity_id)


def _renamed_to(pin: Pin, pins: Mapping[str, Pin], tools: Toolset) -> str | None:
    """A server without a pin that has most of this pin's tools."""
    for server, offered in tools.listed.items():
        if server not in pins and 2 * sum(it["name"] in pin.digests for it in offered or ()) > len(pin.digests):
            return server
    return None
