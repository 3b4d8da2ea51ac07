"""Starts a command inside a sandbox.

It has no network but its own loopback. Its first process opens listeners there and hands them out to the egress
proxy, so nothing of ours stays running inside, and no byte is relayed twice.
"""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.dispatch import control_client
from daemon_runtime.dispatch.control_socket import (
    ControlRequest,
    ControlSocket,
    HttpControlSocket,
    TopicHandler,
    runtime_folder,
)
from daemon_runtime.dispatch.egress import Egress
from daemon_runtime.dispatch.sandbox import placeholders
from daemon_runtime.dispatch.sandbox.aftercare import Aftercare
from daemon_runtime.dispatch.sandbox.bubblewrap import ISOLATION, trusted_path
from daemon_runtime.dispatch.sandbox.mounts import Mounts
from daemon_runtime.dispatch.sandbox.programs import program_files
from daemon_runtime.dispatch.sandbox.repositories import WrittenFolders
from daemon_runtime.dispatch.sandbox.system_files import git_config, system_files
from daemon_runtime.dispatch.sandbox.tracked_files import indexes_above
from daemon_runtime.dispatch.sandbox.watch import SandboxWatch
from daemon_runtime.mcp.environment import CERTIFICATES
from daemon_runtime.policy.calls import Workspace
from daemon_runtime.policy.confinement import View
from daemon_runtime.policy.files import is_inside

# Not a virtual environment's link, which would need that environment.
_PYTHON = os.path.realpath(sys.executable)
# On the sandbox's own loopback, just below the ports of the egress proxy.
_CONTROL_PORT = 61079
CONTROL_URL = f"http://127.0.0.1:{_CONTROL_PORT}"
"""Reaches a sandbox's handlers from inside."""
# File times come from a coarser clock than ours.
_CLOCK_SLACK_SECONDS = 0.05
_LIBRARY = Path(__file__).parents[2]


class Additions(Struct):
    """What a sandbox gets, or is kept from, beside its view."""

    shown: set[str] = set()
    """The host's files and folders, for reading."""
    hidden: list[str] = []
    protected: list[str] = []
    """What runs outside, and so must not be changed."""
    reserved: list[str] = []
    """The same, and it cannot be created either."""
    given: list[str] = []
    """The run's own, for reading, even inside a hidden folder."""
    kept: dict[str, str] = {}
    """The run's own, for writing: where each appears, and where it is on the host."""
    empty: set[str] = set()
    """Folders that start empty and are thrown away."""


class _Started(Struct, eq=False):
    egress: Egress
    watch: SandboxWatch
    cleanup: ExitStack


