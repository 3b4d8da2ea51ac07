"""Local MCP servers beside a confined agent. They run outside its sandbox, so must not run what it has written."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.base.errors import InputError
from daemon_runtime.dispatch.sandbox.bubblewrap import NoSandbox, find_bubblewrap, trusted_path
from daemon_runtime.dispatch.sandbox.programs import is_script, program_files
from daemon_runtime.mcp.config import Server, StdioServer
from daemon_runtime.policy import files
from daemon_runtime.policy.calls import Call, Workspace
from daemon_runtime.policy.confinement import View
from daemon_runtime.policy.hosts import HostRule, any_covers, loopback_ports, parse_destination
from daemon_runtime.policy.reach import parse_reach

_NODE_SCRIPTS = (".js", ".mjs", ".cjs", ".ts", ".mts")
_SCRIPTS = (*_NODE_SCRIPTS, ".py", ".rb", ".pl", ".php", ".sh")
_MODULE_PATHS = ("PYTHONPATH", "NODE_PATH", "RUBYLIB", "PERL5LIB")
# These take code, or the name of code, from a project's folder.
_LAUNCHERS = re.compile(r"npx|npm|pnpm|yarn|bunx?|deno|uv|poetry|pipenv|pdm|hatch|cargo|go|bundle|make")
_PYTHON = re.compile(r"python[\d.]*")
_FOLDER_FLAGS = ("--directory", "--project", "--prefix", "--cwd")


class _SandboxKey(Struct, forbid_unknown_fields=True):
    files: dict[str, Any] = {}
    hosts: list[str] = []


def server_confinement(server: Server, workspace: Workspace) -> tuple[View, tuple[HostRule, ...]] | None:
    """What the entry's `sandbox` key allows it, or None if it does not ask to be confined."""
    stated = server.client_options.get("sandbox", False)
    if stated is False:
        return None
    try:
        if not isinstance(server, StdioServer):
            raise InputError("only a local server can be confined; leave the key out")
        try:
            key = msgspec.convert({} if stated is True else stated, _SandboxKey)
        except msgspec.ValidationError as error:
            raise InputError(f'{error}; write true, or as in {{"files": {{"read": ["/srv"]}}, "hosts": []}}') from None
        reach = parse_reach(msgspec.structs.asdict(key))
    except InputError as error:
        raise InputError(f"`sandbox` of server `{server.name}`: {error}") from None
    read = [files.expand(entry, workspace) for entry in reach.read or ()]
    write = [os.path.realpath(files.expand(entry, workspace)) for entry in reach.write or ()]
    hosts = reach.hosts or ()
    view = View(
        read=(*files.SYSTEM_PATHS, *read, *write, *_named_files(server, workspace.folder)),
        write=tuple(write),
        read_only=tuple(place for root in write for place in files.places_that_run(root, workspace.home)),
        deny=tuple(files.expand(entry, workspace, as_glob=True) for entry in reach.deny),
        local_ports=loopback_ports(hosts),
    )
    return view, hosts


def bubblewrap_for(server: StdioServer, environ: Mapping[str, str], writable: Iterable[str]) -> str:
    try:
        return find_bubblewrap(environ, writable)
    except NoSandbox as error:
        raise InputError(f"server `{server.name}` asks for a `sandbox`, and {error}") from None


def host_refusal(server: StdioServer, hosts: tuple[HostRule, ...], connection: Call) -> str | None:
    if any_covers(hosts, to := parse_destination(connection.name)):
        return None
    return f"{to} is not among the hosts of server `{server.name}`; add it to that entry's `sandbox.hosts`"


def program_of(server: StdioServer, folder: str, environ: Mapping[str, str]) -> str:
    if "/" in server.command:
        return os.path.abspath(os.path.join(folder, server.command))
    search_path = server.env.get("PATH", environ.get("PATH", os.defpath))
    folders = (os.path.join(folder, it) for it in search_path.split(os.pathsep))
    return shutil.which(server.command, path=os.pathsep.join(folders)) or server.command


def away_from(server: StdioServer, workspace: Workspace, view: View, environ: Mapping[str, str]) -> StdioServer:
    """The same server, with no writable folder among those that it searches for code unasked.

    Without a `cwd` it can then start outside the working folder, where `python -m` and `npx` would look.
    """
    folder, search_path = workspace.folder, trusted_path({**environ, **server.env}, view.write)
    # By its bare name, a program that the agent cannot replace comes first.
    program = ("/" not in server.command and shutil.which(server.command, path=search_path)) or None
    inherited = {name: trusted_path(environ, view.write, name) for name in _MODULE_PATHS if name in environ}
    own = {name: value if server.cwd else _absolute(value, folder) for name, value in server.env.items()}
    return replace(
        server,
        command=program or program_of(server, folder, environ),
        args=server.args if server.cwd else tuple(_absolute(argument, folder) for argument in server.args),
        env={**inherited, **own, "PATH": search_path},
    )


def code_of(server: StdioServer, workspace: Workspace) -> Iterable[str]:
    """Its program, and the files that its arguments name."""
    yield from program_files(server.command, server.env.get("PATH", os.defpath), workspace.home)
    yield from _named_files(server, workspace.folder)


def module_folders(server: StdioServer, workspace: Workspace) -> set[str]:
    """Where it looks for code by itself. Without a `cwd` it starts in `/`."""
    program, start = os.path.basename(server.command), server.cwd or "/"
    options = "".join(it for it in takewhile(lambda it: it.startswith("-"), server.args) if re.fullmatch(r"-\w+", it))
    is_python = _PYTHON.fullmatch(program)
    folders: list[str] = []
    if not (is_python and re.search("[PI]", options)):
        folders += map(os.path.dirname, _scripts(server, workspace))
        folders += [start] if is_python and re.search("[mc]", options) else []
    if _LAUNCHERS.fullmatch(program):
        words = [part for word in server.args for part in word.split("=", 1)]
        named = [value for flag, value in pairwise(words) if flag in _FOLDER_FLAGS]
        folders += [os.path.join(start, it) for it in named] or [start]
    for name in _MODULE_PATHS:
        if listed := server.env.get(name):
            folders += (os.path.join(start, it) for it in listed.split(os.pathsep))
    return set(map(os.path.realpath, folders))


def node_lookups(server: StdioServer, workspace: Workspace) -> Iterator[str]:
    """Node looks for packages in every folder above a script."""
    for script in _scripts(server, workspace):
        if script.endswith(_NODE_SCRIPTS):
            yield from (str(folder / "node_modules") for folder in Path(script).parents)


def _scripts(server: StdioServer, workspace: Workspace) -> list[str]:
    paths = (
        os.path.realpath(it) for it in (server.command, *_named_files(server, workspace.folder)) if os.path.isabs(it)
    )
    return [
        path
        for path in paths
        if path.endswith(_SCRIPTS) or (path == os.path.realpath(server.command) and is_script(path))
    ]


def _absolute(word: str, folder: str) -> str:
    """A bare word, such as `test`, may name a folder by chance."""
    flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
    path = os.path.normpath(os.path.join(folder, value))
    is_path = value.startswith(("./", "../")) or (("." in value or "/" in value) and os.path.exists(path))
    return flag + equals + path if is_path and not os.path.isabs(value) else word


def _named_files(server: StdioServer, folder: str) -> list[str]:
    return [path for word in server.args if os.path.isfile(path := os.path.normpath(os.path.join(folder, word)))]
