"""The servers of one run. Each has a proxy, and both run outside the agent's sandbox."""

import os
import re
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.dispatch.backend import LocalBackend
from daemon_runtime.dispatch.control_socket import ControlRequest, ControlSocket
from daemon_runtime.dispatch.egress import Egress
from daemon_runtime.dispatch.fork_server import ForkedProxy, ensure_started
from daemon_runtime.dispatch.sandbox.attach import attach
from daemon_runtime.dispatch.sandbox.sandbox import Sandbox
from daemon_runtime.dispatch.sandbox.servers import (
    away_from,
    bubblewrap_for,
    code_of,
    host_refusal,
    module_folders,
    node_lookups,
    program_of,
    server_confinement,
)
from daemon_runtime.dispatch.variables import for_sandbox
from daemon_runtime.mcp.config import PROXY_MODULE, HttpServer, Server, StdioServer
from daemon_runtime.mcp.environment import server_secrets
from daemon_runtime.mcp.plain_http import check_transport
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.confinement import FOR_SERVER, View
from daemon_runtime.policy.files import is_inside
from daemon_runtime.policy.hosts import HostRule

if TYPE_CHECKING:
    from daemon_runtime.dispatch.gated_run import GatedRun

# -E and -P: no module in the agent's working folder, or on a PYTHONPATH of its making, is imported in place of ours.
PROXY_COMMAND = (sys.executable, "-E", "-P", "-m", PROXY_MODULE)
# Of one server at a time. Whatever runs in the sandbox can ask for more.
_MOST_PROXIES = 32
_LOG_TAIL_BYTES = 64 << 10
_SHORTEST_SECRET = 6


