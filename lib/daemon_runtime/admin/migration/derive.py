"""Grants from the tool lists of agent definitions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from daemon_runtime.admin.migration.definitions import AgentDefinition, Unmapped, read_mapping
from daemon_runtime.admin.migration.fleet import Fleet
from daemon_runtime.admin.migration.merge import one_per_op
from daemon_runtime.admin.migration.plans import Plan, plan_for
from daemon_runtime.admin.migration.tool_lists import GrantEntry, ToolNames
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.mcp.config import read_config


class Derived(Struct, frozen=True):
    sources: list[str]
    plan: Plan | None
    """None for a file that names no agent."""
    unmapped: list[Unmapped]


def tool_names(config: str | None, mapping: str | None, environ: Mapping[str, str]) -> tuple[ToolNames, list[Derived]]:
    """Asks the config's servers for their tools. Also returns the failures of those that gave none."""
    names, failures = _ask_servers(config, environ) if config else (ToolNames(), [])
    if mapping:
        names.mapping = read_mapping(mapping, names)
    return names, failures


def _ask_servers(config: str, environ: Mapping[str, str]) -> tuple[ToolNames, list[Derived]]:
    from daemon_runtime.mcp.list_tools import list_tools  # loads the SDK

    servers = read_config(config)
    tools: dict[str, list[str] | None] = {}
    failures = []
    for name, listed in list_tools(servers, environ).items():
        if isinstance(listed, GrantgateError):
            tools[name] = None
            failures.append(Derived([config], None, [Unmapped(config, str(listed))]))
        else:
            tools[name] = [tool["name"] for tool in listed]
    return ToolNames(tools, {name: server.alias or name for name, server in servers.items()}), failures


def derive(fleet: Fleet, definitions: Iterable[AgentDefinition], names: ToolNames, *, tighten: bool) -> list[Derived]:
    by_subject: dict[str, list[AgentDefinition]] = defaultdict(list)
    nameless = []
    for definition in definitions:
        if definition.subject:
            by_subject[definition.subject].append(definition)
        else:
            nameless.append(Derived([definition.source], None, list(definition.problems)))
    return [*(_derive_one(fleet, *found, names, tighten) for found in sorted(by_subject.items())), *nameless]


def _derive_one(
    fleet: Fleet, agent: str, definitions: list[AgentDefinition], names: ToolNames, tighten: bool
) -> Derived:
    wanted: list[GrantEntry] = []
    denied: list[GrantEntry] = []
    unmapped = [problem for definition in definitions for problem in definition.problems]
    for definition in definitions:
        for found, entries in ((wanted, definition.entries or ()), (denied, definition.disallowed)):
            for entry in entries:
                try:
                    found.extend(names.resolve(entry))
                except InputError as error:
                    lead = "it is disallowed, but " if found is denied else ""
                    unmapped.append(Unmapped(definition.source, f"{lead}{error}", entry))
    if wanted or any(definition.entries == [] for definition in definitions):
        held = [it.entry for stored in fleet.grants(agent) for it in stored.grant.permissions.deny]
        appended = {"deny": [it for it in one_per_op(denied) if it not in held]}
        plan = plan_for(fleet, "derive", agent, one_per_op(wanted), appended=appended, tighten=tighten)
    else:
        # Nothing is known of what it needs, which is not the same as its needing nothing.
        plan = Plan(agent, fleet.mode(agent), fleet.mode(agent))
    if len(definitions) > 1:
        plan.notes.append(f"it has {len(definitions)} definitions, and their lists are added up")
    return Derived([definition.source for definition in definitions], plan, unmapped)
