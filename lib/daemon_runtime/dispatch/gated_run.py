"""All that one agent needs around it, whichever program it is: its gate, its servers and its sandbox."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

from msgspec.structs import replace

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.real_paths import user_home
from daemon_runtime.dispatch import control_client, hook
from daemon_runtime.dispatch.admission import LONGEST_TOOL_NAME, Refused, identity_variables
from daemon_runtime.dispatch.backend import LocalBackend
from daemon_runtime.dispatch.control_socket import ControlRequest, ControlSocket, TopicHandler, runtime_folder
from daemon_runtime.dispatch.egress import Egress, model_access
from daemon_runtime.dispatch.egress.model import REFUSED
from daemon_runtime.dispatch.run_servers import RunServers
from daemon_runtime.dispatch.sandbox.bubblewrap import NoSandbox, find_bubblewrap, trusted_path
from daemon_runtime.dispatch.sandbox.programs import program_files
from daemon_runtime.dispatch.sandbox.sandbox import Additions, Sandbox
from daemon_runtime.dispatch.variables import for_agent, for_sandbox, withheld, without_identity
from daemon_runtime.dispatch.watchdog import watchdog
from daemon_runtime.gate.guard_files import ProtectedFiles
from daemon_runtime.gate.only import Only, only_text
from daemon_runtime.home import Home
from daemon_runtime.identity.claim import Claim, new_run_id, operator_name
from daemon_runtime.mcp.config import SERVERS, Config, ConfigSource
from daemon_runtime.policy.calls import Call, Workspace
from daemon_runtime.policy.confinement import View
from daemon_runtime.policy.files import is_inside
from daemon_runtime.policy.subject import checked_subject

if TYPE_CHECKING:
    from daemon_runtime.dispatch.gateway import GatewayBackend

DAY_SECONDS = 24 * 3600
# A token outlasts its run's timeout, and a hook its prompt, by this much.
MARGIN_SECONDS = 60
_NAMES_SHOWN = 20


class GatedRun:
    """Raises before anything starts if the subject, the config, the gateway or the host will not do.

    `claude` is that program's path. No hook sees the tools of any other, so it counts as having a shell.
    """

    def __init__(
        self, subject: str, *, mcp_config: ConfigSource | None, gateway: str | None, grant_id: str | None,
        cwd: str | Path | None, timeout: float | None, no_sandbox: bool, environ: Mapping[str, str],
        only: Only | None = None, run_id: str | None = None, claude: str | None = None,
    ) -> None:  # fmt: skip
        if gateway is not None and mcp_config is not None:
            raise InputError("a gateway brings its own servers; give either an MCP config or a gateway")
        if timeout is not None and not 0 < timeout < inf:
            raise InputError(f"the timeout cannot be {timeout}; give a number of seconds above 0")
        if cwd is not None and not os.path.isdir(cwd):
            raise InputError(f"{cwd} is not a folder; give one for the agent to work in")
        lifetime = (timeout or DAY_SECONDS) + MARGIN_SECONDS
        narrowed = environ.get(environment.ONLY, "").strip() or None if only is None else only_text(only)
        wanted = Claim(
            subject=checked_subject(subject), operator=operator_name(environ), grant_id=grant_id,
            run_id=run_id or new_run_id(), only=narrowed,
        )  # fmt: skip
        config = None if mcp_config is None else Config(mcp_config)
        self.config, self._ungated = (config.servers, config.ungated) if config else ({}, {})
        entries = config.secret_holders() if config else []
        self.home, self._outside, self._any_program = Home.from_environment(environ), environ, claude is None
        workspace = Workspace(os.path.realpath(cwd or "."), os.path.realpath(user_home(environ)))
        secrets = (path for it in entries for path in it.in_folder(workspace.folder).secret_files(environ))
        self.protected = ProtectedFiles([self.home.path, *filter(None, [config.file if config else None]), *secrets])
        self.handlers: dict[str, TopicHandler] = {}
        """What the agent's own processes may ask."""
        self.sandboxes: list[Sandbox] = []
        """The agent's, and those of its confined servers."""
        self._withheld: list[str] = []
        self._checking = threading.Lock()
        with ExitStack() as stack:
            self.backend: LocalBackend | GatewayBackend
            if gateway is None:
                self.backend = LocalBackend(wanted, [*self.config, *self._ungated], lifetime, workspace, environ)
            else:
                from daemon_runtime.dispatch import gateway as remote  # httpx is slow to import

                self.backend = remote.GatewayBackend(gateway, wanted, lifetime, workspace, environ)
            stack.callback(self.backend.close)
            self.policy, self.id = self.backend.policy, self.backend.claim.run_id or ""
            for name in self._ungated.keys() & self.policy.servers:
                raise self._ungated[name]
            self.view = self._checked_view()
            bubblewrap = self._bubblewrap() if self.policy.enforced and not no_sandbox else None
            unconfined = self.policy.enforced and not bubblewrap
            self.backend.open(unconfined=unconfined)
            # In the home, where no agent's file tools reach.
            self.folder = _private_folder(stack, self.home.folder("runs"))
            self.runtime = _private_folder(stack, runtime_folder())
            self.temporary = self.runtime / "tmp"
            self.temporary.mkdir()
            stack.enter_context(watchdog(self.id, str(self.folder), str(self.runtime)))
            self.workspace = replace(
                workspace, scratch=(str(self.temporary),), hidden=self.view.deny, unconfined=unconfined
            )
            # A copy, which an agent that may write to our own source still cannot change.
            script = shutil.copyfile(control_client.__file__, self.folder / "hook.py")
            self.client_script = [os.path.realpath(sys.executable), "-I", "-S", str(script)]
            self.pinned = identity_variables(self.backend.claim) | {
                environment.HOME: str(self.home.path),
                environment.DISPATCHED: self.id,
            }
            self.environ = for_agent(environ, entries) | self.pinned
            handlers = {topic: partial(self._handle, topic) for topic in ("hook", "attach")}
            self.sandbox: Sandbox | None = None
            if bubblewrap:
                self.sandbox = Sandbox(bubblewrap, self.view, self.workspace, self.runtime, handlers, self._new_egress)
                self.sandboxes.append(stack.enter_context(closing(self.sandbox)))
                self.sandbox.additions.hidden += map(str, self.protected.paths)
                self.sandbox.additions.given.append(str(self.folder))
                self.sandbox.additions.kept[str(self.temporary)] = str(self.temporary)
                self._keep_sign_in_outside(self.sandbox.additions, claude)
                self.client = self.sandbox.client
                # Checks the company's proxy, and tells the gateway's port, which is the same at each start.
                self._new_egress().close()
            else:
                control = stack.enter_context(closing(ControlSocket(self.runtime / "inside", handlers)))
                self.client = [*self.client_script, control.path]
            self.servers = None
            if isinstance(self.backend, LocalBackend):
                self.servers = stack.enter_context(closing(RunServers(self, self.backend)))
                self.handlers["attach"] = self.servers.attach
            self._stack = stack.pop_all()

    def _checked_view(self) -> View:
        if (view := self.policy.view) is None:
            raise Refused("the gateway does not say what this agent may touch; upgrade grantgate there")
        if view.problem and self.policy.enforced:
            raise Refused(view.problem)
        return view

    def _bubblewrap(self) -> str | None:
        try:
            return find_bubblewrap(self._outside, self.view.write)
        except NoSandbox as error:
            if self.view.has_shell or self._any_program:
                raise Refused(f"this agent can run commands, and {error}, or pass --no-sandbox") from None
            return None

    def _keep_sign_in_outside(self, additions: Additions, claude: str | None) -> None:
        """Programs outside the sandbox renew the model's credentials, and must run nothing of the agent's."""
        search_path = trusted_path(self._outside, self.view.write)
        self._access = model_access({**without_identity(self._outside), "PATH": search_path}, claude)
        for path in map(os.path.realpath, self._access.sign_in_files):
            is_granted = any(is_inside(it, path) for it in self.view.read)
            additions.hidden += [] if is_granted else [path]
        additions.reserved += self._access.sign_in_files
        if claude and self._access.renews_login:
            additions.protected += program_files(claude, search_path, self.workspace.home)

    def _handle(self, topic: str, request: ControlRequest) -> object:
        return self.handlers[topic](request) if topic in self.handlers else None

    def _new_egress(self) -> Egress:
        egress = Egress(
            self.decide_connection, self._access, self._outside, local_ports=self.view.local_ports,
            may_search=lambda: self.backend.latest.offers("WebSearch"),
        )  # fmt: skip
        if not isinstance(self.backend, LocalBackend):
            self._gateway_port = egress.add_upstream(self.backend.servers_url, self.backend.headers)
        return egress

    def decide_connection(self, call: Call, refusal: str | None = None) -> str | None:
        """Records it, and returns why it is denied."""
        event, refusal = hook.connection(call, self.workspace), refusal or call.arguments.get(REFUSED)
        refusal = refusal or self.breach()
        return hook.denial_reason(self.backend.answer(hook.refused(event, "outside", refusal) if refusal else event))

    def server_entries(self) -> dict[str, dict[str, Any]]:
        """For the config that the agent gets. Where it is confined, they hold no secret."""
        if self.servers:
            return self.servers.entries(attached=bool(self.sandbox) or self._any_program)
        assert not isinstance(self.backend, LocalBackend)
        url = f"http://127.0.0.1:{self._gateway_port}" if self.sandbox else self.backend.servers_url
        headers = {} if self.sandbox else self.backend.headers
        return {
            name: {"type": "http", "url": f"{url}/{quote(name, safe='')}", "headers": headers}
            for name in self.policy.servers
        }

    def write_config(self, entries: Mapping[str, Any]) -> Path:
        return self.write("mcp.json", {SERVERS: entries})

    def write(self, name: str, content: Mapping[str, Any]) -> Path:
        """A file that the agent's program can read and not change."""
        with open(os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(content, file)
        return self.folder / name

    @contextmanager
    def start(
        self, command: Sequence[str], variables: Mapping[str, str], needed: Sequence[str] = (), **streams: Any
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """`variables` are set for it. Of the dispatcher's own, a sandbox gets only the granted and the `needed`."""
        variables = {**variables, **self.pinned, "PWD": self.workspace.folder}
        if self.policy.enforced:
            variables["TMPDIR"] = str(self.temporary)
        with ExitStack() as stack:
            try:
                if self.sandbox:
                    inside = for_sandbox(self.environ, [*self.view.env, *needed]) | variables
                    self._withheld = withheld(
                        self._outside,
                        {*inside, *(name for it in self._access.apis for name in (it.url_variable, *it.inside))},
                    )
                    process = stack.enter_context(self.sandbox.start(command, inside, self._outside, **streams))
                else:
                    self._withheld = withheld(self._outside, self.environ)
                    process = subprocess.Popen(
                        command, env=self.environ | variables, cwd=self.workspace.folder, start_new_session=True,
                        **streams,
                    )  # fmt: skip
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", error)
                raise InputError(f"cannot start {command[0]} ({cause}); check it and its arguments") from error
            yield process

    def notes(self) -> list[str]:
        """What was left out of the run, once it is over."""
        notes = [
            f"claude will not offer `{op}`, whose full name is over {LONGEST_TOOL_NAME} characters; rename its server"
            for op in (() if self._any_program else self.policy.too_long)
        ]
        notes += self.servers.notes() if self.servers and not notes else ()
        notes += dict.fromkeys(note for sandbox in self.sandboxes for note in sandbox.notes)
        notes += (f"left out, since the agent has no capability on it: {fault}" for fault in self._ungated.values())
        secrets = [name for name in self._withheld if name not in self.environ]
        for names, why in (
            (secrets, "since they hold a secret of a server or of the store"),
            ([name for name in self._withheld if name in self.environ], "since its grant's `env` does not list them"),
        ):
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            if names:
                notes.append(f"variables withheld from the agent, {why}: {', '.join(names[:_NAMES_SHOWN])}{more}")
        return notes

    def breach(self) -> str | None:
        """Why a sandbox no longer holds."""
        return next(filter(None, (sandbox.breach() for sandbox in self.sandboxes)), None)

    def stop_reason(self) -> str | None:
        """Why the run may not go on."""
        with self._checking:
            reason, now = self.backend.stop_reason() or self.breach(), self.backend.latest
        if reason or not self.sandbox or not now.view or not now.enforced or not _has_narrowed(self.view, now.view):
            return reason
        return "the grant's `files` or `env` have narrowed, which a running sandbox cannot; start the agent again"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()


def _private_folder(stack: ExitStack, parent: Path) -> Path:
    folder = tempfile.TemporaryDirectory(dir=os.path.realpath(parent), prefix="", ignore_cleanup_errors=True)
    return Path(stack.enter_context(folder))


def _has_narrowed(before: View, now: View) -> bool:
    def lost(paths: Sequence[str], roots: Sequence[str]) -> bool:
        return not all(any(is_inside(path, root) for root in roots) for path in paths)

    if now == before:
        return False
    closed = any(is_inside(path, root) for path in {*now.read_only} - {*before.read_only} for root in before.write)
    more_denied, fewer_variables = {*now.deny} - {*before.deny}, {*before.env} - {*now.env}
    return (
        lost(before.read, now.read) or lost(before.write, now.write) or bool(closed or more_denied or fewer_variables)
    )