class RunServers:
    def __init__(self, run: "GatedRun", backend: LocalBackend) -> None:
        self._run, self._backend = run, backend
        self._identity = {name: value for name, value in run.pinned.items() if name != environment.DISPATCHED}
        self._tickets = {name: os.urandom(16).hex() for name in run.policy.servers}
        self._room = {name: threading.Semaphore(_MOST_PROXIES) for name in self._tickets}
        self._folders: dict[str, str] = {}
        self._early: dict[tuple[str, str], ForkedProxy] = {}
        self._confined: dict[bytes, Any] = {}
        with ExitStack() as self._stack:
            handlers = {"server": self._hand_over, "attach": self._start_confined}
            # No sandbox is shown this one.
            self._control = self._stack.enter_context(closing(ControlSocket(run.runtime / "control", handlers)))
            self._servers = {name: self._prepared(run.config[name]) for name in self._tickets}
            self._stack = self._stack.pop_all()

    def _prepared(self, server: Server) -> Server:
        run, has_own_folder = self._run, isinstance(server, StdioServer) and bool(server.cwd)
        server = server.in_folder(run.workspace.folder).expanded({**self._backend.environ, **self._identity})
        confinement, folder = server_confinement(server, run.workspace), run.workspace.folder
        if isinstance(server, HttpServer):
            if not server.url.lower().startswith(("http://", "https://")):
                remedy = "set the variables that it names, or correct it"
                raise InputError(
                    f"the `url` of server `{server.name}` does not start with http:// or https://; {remedy}"
                )
            check_transport(server.url, server.headers, self._backend.environ)
            # Like a server, its `headersHelper` runs outside the sandbox.
            named = [it.strip("'\"") for it in server.access.headers_helper.split()]
            scripts = [it for it in named if os.path.isfile(os.path.join(folder, it))]
            if run.sandbox:
                run.sandbox.additions.protected += (os.path.normpath(os.path.join(folder, it)) for it in scripts)
                for script in (it for it in scripts if not it.endswith(".sh")):
                    modules = os.path.dirname(os.path.realpath(os.path.join(folder, script)))
                    self._protect_modules(server, modules, run.sandbox)
            self._folders[server.name] = "/" if all(map(os.path.isabs, scripts)) else folder
            return server
        if confinement and has_own_folder and server.cwd != folder:
            raise InputError(f"server `{server.name}` has a `cwd`, which its `sandbox` cannot give it; remove one")
        if run.sandbox and run.view.write:
            start = replace(run.workspace, folder=server.cwd or folder)
            if not has_own_folder:
                folder, server = "/", replace(server, cwd=None)
            server = away_from(server, start, run.view, run.environ)
            run.sandbox.additions.protected += code_of(server, start)
            for modules in () if confinement else module_folders(server, start):
                self._protect_modules(server, modules, run.sandbox)
            run.sandbox.additions.reserved += () if confinement else node_lookups(server, start)
        self._folders[server.name] = folder
        return self._confine(server, *confinement) if confinement else server

    def _protect_modules(self, server: Server, folder: str, sandbox: Sandbox) -> None:
        """Closing the folder in which the agent is to work would leave it nothing to do."""
        writable = self._run.view.write
        if not any(is_inside(it, folder) for it in (*writable, self._run.workspace.folder)):
            sandbox.additions.reserved.append(folder)
        elif any(is_inside(folder, root) for root in writable):
            other = ", or give its entry a `sandbox`" if isinstance(server, StdioServer) else ""
            raise InputError(
                f"server `{server.name}` runs outside the sandbox, and could import what the agent writes in {folder};"
                f" move its code to a folder of its own{other}"
            )

    def _confine(self, server: StdioServer, view: View, hosts: tuple[HostRule, ...]) -> StdioServer:
        """The proxy's server is then a script that lends its streams to the real one, which is started here."""
        run = self._run
        bubblewrap = bubblewrap_for(server, run.environ, run.view.write)

        def decide(call: Call) -> str | None:
            call = replace(call, arguments={**call.arguments, "for": FOR_SERVER, "server": server.name})
            return run.decide_connection(call, host_refusal(server, hosts, call))

        folder = Path(tempfile.mkdtemp(dir=run.runtime, prefix=""))
        egress = partial(Egress, decide, None, self._backend.environ, local_ports=view.local_ports)
        sandbox = self._stack.enter_context(closing(Sandbox(bubblewrap, view, run.workspace, folder, {}, egress)))
        sandbox.additions.hidden += map(str, run.protected.paths)
        run.sandboxes.append(sandbox)
        command = [program_of(server, run.workspace.folder, run.environ), *server.args]
        inside = for_sandbox(run.environ, ()) | {"TMPDIR": "/tmp", **server.env, **run.pinned}
        self._confined[server.name.encode()] = partial(sandbox.start, command, inside, run.environ)
        python, *arguments = run.client_script
        return replace(server, command=python, args=(*arguments, self._control.path, "attach", server.name), env={})

    def _start_confined(self, request: ControlRequest) -> int:
        name = request.body.partition(b"\0")[0]
        return attach(request, self._confined[name], self._log(name.decode()))

    def _proxy(self, name: str) -> tuple[list[str], dict[str, str]]:
        flags = [f"--server-name={name}", f"--control-socket={self._control.path}"]
        return [*PROXY_COMMAND, *flags], self._identity | {environment.TICKET: self._tickets[name]}

    def entries(self, *, attached: bool) -> dict[str, dict[str, Any]]:
        """`attached` entries ask us to start the proxy. With the others the client starts it."""
        if attached and self._servers:
            ensure_started()
        entries = {}
        for name, server in self._servers.items():
            (command, *arguments), env = ([*self._run.client, "attach", name], {}) if attached else self._proxy(name)
            options = {key: it for key, it in server.client_options.items() if key in ("timeout", "alwaysLoad")}
            entries[server.alias or name] = {"command": command, "args": arguments, "env": env, **options}
        return entries

    def start_early(self, session: str) -> None:
        """Servers then start while the client does. It gets these proxies if it asks within this session."""
        for name in self._servers:
            self._early[name, session] = self._fork(name, session)

    def attach(self, request: ControlRequest) -> int | None:
        name, _, session = request.body.decode(errors="replace").partition("\0")
        if name not in self._servers or len(request.descriptors) != 2 or not self._room[name].acquire(blocking=False):
            return None
        try:
            early = self._early.pop((name, session), None)
            with closing(early or self._fork(name, session)) as proxy:
                proxy.lend(*request.descriptors)
                with request.on_leaving(proxy.terminate):
                    return proxy.wait()
        finally:
            self._room[name].release()

    def _fork(self, name: str, session: str) -> ForkedProxy:
        run, (command, variables) = self._run, self._proxy(name)
        variables = {**run.environ, "CLAUDE_PROJECT_DIR": run.workspace.folder, **variables}
        if re.fullmatch(r"[\w-]{1,64}", session, re.ASCII):
            variables["CLAUDE_CODE_SESSION_ID"] = session
        arguments, keyed = command[len(PROXY_COMMAND) :], bool(self._backend.claim.token)
        return ForkedProxy(arguments, variables, self._folders.get(name, "/"), self._log(name), keyed=keyed)

    def _log(self, name: str) -> Path:
        return self._run.runtime / f"{self._tickets[name]}.log"

    def last_words(self, key: str) -> str:
        """The end of what the attached server under this key wrote to standard error, without its secrets."""
        for name, server in self._servers.items():
            if key == (server.alias or name) and self._log(name).exists():
                return " ".join(self._said(name)[-3:])[-400:]
        return ""

    def notes(self) -> list[str]:
        """What proxies have said of tools that the client leaves out."""
        lines = (line for name in self._servers if self._log(name).exists() for line in self._said(name))
        return list(dict.fromkeys(line[:400] for line in lines if "will not offer" in line))[:10]

    def _said(self, name: str) -> list[str]:
        with self._log(name).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            text = log.read().decode(errors="replace")
        for secret in server_secrets([self._run.config[name]], self._backend.environ)[1]:
            text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
        return text.strip().splitlines()

    def _hand_over(self, request: ControlRequest) -> Mapping[str, Any] | None:
        """All that the proxy with this ticket needs."""
        name = next((name for name, ticket in self._tickets.items() if ticket.encode() == request.body), None)
        if name is None:
            return None
        shared = {
            "environ": self._backend.environ,
            "identity": self._identity,
            "token": self._backend.claim.token or "",
        }
        return shared | {"folder": self._run.workspace.folder} | self._servers[name].for_proxy()

    def close(self) -> None:
        while self._early:
            self._early.popitem()[1].close()
        self._stack.close()
