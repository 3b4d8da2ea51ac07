"""Turns a view into bubblewrap's mounts. Nothing exists inside that is not mounted here."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Literal

from daemon_runtime.base.errors import InputError
from daemon_runtime.dispatch.sandbox import placeholders
from daemon_runtime.dispatch.sandbox.repositories import named_code
from daemon_runtime.policy.confinement import View
from daemon_runtime.policy.files import SYSTEM_PATHS, PathGlobs, is_inside, runs_outside

_MountAccess = Literal["read", "write", "hidden", "empty"]

# How far below a writable folder other repositories and projects are looked for. Denied files are found at any depth.
_NESTED_DEPTH = 4
_NO_PROJECTS = ("node_modules", "site-packages", "objects")
_MOST_LINKS = 40


class Mounts:
    """The deepest mount above a path says what the sandbox may do with it. `cleanup` undoes what the host was given."""

    def __init__(self, view: View, shown: Iterable[str], home: str, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._access: dict[str, _MountAccess] = {"/tmp": "empty"}
        self._sources: dict[str, str] = {}
        self._links: dict[str, str] = {}
        self._made: list[str] = []
        self._restored: list[str] = []
        self._roots = [path for path in view.write if os.path.exists(path) and not is_inside(path, "/proc")]
        self.placeholders: list[str] = []
        self.descriptors: list[int] = []
        """What bubblewrap must inherit."""
        for path in (*view.read, *shown):
            self._show(path)
        self._access |= dict.fromkeys(self._roots, "write")
        for path in [it for it, access in self._access.items() if access == "read" and self._in_root(it)]:
            del self._access[path]
        # Programs expect to write to their home. This one lasts as long as the run.
        if self._at(home) is None and home != "/":
            self._access[home] = "empty"
        # The host's services listen there.
        self._access["/run"] = "empty"
        for path in view.read_only:
            self.protect(path)
        self._search(PathGlobs(view.deny))

    def _at(self, path: str) -> _MountAccess | None:
        while path not in self._access and path != "/":
            path = os.path.dirname(path)
        return self._access.get(path)

    def _in_root(self, path: str) -> bool:
        return any(is_inside(path, root) for root in self._roots)

    def _from_host(self, path: str) -> bool:
        return self._at(path) in ("read", "write")

    @property
    def hidden(self) -> list[str]:
        return [path for path, access in self._access.items() if access == "hidden"]

    @property
    def closed(self) -> frozenset[str]:
        """What the sandbox cannot change for good, though it may lie in a writable folder."""
        return frozenset([*self._restored, *(path for path, access in self._access.items() if access != "write")])

    @property
    def guards(self) -> dict[str, bool]:
        """The mounts that close what the one below them opens, each with whether it hides it."""
        return {
            path: access == "hidden"
            for path, access in self._access.items()
            if not is_inside(path, "/proc")
            and (access == "hidden" or (access == "read" and self._at(os.path.dirname(path)) == "write"))
        }

    @property
    def in_tmp(self) -> tuple[str, ...] | None:
        """The entries of /tmp that lead to something of the host's. None if /tmp is the host's own."""
        tops = ("/".join(path.split("/")[:3]) for path in (*self._access, *self._links) if path.startswith("/tmp/"))
        return tuple(dict.fromkeys(tops)) if self._access.get("/tmp") == "empty" else None

    def _show(self, path: str) -> None:
        """For reading, under this very spelling."""
        real = os.path.realpath(path)
        if os.path.exists(real):
            self._links.update(_links_on_the_way(path))
            if not self._from_host(real):
                self._access[real] = "read"

    def give(self, path: str, source: str | None = None, *, writable: bool = False) -> None:
        """Something of the run's own, even inside a hidden folder."""
        self._access[path], self._sources[path] = "write" if writable else "read", source or path

    def give_if_absent(self, path: str, source: str) -> None:
        if not self._from_host(path):
            self.give(path, source)

    def make_exist(self, folder: str) -> None:
        """For a working folder that is not granted, or only in parts."""
        if not self._from_host(folder):
            self._made.append(folder)

    def give_empty(self, path: str) -> None:
        if self._from_host(path):
            os.makedirs(path, mode=0o700, exist_ok=True)
        self._access[path] = "empty"

    def hide(self, path: str) -> None:
        path = os.path.realpath(path)
        for below in [it for it in self._access if is_inside(it, path)]:
            del self._access[below]
        if self._from_host(path) and os.path.exists(path):
            self._pin_folders_above(path)
            self._access[path] = "hidden"

    def protect(self, path: str) -> None:
        """The path can be neither changed nor created, nor replaced along with a folder above it."""
        if self._at(path) != "write":
            return
        reached = ""
        for name in path.split("/")[1:]:
            reached += f"/{name}"
            if os.path.islink(reached):
                if self._at(reached) == "write":
                    self._pin_folders_above(reached)
                    # Nothing can be mounted on a link.
                    self._restored.append(reached)
                    self._cleanup.callback(_restore_link, reached, os.readlink(reached))
                if not os.path.islink(real := os.path.realpath(path)) and real == os.path.realpath(real):
                    self.protect(real)
                return
            if self._at(reached) == "write" and (placeholders.is_placeholder(reached) or not os.path.exists(reached)):
                if not self._hold(reached):
                    return
                break
            if not os.path.isdir(reached):
                break
        self._pin_folders_above(reached)
        self._access[reached] = "read"
        if _is_git_config(reached):
            # Git outside would replace the file, and so lift this mount. It does not while its lock is taken.
            self.protect(f"{reached}.lock")
            for named in named_code(reached):
                if named not in self._roots:
                    self.protect(named)

    def _hold(self, path: str) -> bool:
        if (lock := placeholders.hold(path)) is not None:
            self.placeholders.append(path)
            self._cleanup.callback(placeholders.remove_if_unused, path)
            self._cleanup.callback(os.close, lock)
        return lock is not None

    def _pin_folders_above(self, path: str) -> None:
        """A mount point cannot be renamed."""
        while (path := os.path.dirname(path)) != "/" and self._at(path) == "write":
            self._access[path] = "write"

    def _search(self, denied: PathGlobs) -> None:
        system = set(map(os.path.realpath, SYSTEM_PATHS))
        # A glob for any folder, such as **/*.pem, is not about the system's files.
        anchored = PathGlobs(glob for glob in denied.globs if not glob.startswith("/**"))
        pending = [(path, 0) for path in self._access if self._from_host(path) and os.path.isdir(path)]
        seen: set[tuple[str, bool]] = set()
        while pending:
            folder, depth = pending.pop()
            globs = anchored if any(is_inside(folder, it) for it in system) and not self._in_root(folder) else denied
            for_projects = depth < _NESTED_DEPTH and self._at(folder) == "write"
            if (folder, for_projects) in seen or not self._from_host(folder) or folder in ("/proc", "/dev", "/sys"):
                continue
            seen.add((folder, for_projects))
            if for_projects or globs.may_hold(folder):
                pending += self._search_folder(folder, depth, globs)

    def _search_folder(self, folder: str, depth: int, denied: PathGlobs) -> Iterator[tuple[str, int]]:
        try:
            entries = list(os.scandir(folder))
        except PermissionError:
            # What it holds is unknown, and may open to one who knows the name.
            self.hide(folder)
            return
        except OSError:
            return
        root = max((it for it in self._roots if is_inside(folder, it)), key=len, default=None)
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            if denied.match(entry.path):
                self.hide(entry.path)
                continue
            is_repository = is_folder and entry.name == ".git"
            if root and not is_repository and entry.path not in self._access and runs_outside(entry.path, root):
                self.protect(entry.path)
            if is_folder:
                # A submodule's hooks and config lie deep inside `.git`.
                yield entry.path, _NESTED_DEPTH if entry.name in _NO_PROJECTS else 0 if is_repository else depth + 1

    def _open(self, path: str) -> str:
        """Another agent in the same folder could put a link in the path's place before it is mounted."""
        self.descriptors.append(descriptor := os.open(path, os.O_PATH))
        self._cleanup.callback(os.close, descriptor)
        if os.readlink(f"/proc/self/fd/{descriptor}") != path:
            raise InputError(f"{path} was replaced while the sandbox was being built; start the agent again")
        return str(descriptor)

    def arguments(self) -> list[str]:
        steps: list[tuple[str, list[str]]] = [(it, [f"--{it[1:]}", it]) for it in ("/proc", "/dev")]
        steps += ((folder, ["--dir", folder]) for folder in self._made)
        sealed = [] if "/" in self._access else ["/"]
        for path, access in self._access.items():
            if is_inside(path, "/proc") or path == "/dev":
                continue
            if access in ("read", "write"):
                option, source = "--bind" if access == "write" else "--ro-bind", self._sources.get(path, path)
                step = [f"{option}-fd", self._open(source), path] if self._in_root(source) else [option, source, path]
            elif access == "empty":
                step = ["--tmpfs", path]
            elif os.path.isdir(path):
                step = ["--perms", "0111", "--tmpfs", path]
                sealed.append(path)
            else:
                # A device cannot be opened on such a mount. An empty file could be committed in the real one's place.
                step = ["--ro-bind", os.devnull, path]
            steps.append((path, step))
        for path, target in self._links.items():
            if not self._from_host(path) and not is_inside(path, "/proc") and path not in self._access:
                steps.append((path, ["--symlink", target, path]))
        steps.sort(key=lambda step: step[0].rstrip("/").count("/"))
        return [*(word for _, step in steps for word in step), *(w for it in sealed for w in ("--remount-ro", it))]


def _is_git_config(path: str) -> bool:
    folder, name = os.path.split(path)
    is_in_use = name == "config" or (name == "config.worktree" and not placeholders.is_placeholder(path))
    return is_in_use and os.path.lexists(f"{folder}/HEAD")


def _links_on_the_way(path: str) -> Mapping[str, str]:
    """Each link that the system follows to resolve the path, with its target."""
    links: dict[str, str] = {}
    reached, names = "/", _reversed_names(path)
    while names and len(links) < _MOST_LINKS:
        step = os.path.normpath(os.path.join(reached, names.pop()))
        if os.path.islink(step):
            links[step] = target = os.readlink(step)
            names += _reversed_names(target)
            reached = "/" if os.path.isabs(target) else reached
        else:
            reached = step
    return links


def _reversed_names(path: str) -> list[str]:
    return list(filter(None, reversed(path.split("/"))))


def _restore_link(path: str, target: str) -> None:
    if os.path.islink(path) and os.readlink(path) == target:
        return
    with suppress(FileNotFoundError):
        placeholders.set_aside(path)
    os.symlink(target, path)
