"""Compares `files`, `hosts` and `env`. It mirrors `Confinement`."""

from collections.abc import Iterator, Sequence

from daemon_runtime.policy.comparison.differences import Difference, may_widen, widens
from daemon_runtime.policy.files import is_inside
from daemon_runtime.policy.holdings import Holdings
from daemon_runtime.policy.reach import Reach


def _listed(reaches: Sequence[Reach], key: str) -> list[str]:
    return list(dict.fromkeys(item for reach in reaches for item in getattr(reach, key) or ()))


def opened_files(before: Holdings, after: Holdings) -> Iterator[Difference]:
    """`files.deny` binds in every mode."""
    still = _listed([*after.reach, *after.ended_reach], "deny")
    for glob in _listed([*before.reach, *before.ended_reach], "deny"):
        if glob not in still:
            yield widens(f"`files.deny` no longer closes {glob[1:] if glob.startswith('/**/') else glob}")


def wider_reach(before: Holdings, after: Holdings) -> Iterator[Difference]:
    writable = _listed(before.reach, "write")
    for key, had in (("write", writable), ("read", [*writable, *_listed(before.reach, "read")])):
        for path in (path for path in _listed(after.reach, key) if path not in had):
            # A path inside a granted folder may be a link, or one that was protected.
            is_nested = any(is_inside(path, folder) for folder in had)
            yield (may_widen if is_nested else widens)(f"`files.{key}` gains {path}")
    for tool, folders in after.builtins.items():
        for folder in (folder for folder in folders if folder not in before.builtins.get(tool, ())):
            yield may_widen(f"builtin:{tool}: its `paths_` bring {folder} within the agent's reach")
    yield from (
        widens(f"`env` gains {it}") for it in _listed(after.reach, "env") if it not in _listed(before.reach, "env")
    )
    hosts = [rule for reach in before.reach for rule in reach.hosts or ()]
    for rule in (rule for reach in after.reach for rule in reach.hosts or () if rule not in hosts):
        is_near = any(
            it.name == rule.name or (it.name.startswith("*") and rule.name.endswith(it.name[1:])) for it in hosts
        )
        yield (may_widen if is_near else widens)(f"`hosts` gains {rule.name or ', '.join(map(str, rule.networks))}")
    old, new = (_defaults([*held.reach, *held.ended_reach]) for held in (before, after))
    yield from (widens(text) for text in new if text not in old)


def _defaults(stated: Sequence[Reach]) -> list[str]:
    """What an agent has for as long as no grant, live or ended, states something in its place."""
    reads = not any(reach.replaces_working_folder for reach in stated)
    holds = {
        "the whole working folder may be read again": reads,
        "the whole working folder may be written again": reads and all(reach.write is None for reach in stated),
        "`hosts` no longer bounds WebFetch": all(reach.hosts is None for reach in stated),
    }
    return [text for text, is_default in holds.items() if is_default]
