"""Local MCP servers beside a confined agent. They run outside its sandbox, so must not run what it has written."""

import os
import shutil
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.base.errors import InputError
from daemon_runtime.dispatch.sandbox.bubblewrap import NoSandbox, find_bubblewrap, trusted_path
from daemon_runtime.dispatch.sandbox.programs import program_files
from daemon_runtime.mcp.config import Server, StdioServer
from daemon_runtime.policy import files
from daemon_runtime.policy.calls import Call, Workspace
from daemon_runtime.policy.confinement import View
from daemon_runtime.policy.hosts import HostRule, any_covers, loopback_ports, parse_destination
from daemon_runtime.policy.reach import parse_reach

_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".rb", ".pl", ".php", ".sh")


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
    """The same server, able to start outside the working folder, where `python -m` and `npx` would look for code."""
    folder, search_path = workspace.folder, trusted_path({**environ, **server.env}, view.write)
    # By its bare name, a program that the agent cannot replace comes first.
    program = ("/" not in server.command and shutil.which(server.command, path=search_path)) or None
    return replace(
        server,
        command=program or program_of(server, folder, environ),
        args=tuple(_absolute(argument, folder) for argument in server.args),
        env={**{name: _absolute(value, folder) for name, value in server.env.items()}, "PATH": search_path},
    )


def code_of(server: StdioServer, workspace: Workspace) -> Iterable[str]:
    """Its program, and the files that its arguments name."""
    yield from program_files(server.command, server.env.get("PATH", os.defpath), workspace.home)
    yield from _named_files(server, workspace.folder)


def module_folders(server: StdioServer, workspace: Workspace) -> set[str]:
    """Where its scripts look first for what they import."""
    scripts = (it for it in (server.command, *_named_files(server, workspace.folder)) if it.endswith(_SCRIPTS))
    return {os.path.dirname(os.path.realpath(it)) for it in scripts if os.path.isabs(it)}


def _absolute(word: str, folder: str) -> str:
    """A bare word, such as `test`, may name a folder by chance."""
    flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
    path = os.path.normpath(os.path.join(folder, value))
    is_path = value.startswith(("./", "../")) or (("." in value or "/" in value) and os.path.exists(path))
    return flag + equals + path if is_path and not os.path.isabs(value) else word


def _named_files(server: StdioServer, folder: str) -> list[str]:
    return [path for word in server.args if os.path.isfile(path := os.path.normpath(os.path.join(folder, word)))]
