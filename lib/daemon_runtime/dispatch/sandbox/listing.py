"""Confines a server that is started only to be asked for its tools, as by `pin` and `lint`."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from daemon_runtime.base.real_paths import user_home
from daemon_runtime.dispatch import control_client
from daemon_runtime.dispatch.control_socket import ControlSocket, runtime_folder
from daemon_runtime.dispatch.egress import Egress
from daemon_runtime.dispatch.sandbox.attach import attach
from daemon_runtime.dispatch.sandbox.sandbox import Sandbox
from daemon_runtime.dispatch.sandbox.servers import bubblewrap_for, host_refusal, program_of, server_confinement
from daemon_runtime.dispatch.variables import for_sandbox
from daemon_runtime.home import Home
from daemon_runtime.mcp.config import StdioServer
from daemon_runtime.policy.calls import Workspace


@contextmanager
def confined(server: StdioServer, secret_files: list[str], environ: Mapping[str, str]) -> Iterator[StdioServer]:
    """For an expanded entry with a `sandbox` key: one that reaches it there. Its connections are not recorded."""
    workspace = Workspace(os.path.realpath(server.cwd or "."), os.path.realpath(user_home(environ)))
    confinement = server_confinement(server, workspace)
    assert confinement is not None
    view, hosts = confinement
    bubblewrap = bubblewrap_for(server, environ, view.write)
    egress = partial(Egress, partial(host_refusal, server, hosts), None, environ, local_ports=view.local_ports)
    with (
        tempfile.TemporaryDirectory(dir=runtime_folder(), prefix="", ignore_cleanup_errors=True) as folder,
        closing(Sandbox(bubblewrap, view, workspace, Path(folder), {}, egress)) as sandbox,
    ):
        sandbox.additions.hidden += [str(Home.from_environment(environ).path), *secret_files]
        command = [program_of(server, workspace.folder, environ), *server.args]
        start = partial(sandbox.start, command, for_sandbox(environ, ()) | {"TMPDIR": "/tmp", **server.env}, environ)
        handlers = {"attach": partial(attach, start=start, log=Path(os.devnull))}
        with closing(ControlSocket(Path(folder, "control"), handlers)) as control:
            arguments = ("-I", "-S", control_client.__file__, control.path, "attach", server.name)
            yield replace(server, command=sys.executable, args=arguments, env={})
