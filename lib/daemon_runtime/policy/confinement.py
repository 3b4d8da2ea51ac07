"""What one agent's own tools may touch in one workspace, for the gate and for the sandbox alike."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import filterfalse, islice

from msgspec import Struct

from daemon_runtime.policy import files
from daemon_runtime.policy.builtins import COMMAND_TOOLS
from daemon_runtime.policy.calls import Call, FileUse, ResolvePath, Workspace
from daemon_runtime.policy.file_calls import FILE_TOOLS, FileTarget, file_targets
from daemon_runtime.policy.files import CWD
from daemon_runtime.policy.hosts import Destination, any_covers, loopback_ports, parse_destination, url_destination
from daemon_runtime.policy.reach import Reach, line_to_add

# A connection's `for` argument, where the proxy knows that it serves the model or a fetch that the gate has allowed.
FOR_MODEL, FOR_FETCH = "model", "WebFetch"
# Or that it is a confined MCP server's, which its own entry has allowed.
FOR_SERVER = "server"

_NARROWED = "this is granted, but left out by the run's `--only` file or the entry in `subagents`; add it there"


class View(Struct, frozen=True):
    """What the sandbox is built from. A path may be a file, and need not exist."""

    read: tuple[str, ...] = ()
    """With the system's paths, and all of `write`."""
    write: tuple[str, ...] = ()
    read_only: tuple[str, ...] = ()
    """Inside `write`, yet not to be written. Where the two nest, the deeper path counts."""
    deny: tuple[str, ...] = ()
    """Globs, as `PathGlobs` reads them."""
    env: tuple[str, ...] = ()
    has_shell: bool = False
    problem: str | None = None
    """Why the agent may not start in this folder."""
    local_ports: tuple[int, ...] = ()
    """The ports of this host's loopback that `hosts` names."""


Walk = Callable[[str], Iterable[str]]
"""Lists the files at or below a path. Handed in, because policy touches no file."""

# A larger folder is taken to hold a denied file.
_MOST_FILES_WALKED = 100_000


