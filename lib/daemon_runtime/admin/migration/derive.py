"""Grants from the tool lists of agent definitions."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct

from daemon_runtime.admin.migration.definitions import AgentDefinition, Unmapped, read_mapping
from daemon_runtime.admin.migration.fleet import Fleet
from daemon_runtime.admin.migration.plans import Plan, plan_for
from daemon_runtime.admin.migration.tool_lists import ToolNames
from daemon_runtime.admin.migration.translation import Translation
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.progress import tracked
from daemon_runtime.mcp.config import Config
from daemon_runtime.policy.subject import checked_subject

_NO_AGENT = "it names no agent; say whose it is with --agent SUB"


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
    from daemon_runtime.mcp.list_tools import list_config  # loads the SDK

    read = Config(config)
    tools: dict[str, list[str] | None] = {}
    failures = []
    for name, listed in list_config(read, environ).items():
        if isinstance(listed, GrantgateError):
            tools[name] = None
            failures.append(Derived([config], None, [Unmapped(config, str(listed))]))
        else:
            tools[name] = [tool["name"] for tool in listed]
    return ToolNames(tools, {name: server.alias or name for name, server in read.servers.items()}), failures


def derive(
    fleet: Fleet, definitions: Sequence[AgentDefinition], names: ToolNames, *, tighten: bool,
    agent: str | None = None, domain: str | None = None,
) -> list[Derived]:  # fmt: skip
    """`agent` is the subject of the files that name none, and of the others too if they all name the same one."""
    has_one_name = len({it.subject for it in definitions if it.subject}) <= 1
    by_subject: dict[str, list[AgentDefinition]] = defaultdict(list)
    nameless = []
    for it in definitions:
        subject = it.subject or it.file_name
        if agent is not None and (has_one_name if it.subject else it.entries is not None or it.is_broken):
            subject = agent
        if subject:
            by_subject[_with_domain(subject, domain)].append(it)
        else:
            missing = [Unmapped(it.source, _NO_AGENT)] if it.entries is not None else []
            nameless.append(Derived([it.source], None, [*missing, *it.problems]))
    usual = Counter(it.rpartition("@")[2] for it in {*fleet.modes, *by_subject} if "@" in it).most_common(1)
    results = []
    for subject, found in tracked(sorted(by_subject.items()), "Deriving grants"):
        results.append(result := _derive_one(fleet, subject, found, names, tighten))
        if result.plan and usual and "@" not in subject and subject != agent and not fleet.grants(subject):
            result.plan.notes.append(
                f"other subjects end in @{usual[0][0]}; if its AGENT_SUB does too, give --domain {usual[0][0]}"
            )
    return [*results, *nameless]


def _with_domain(subject: str, domain: str | None) -> str:
    if domain is not None and not re.fullmatch(r"@?[^@\s]+", domain):
        raise InputError("--domain takes what follows the @ of a subject; write it as in --domain example.org")
    return checked_subject(f"{subject.strip()}@{domain.lstrip('@')}" if domain and "@" not in subject else subject)


def _derive_one(
    fleet: Fleet, agent: str, definitions: list[AgentDefinition], names: ToolNames, tighten: bool
) -> Derived:
    read = Translation(definitions, names)
    appended, mode = read.other_fields(), fleet.mode(agent)
    is_unrestricted = any("*" in (it.entries or ()) for it in definitions)
    restricts = appended["deny"] or appended["files"]["deny"]
    if any(it.is_broken for it in definitions):
        plan = Plan(agent, mode, mode, notes=["it is left as it is, since what cannot be read may hold a deny"])
    elif read.wanted or read.asking or restricts or is_unrestricted or any(it.entries == [] for it in definitions):
        plan = plan_for(fleet, "derive", agent, read.wanted, asking=read.asking, appended=appended, tighten=tighten)
        plan.notes.extend(dict.fromkeys(read.notes))
        if is_unrestricted:
            plan.notes.append("it may use any tool; let it run in shadow, then use `grantgate migrate learn`")
    else:
        # Nothing is known of what it needs, which is not the same as its needing nothing.
        plan = Plan(agent, mode, mode, notes=list(dict.fromkeys(read.notes)))
    if len(definitions) > 1:
        plan.notes.append(f"it has {len(definitions)} definitions, and their lists are added up")
    return Derived([definition.source for definition in definitions], plan, read.unmapped)
