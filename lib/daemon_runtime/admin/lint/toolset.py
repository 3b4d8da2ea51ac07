"""The configured servers' tools, indexed for the questions that `lint` asks of them many thousand times."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from functools import cache
from itertools import islice

from msgspec import Struct

from daemon_runtime.admin.pins import Definition
from daemon_runtime.base.redaction import shorten
from daemon_runtime.base.spelling import near_miss, suggestion
from daemon_runtime.policy.acl import ToolPattern, is_glob, matches
from daemon_runtime.policy.builtins import BUILTINS
from daemon_runtime.policy.calls import BUILTIN, ToolInfo, split_label

# By server; None for one that did not answer.
ListedTools = Mapping[str, Sequence[Definition] | None]

_BUILTINS_BY_FOLDED = {name.lower(): name for name in BUILTINS}
_SHOWN_TOOLS = 5
# Each suggestion compares a name with all of the known ones.
_MOST_COMPARISONS = 200_000


class Sample(Struct, frozen=True):
    """How many tools there are, and the first few."""

    count: int
    first: list[str]

    @classmethod
    def of(cls, labels: Collection[str], without: Set[str] = frozenset()) -> "Sample":
        """Takes time by the size of `without`, where `labels` is a dict or a set."""
        shown = islice((label for label in labels if label not in without), _SHOWN_TOOLS)
        return cls(len(labels) - sum(label in labels for label in without), list(shown))

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        more = self.count - len(self.first)
        return ", ".join(shorten(label, 100) for label in self.first) + (f" and {more} more" if more else "")


class Names:
    """Finds what a glob matches without trying every name."""

    def __init__(self, names: Iterable[str]) -> None:
        self.all = sorted(set(names))
        self.matching = cache(self._matching)

    def _matching(self, pattern: str) -> list[str]:
        start = re.split(r"[*?\[]", pattern, maxsplit=1)[0]
        near = self.all[bisect_left(self.all, start) : bisect_left(self.all, start + "\U0010ffff")]
        return [name for name in (near if is_glob(pattern) else near[:1]) if matches(name, pattern)]


def meant_builtin(name: str) -> str | None:
    """Claude Code adds tools with each release, so only a near miss of a known one counts as a slip."""
    return None if name in BUILTINS else _BUILTINS_BY_FOLDED.get(near_miss(name, _BUILTINS_BY_FOLDED) or "")


def _is_destructive(definition: Definition) -> bool:
    """MCP's default for a tool that says nothing."""
    annotations = definition.get("annotations")
    harmless = isinstance(annotations, dict) and annotations.get("destructiveHint") is False
    return not harmless and not ToolInfo.from_definition(definition).read_only


class Toolset:
    """A label is `<server>:<tool>`."""

    def __init__(self, listed: ListedTools, builtins: Iterable[str]) -> None:
        self.listed = listed
        self.definitions = {f"{server}:{it['name']}": it for server, tools in listed.items() for it in tools or ()}
        self.labels = Names([*self.definitions, *(f"{BUILTIN}:{name}" for name in (*BUILTINS, *builtins))])
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for label in self.labels.all:
            self._by_name[split_label(label)[1]].append(label)
        self.names = Names(self._by_name)
        self.on = cache(self._on)
        self.destructive_on = cache(self._destructive_on)
        self._comparisons = 0

    def _on(self, servers: tuple[str, ...]) -> dict[str, Definition]:
        return {label: it for label, it in self.definitions.items() if split_label(label)[0] in servers}

    def _destructive_on(self, servers: tuple[str, ...]) -> dict[str, Definition]:
        return {label: it for label, it in self.on(servers).items() if _is_destructive(it)}

    def covered_by(self, pattern: ToolPattern) -> list[str]:
        """The labels of one of an ACL row's tools."""
        if "tool" not in pattern.kinds and "builtin" not in pattern.kinds:
            return []
        if pattern.server != "*":
            return self.labels.matching(f"{pattern.server}:{pattern.name}")
        return [label for name in self.names.matching(pattern.name) for label in self._by_name[name]]

    def suggest(self, name: str, known: Sequence[str]) -> str:
        self._comparisons += len(known)
        return suggestion(name[:200], known) if self._comparisons <= _MOST_COMPARISONS else ""