class Confinement:
    """One agent's reach in one workspace.

    `stated` are the live grants' and their roles'. `ended` permit nothing, but their denies hold and the defaults that
    they replaced stay away. `builtins` maps each granted tool, or `*`, to the folders of its `paths_` constraints.
    """

    def __init__(
        self, workspace: Workspace, resolve_path: ResolvePath, *, stated: Sequence[Reach], ended: Sequence[Reach],
        builtins: Mapping[str, Sequence[str]], narrowing: Sequence[Reach] = (), walk: Walk | None = None,
    ) -> None:  # fmt: skip
        self._workspace, self._resolve_path, self._walk = workspace, resolve_path, walk
        self._stated, self._ever_stated, self._narrowing = stated, (*stated, *ended), narrowing
        self._builtins = builtins
        self._denied = [glob for reach in (*stated, *ended, *narrowing) for glob in reach.deny]
        self._has_shell = any(name == "*" or name in COMMAND_TOOLS for name in builtins)

    def denial(self, call: Call, uses: Sequence[FileUse] = ()) -> str | None:
        """Why `files.deny` forbids the call, in every mode."""
        if not self._denied or call.kind != "builtin":
            return None
        for target in self._targets(call, uses):
            real = self._real_paths(target)
            if not real:
                return _unclear(target)
            for path in dict.fromkeys((*map(files.normalize, target.readings), *real)):
                if glob := self._hidden.match(path):
                    return f"the grant's `files.deny` closes this path with {self._entries[glob]}; use another file"
            for folder in real if target.access == "search" else ():
                if glob := self._met_by_search(folder, target.endings):
                    return (
                        f"the search may meet a file that the grant's `files.deny` closes with {self._entries[glob]};"
                        " search a narrower folder, or only one kind of file, as with the glob *.py"
                    )
        return None

    def refusal(self, call: Call, uses: Sequence[FileUse] = ()) -> str | None:
        """Why an enforced agent may not make the call, with the line that would let it."""
        if call.kind == "network" or (call.kind == "builtin" and call.name == "WebFetch"):
            return self._host_refusal(call)
        if call.kind != "builtin":
            return None
        if call.name == "Monitor" and call.arguments.get("ws") is not None and (reason := self._host_refusal(call)):
            return reason
        for target in self._targets(call, uses):
            real = self._real_paths(target)
            if not real:
                return _unclear(target)
            for path in filterfalse(self._is_in_own_tmp, real):
                if (
                    reason := self._write_refusal(path)
                    if target.access == "write"
                    else self._read_refusal(path, target)
                ):
                    return reason
        return None

    @cached_property
    def view(self) -> View:
        names = [name for reach in self._stated for name in reach.env or ()]
        limits = [reach.env for reach in self._narrowing if reach.env is not None]
        read, write = (
            tuple(path for path in paths if not self._hidden.match(path))
            for paths in ((*files.SYSTEM_PATHS, *self._readable), self._writable)
        )
        return View(
            read=tuple(dict.fromkeys(read)),
            write=write,
            read_only=self._read_only,
            deny=self._hidden.globs,
            env=tuple(name for name in dict.fromkeys(names) if all(name in limit for limit in limits)),
            has_shell=self._has_shell,
            problem=self._problem(),
            local_ports=loopback_ports(rule for reach in self._stated for rule in reach.hosts or ()),
        )

    def _problem(self) -> str | None:
        if not self._has_shell and FILE_TOOLS.keys().isdisjoint(self._builtins):
            return None
        if self._holds_home and all(reach.read is None and reach.write is None for reach in self._stated):
            return (
                f"the working folder {self._folder} is or holds the user's home; start the agent in a project's folder,"
                " or state `files.read` or `files.write` in its grant"
            )
        if glob := self._hidden.match(self._folder):
            return f"`files.deny` closes the working folder with {self._entries[glob]}; start the agent in another"
        return None

    def _targets(self, call: Call, uses: Sequence[FileUse]) -> Iterator[FileTarget]:
        cwd = call.cwd or self._workspace.folder
        return file_targets(call.name, call.arguments, uses, cwd=cwd, home=self._workspace.home)

    def _resolve(self, path: str) -> str:
        try:
            return self._resolve_path(path)
        except (OSError, ValueError, RecursionError):
            return ""

    def _real_paths(self, target: FileTarget) -> list[str]:
        """Empty if they cannot all be known."""
        real = [] if target.problem else [self._resolve(reading) for reading in target.readings]
        return real if all(real) else []

    # What is denied

    @cached_property
    def _entries(self) -> dict[str, str]:
        """The entry of `files.deny` from which each absolute glob comes."""
        globs = {files.expand(entry, self._workspace, as_glob=True): entry for entry in self._denied}
        globs |= {files.through_links(glob, self._resolve): entry for glob, entry in globs.items()}
        return {glob: json.dumps(entry[1:] if entry.startswith("/**/") else entry) for glob, entry in globs.items()}

    @cached_property
    def _hidden(self) -> files.PathGlobs:
        return files.PathGlobs(self._entries)

    def _met_by_search(self, folder: str, endings: tuple[str, ...]) -> str | None:
        exposed = [glob for glob in self._hidden.may_hold(folder) if glob not in self._workspace.hidden]
        if not exposed or self._walk is None:
            return next(iter(exposed), None)
        globs, starts = files.PathGlobs(exposed), [files.split_glob(glob)[0] for glob in exposed]
        for start in {start if files.is_inside(start, folder) else folder for start in starts}:
            found = iter(self._walk(start))
            for path in islice(found, _MOST_FILES_WALKED):
                if path.lower().endswith(endings) and (glob := globs.match(path)):
                    return glob
            if next(found, None):
                return exposed[0]
        return None

    # What is granted

    @cached_property
    def _folder(self) -> str:
        return self._resolve(self._workspace.folder) or self._workspace.folder

    @cached_property
    def _home(self) -> str:
        return self._resolve(self._workspace.home) or self._workspace.home

    @cached_property
    def _holds_home(self) -> bool:
        return files.is_inside(self._home, self._folder)

    @cached_property
    def _reads_by_default(self) -> bool:
        return not self._holds_home and not any(reach.replaces_working_folder for reach in self._ever_stated)

    @cached_property
    def _writes_by_default(self) -> bool:
        has_writer = self._has_shell or any(FILE_TOOLS.get(name) == "write" for name in self._builtins)
        return has_writer and self._reads_by_default and all(reach.write is None for reach in self._ever_stated)

    @cached_property
    def _writers_folders(self) -> list[str]:
        writers = (name for name in self._builtins if name == "*" or FILE_TOOLS.get(name) == "write")
        return [folder for name in writers for folder in self._builtins[name]]

    @cached_property
    def _writable(self) -> tuple[str, ...]:
        entries = [CWD] * self._writes_by_default + [entry for reach in self._stated for entry in reach.write or ()]
        roots = self._roots(entries + self._writers_folders)
        for reach in self._narrowing:
            if reach.write is not None:
                roots = _common(roots, self._roots(reach.write))
            elif reach.read is not None:
                roots = _common(roots, self._roots([] if reach.replaces_working_folder else [CWD]))
        return tuple(dict.fromkeys([*roots, *filter(None, map(self._resolve, self._workspace.scratch))]))

    @cached_property
    def _readable(self) -> tuple[str, ...]:
        entries = [CWD] * self._reads_by_default
        entries += (entry for reach in self._stated for entry in (*(reach.read or ()), *(reach.write or ())))
        entries += (folder for folders in self._builtins.values() for folder in folders)
        roots = self._roots(entries)
        for reach in self._narrowing:
            if reach.read is not None:
                roots = _common(roots, self._roots(_all_of(reach)))
        return tuple(dict.fromkeys([*roots, *self._writable, *self._roots(self._workspace.provided)]))

    @cached_property
    def _system(self) -> tuple[str, ...]:
        return tuple(filter(None, map(self._resolve, files.SYSTEM_PATHS)))

    def _roots(self, entries: Iterable[str]) -> list[str]:
        """Real paths. A link where an agent may have put it grants nothing: it would choose its own next grant."""
        written = [CWD] * (not self._holds_home) + self._writers_folders
        written += (entry for reach in self._ever_stated for entry in reach.write or ())
        places = {place: self._resolve(place) for place in (files.expand(it, self._workspace) for it in written)}
        places |= {real: real for real in places.values() if real}
        roots = []
        for path in (files.expand(entry, self._workspace) for entry in entries):
            real = self._resolve(path)
            unlinked = (
                files.normalize(f"{to}/{path[len(it) :]}") for it, to in places.items() if files.is_inside(path, it)
            )
            if real and all(real == it for it in unlinked):
                roots.append(real)
        return roots

    @cached_property
    def _read_only(self) -> tuple[str, ...]:
        roots = [root for root in self._writable if root not in map(self._resolve, self._workspace.scratch)]
        # The working folder may lie deep inside a folder that is granted.
        tops = [*roots, self._folder]
        places = dict.fromkeys(place for top in tops for place in files.places_that_run(top, self._home))
        inside = [place for place in places if _deepest(place, roots) not in (None, place)]
        linked = [real for real in map(self._resolve, inside) if _deepest(real, roots) not in (None, real)]
        return tuple(dict.fromkeys([*inside, *linked]))

    def _is_in_own_tmp(self, path: str) -> bool:
        if (shared := self._workspace.in_tmp) is None or not path.startswith("/tmp/"):
            return False
        return not _deepest(path, shared)

    def _read_refusal(self, path: str, target: FileTarget) -> str | None:
        if _deepest(path, self._readable) or _deepest(path, self._system):
            return None
        if _deepest(path, self._unnarrowed._readable):
            return _NARROWED
        wanted = self._worth_granting(path, is_folder=target.access == "search")
        return f"the path is outside what this agent may read; {line_to_add('read', [wanted])}"

    def _write_refusal(self, path: str) -> str | None:
        if root := _deepest(path, self._writable):
            closed = _deepest(path, self._read_only)
            if not (files.runs_outside(path, root) or (closed and len(closed) > len(root))):
                return None
            return (
                "what is written there would later run outside the sandbox; leave the change to a person,"
                f" or have the operator name {json.dumps(self._spelt(path))} in `files.write`"
            )
        if _deepest(path, self._unnarrowed._writable):
            return _NARROWED
        if self._workspace.scratch and path.rpartition("/")[0] in ("/tmp", "/var/tmp"):
            return f"the path is outside what this agent may write; use $TMPDIR, which is {self._workspace.scratch[0]}"
        # Stating `write` replaces the default, so the line must keep it.
        wanted = [CWD] * self._writes_by_default + [self._worth_granting(path, is_folder=False)]
        return f"the path is outside what this agent may write; {line_to_add('write', wanted)}"

    @cached_property
    def _unnarrowed(self) -> "Confinement":
        if not self._narrowing:
            return self
        ended = self._ever_stated[len(self._stated) :]
        return Confinement(
            self._workspace, self._resolve_path, stated=self._stated, ended=ended, builtins=self._builtins
        )

    def _worth_granting(self, path: str, *, is_folder: bool) -> str:
        """A file's folder, unless that would open far more than was asked for."""
        folder = path.rpartition("/")[0]
        is_wide = folder.count("/") < 2 or files.is_inside(self._home, folder) or folder.startswith(f"{self._home}/.")
        return self._spelt(
            path if is_folder or (is_wide and folder != self._folder) or folder == self._home else folder
        )

    def _spelt(self, path: str) -> str:
        return files.abbreviate(path, Workspace("/" if self._holds_home else self._folder, self._home))

    # Hosts

    def _host_refusal(self, call: Call) -> str | None:
        try:
            to, purpose = _destination(call)
        except ValueError as error:
            return f"the gate cannot tell where this leads; {error}"
        if purpose in (FOR_MODEL, FOR_SERVER):
            return None
        is_unbounded = all(reach.hosts is None for reach in self._ever_stated)
        is_free_fetch = purpose == FOR_FETCH and is_unbounded and not to.is_private
        if not is_free_fetch and not any(any_covers(reach.hosts or (), to) for reach in self._stated):
            what = "is a private address, and not" if to.is_private else "is not"
            return f"{to} {what} among this agent's hosts; {line_to_add('hosts', [to.entry])}"
        if any(reach.hosts is not None and not any_covers(reach.hosts, to) for reach in self._narrowing):
            return _NARROWED
        return None


def _destination(call: Call) -> tuple[Destination, object]:
    """And what the connection is for. Raises ValueError with the remedy."""
    if call.kind == "network":
        return parse_destination(call.name), call.arguments.get("for")
    if call.name == "WebFetch":
        return url_destination(call.arguments.get("url")), FOR_FETCH
    web_socket = call.arguments["ws"]
    return url_destination(web_socket.get("url") if isinstance(web_socket, dict) else None, "ws"), None


def _all_of(reach: Reach) -> list[str]:
    return [*([] if reach.replaces_working_folder else [CWD]), *(reach.read or ()), *(reach.write or ())]


def _deepest(path: str, roots: Iterable[str]) -> str | None:
    return max((root for root in roots if files.is_inside(path, root)), key=len, default=None)


def _common(left: Sequence[str], right: Sequence[str]) -> list[str]:
    # Only a grant opens what would run outside.
    narrower = [it for it in right if (root := _deepest(it, left)) and not files.runs_outside(it, root)]
    return [*(it for it in left if _deepest(it, right)), *narrower]


def _unclear(target: FileTarget) -> str:
    return f"the gate cannot tell which file this is; {target.problem or 'spell the path as its folder lists it'}"
