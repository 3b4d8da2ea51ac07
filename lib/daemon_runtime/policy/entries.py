"""Finds the entries that speak of a call, in time that does not grow with their number."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.base.spelling import loose
from daemon_runtime.policy.acl import escape_glob, matches
from daemon_runtime.policy.builtins import COMMAND_TOOLS
from daemon_runtime.policy.calls import Call, Kind, climbs, spellings_of
from daemon_runtime.policy.capability import Capability

# In place of a state, for a live grant that restricts as an ended one does.
SET_ASIDE = "set aside by GRANT_ID"
# Each set of ended grants that speak of one tool is weighed, so there cannot be many.
MOST_ENDED = 6


class Entry(Struct, frozen=True, eq=False):
    capability: Capability
    grant_id: str
    role: str = ""
    ended: str = ""
    """The state of its grant, if that is not live."""

    @property
    def source(self) -> str:
        return f"the role {self.role}" if self.role else f"the grant {self.grant_id}"

    def __str__(self) -> str:
        return f"`{self.capability.op}` in {self.source}" + (f" ({self.ended})" if self.ended else "")


# From the most specific to the least. None is empty.
Levels = tuple[tuple[Entry, ...], ...]


class Reading(Struct, frozen=True):
    """One way to read the entries for a call. The call must pass under each, and the terms of all apply."""

    levels: Levels
    note: str = ""
    """Added to a denial, to say why it is read this way."""


class TooManyEnded(Exception):
    pass


class EntryIndex:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = list(entries)
        self._named: dict[tuple[Kind | None, str, str], list[Entry]] = {}
        self._globs: dict[tuple[Kind, str], list[Entry]] = {}
        for entry in self.entries:
            kind, server, name = entry.capability.kind, _plain(entry.capability.server), entry.capability.name
            if kind in ("resource", "prompt") and "*" in name:
                self._globs.setdefault((kind, server), []).append(entry)
            else:
                self._named.setdefault((kind, server, _plain(name)), []).append(entry)

    def _alike(self, kind: Kind, server: str, name: str) -> list[Entry]:
        """Those with this name in any spelling."""
        return self._named.get((kind, _plain(server), _plain(name)), [])

    def _levels(self, call: Call, *, generous: bool) -> list[list[Entry]]:
        kind, server = call.kind, call.server
        if not self.entries:
            return [[], [], []] if kind == "tool" else [[], []]
        exact = self._alike(kind, server, call.name)
        if kind in ("resource", "prompt"):
            globs = self._globs.get((kind, _plain(server)), ())
            levels = [exact, [it for it in globs if _glob_covers(it.capability.name, call, generous=generous)]]
        else:
            levels = [exact if call.name != "*" else [], self._alike(kind, server, "*")]
        if not generous:
            levels[0] = [it for it in levels[0] if it.capability.name == call.name]
            levels = [[it for it in level if it.capability.server == server] for level in levels]
        return [*levels, self._alike(kind, "*", "*")] if kind == "tool" else levels

    def wildcards(self, server: str) -> list[list[Entry]]:
        """The levels of `tool:<server>:*` and `tool:*`."""
        return self._levels(Call(server, "*", {}), generous=False)

    def readings(self, call: Call) -> list[Reading]:
        """The first is that of the live entries alone, and has no levels if none of them permits the call.

        The others can only restrict: they add the entries of ended grants, those that spell the name another way, and
        for a tool that runs commands those of the shell. Raises TooManyEnded.
        """
        variants = [(self._levels(call, generous=False), "")]
        if (alike := self._levels(call, generous=True)) != variants[0][0]:
            variants.append((alike, "the grant spells this name another way, and its terms apply to every spelling"))
        if call.kind == "builtin" and call.name in COMMAND_TOOLS and call.name != "Bash":
            shell = self._levels(replace(call, name="Bash"), generous=False)
            variants += [(shell, "it runs commands, so the terms of builtin:Bash apply")] if shell[0] else []
        opening = self.wildcards(call.server) if call.kind in ("resource", "prompt") else []
        readings = []
        for levels, note in variants:
            for ended in _ended_sets([*levels, *opening]):
                kept = _keeping(levels, ended) or _if_open(_keeping(opening, ended))
                if kept or not note:
                    readings.append(Reading(kept, "; ".join(filter(None, [note, _ended_note(ended)]))))
        return readings

    def opens(self, server: str) -> bool:
        """Whether a wildcard without terms gives all of the server. Raises TooManyEnded."""
        levels = self.wildcards(server)
        return all(_if_open(_keeping(levels, ended)) for ended in _ended_sets(levels))

    def catching(self, call: Call) -> list[Entry]:
        """For denies: all whose op could mean this call."""
        found = [entry for level in self._levels(call, generous=True) for entry in level]
        if call.kind == "builtin" and call.name in COMMAND_TOOLS and call.name != "Bash":
            found += self._alike("builtin", call.server, "Bash")
        if call.kind in ("resource", "prompt"):
            whole = self._levels(Call(call.server, "*", {}), generous=True)
            found += [entry for level in whole for entry in level if not entry.capability.has_conditions]
        return found


def _plain(name: str) -> str:
    return loose(name) or name


def _glob_covers(pattern: str, call: Call, *, generous: bool) -> bool:
    if pattern == "*" or climbs(call.name):
        return pattern == "*" or generous
    glob = "*".join(map(escape_glob, pattern.split("*")))
    return any(matches(it, glob.casefold()) for it in spellings_of(call)) if generous else matches(call.name, glob)


def _ended_sets(levels: Sequence[Sequence[Entry]]) -> Iterator[Sequence[Entry]]:
    """Every set of the ended grants among these entries, the empty one first. One entry stands for each grant.

    A call was held to one of these sets before the last grant ended, so holding it to all of them never loosens.
    """
    said: dict[str, list[object]] = {}
    first: dict[str, Entry] = {}
    for entry in (entry for level in levels for entry in level if entry.ended):
        first.setdefault(entry.grant_id, entry)
        said.setdefault(entry.grant_id, []).append(entry.capability.entry)
    # Rotating keys leaves a row of grants that say the same.
    distinct = {repr(said[grant_id]): entry for grant_id, entry in first.items()}
    if len(distinct) > MOST_ENDED:
        raise TooManyEnded
    for count in range(len(distinct) + 1):
        yield from combinations(distinct.values(), count)


def _keeping(levels: Sequence[Sequence[Entry]], ended: Sequence[Entry]) -> Levels:
    grants = {entry.grant_id for entry in ended}
    return tuple(filter(None, (tuple(it for it in level if not it.ended or it.grant_id in grants) for level in levels)))


def _ended_note(ended: Sequence[Entry]) -> str:
    if not ended:
        return ""
    grant_id = ended[0].grant_id
    if ended[0].ended == SET_ASIDE:
        return f"the grant {grant_id} still restricts, though GRANT_ID names another"
    return f"the grant {grant_id} is {ended[0].ended}, and still restricts until `grantgate grant delete {grant_id}`"


def _if_open(wildcards: Levels) -> Levels:
    """Only a tool wildcard that has no terms, of its own or inherited, opens a server's resources and prompts."""
    if not wildcards or not all(entry.capability.is_bare for entry in wildcards[0]):
        return ()
    for own in (entry.capability for entry in wildcards[0]):
        for above in (entry.capability for level in wildcards[1:] for entry in level):
            inherits = (
                (above.has_conditions and not own.drops_constraints)
                or (above.asks and own.consent is None)
                or (above.limits and not own.drops_limits)
            )
            if inherits or above.problem:
                return ()
    return wildcards[:1]