class Sandbox:
    """`folder` is a private one in `runtime_folder()`. `handlers` answer anything inside, so must trust nothing."""

    def __init__(
        self, bubblewrap: str, view: View, workspace: Workspace, folder: Path, handlers: Mapping[str, TopicHandler],
        new_egress: Callable[[], Egress],
    ) -> None:  # fmt: skip
        self._bubblewrap, self._view, self._workspace, self._folder = bubblewrap, view, workspace, folder
        self._handlers, self._new_egress = handlers, new_egress
        self._unclaimed: dict[bytes, _Started] = {}
        self._started: list[_Started] = []
        self._breach: str | None = None
        self.notes: list[str] = []
        """What to tell the operator."""
        self.in_tmp: tuple[str, ...] | None = None
        """As `Mounts.in_tmp`, once it has started."""
        # A copy, since the sandbox is not shown our source.
        script = shutil.copyfile(control_client.__file__, folder / "client.py")
        self._socket = ControlSocket(folder / "inside", {**handlers, "listen": self._listen})
        self.client = [_PYTHON, "-I", "-S", str(script), self._socket.path]
        """Reaches `handlers` from inside."""
        self.additions = Additions(hidden=[str(runtime_folder())], given=[str(script), self._socket.path])
        # The proxies and the next dispatch run these outside.
        self.additions.protected += [sys.prefix, sys.base_prefix, *_our_packages()]
        self.additions.shown.add(sysconfig.get_path("stdlib", vars={"installed_base": sys.base_prefix}))

    def allow_fetch(self, url: str) -> None:
        for started in list(self._started):
            started.egress.allow_fetch(url)

    def breach(self) -> str | None:
        """Why what runs inside must be ended."""
        self._breach = self._breach or next(filter(None, (it.watch.breach() for it in list(self._started))), None)
        return self._breach

    def _listen(self, request: ControlRequest) -> bool | None:
        if (started := self._unclaimed.pop(request.body, None)) is None:
            return None
        mount_table, ours, *others = map(os.dup, request.descriptors)
        started.watch.start(mount_table)
        started.cleanup.callback(HttpControlSocket(socket.socket(fileno=ours), self._handlers).close)
        for port, listener in zip(started.egress.ports, others, strict=True):
            started.egress.serve(port, socket.socket(fileno=listener))
        return True

    @contextmanager
    def start(
        self, command: Sequence[str], inside: Mapping[str, str], outside: Mapping[str, str], **streams: Any
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """`inside` and `outside` are the variables of the command and of the dispatcher. Leaving ends the whole tree.

        Enter and leave on one thread: the sandbox dies with the thread that started it.
        """
        with ExitStack() as cleanup:
            egress = cleanup.enter_context(closing(self._new_egress()))
            files = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=self._folder)))
            variables = {"GIT_CONFIG_SYSTEM": str(files / "gitconfig"), **egress.variables(inside)}
            try:
                mounts = self._mounts(command[0], variables, files, cleanup)
                self.in_tmp = mounts.in_tmp
                watch = self._prepare_git(outside, mounts, files, cleanup)
                arguments = [*ISOLATION, *mounts.arguments(), "--chdir", self._workspace.folder]
            except OSError as error:
                raise InputError(
                    f"cannot build the sandbox around {error.filename} ({error.strerror}); check its permissions"
                ) from error
            token, ports = os.urandom(16).hex(), [_CONTROL_PORT, *egress.ports]
            self._unclaimed[token.encode()] = started = _Started(egress, watch, cleanup)
            self._started.append(started)
            cleanup.callback(self._started.remove, started)
            first = [*self.client, "listen", token, ",".join(map(str, ports))]
            # Bubblewrap's own variables can be read inside, so it gets no others.
            process = subprocess.Popen(
                [self._bubblewrap, *arguments, "--", *first, *command], env=variables, cwd="/",
                pass_fds=mounts.descriptors, start_new_session=True, **streams,
            )  # fmt: skip
            try:
                yield process
            finally:
                process.kill()
                process.wait()
                self.breach()

    def _mounts(self, program: str, variables: Mapping[str, str], files: Path, cleanup: ExitStack) -> Mounts:
        more, home, search_path = self.additions, self._workspace.home, variables.get("PATH", os.defpath)
        shown = [*more.shown, *(it for name in (_PYTHON, program) for it in program_files(name, search_path, home))]
        shown += filter(os.path.isabs, (variables.get(name, "") for name in CERTIFICATES))
        mounts = Mounts(self._view, shown, home, cleanup)
        for path in [*filter(os.path.exists, more.protected), *more.reserved]:
            mounts.protect(path)
        placeholders.list_in(self._folder, mounts.placeholders)
        for path in more.hidden:
            mounts.hide(path)
        for path in list(more.empty):
            mounts.give_empty(path)
        mounts.make_exist(self._workspace.folder)
        for path in [*more.given, str(files)]:
            mounts.give(path)
        for path, source in list(more.kept.items()):
            mounts.give(path, source, writable=True)
        for path, text in system_files(home).items():
            (written := files / os.path.basename(path)).write_text(text)
            mounts.give_if_absent(path, str(written))
        return mounts

    def _prepare_git(self, outside: Mapping[str, str], mounts: Mounts, files: Path, cleanup: ExitStack) -> SandboxWatch:
        git = shutil.which("git", path=trusted_path(outside, self._view.write)) if self._view.has_shell else None
        folder, roots = self._workspace.folder, list(self._view.write)
        (files / "gitconfig").write_text(git_config(git, outside, folder, mounts.hidden, files / "gitignore"))
        hidden = [path for path in mounts.hidden if any(is_inside(path, it) for it in (folder, *roots))]
        indexes = indexes_above(git, hidden) if git else {}
        written = WrittenFolders(roots, mounts.closed, int(time.time() - _CLOCK_SLACK_SECONDS))
        watch = SandboxWatch(mounts.guards, written, self.notes)
        cleanup.callback(Aftercare(written, list(indexes)).leave_in(self._folder).unlink, missing_ok=True)
        cleanup.callback(lambda: self.notes.extend(Aftercare(watch.stop(), list(indexes)).do()))
        self.notes += filter(None, (index.skip(paths, roots, cleanup) for index, paths in indexes.items()))
        return watch

    def close(self) -> None:
        self._socket.close()


def _our_packages() -> list[str]:
    """In an editable installation they lie outside the environment."""
    from importlib.util import find_spec

    specs = filter(None, map(find_spec, ["mcp_tool_grant_proxy", "grantgate"]))
    return [str(_LIBRARY), *(folder for spec in specs for folder in spec.submodule_search_locations or ())]
