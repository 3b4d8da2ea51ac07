"""Runs Python programs in forks of a process that has loaded their modules, since loading is most of their time.

The installed program itself is started by the manual's examples, the packaging tests, the proxy's wire tests, real MCP
clients, and every hook and dispatch.
"""

import atexit
import functools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait as wait_for_input
from pathlib import Path

from tests.support import launcher
from tests.support.peers import GRANTGATE

# The others start agents, and are tested as programs of their own.
COMMANDS = ["acl", "audit", "check", "consent", "doctor", "freeze", "grant", "home", "key", "lint", "login", "migrate"]
COMMANDS += ["operator", "pin", "schema", "serve", "store", "sync", "unfreeze", "wrap"]


class ForkServer:
    """Starts when it is first needed, and ends with this process."""

    def __init__(self, *modules):
        self._modules = modules
        self._lock = threading.Lock()
        self._address = None

    @property
    def address(self):
        with self._lock:
            self._address = self._address or self._start()
            return self._address

    def _start(self):
        # A socket does not fit under pytest's long paths.
        folder = tempfile.mkdtemp(prefix="forks-", dir="/tmp")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        with socket.create_server(f"{folder}/socket", family=socket.AF_UNIX) as listener:
            program = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), str(listener.fileno())]
            self._process = subprocess.Popen(
                [*program, *self._modules], env={}, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
            )
            return listener.getsockname()


_GRANTGATE = ForkServer(
    "grantgate.main", "daemon_runtime.mcp.list_tools", "daemon_runtime.store.neotoma.store",
    "daemon_runtime.store.postgres", "daemon_runtime.sync.worker", "mcp_gateway.app", "mcp_gateway.server",
    "mcp_tool_grant_proxy.proxy", "mcp_tool_grant_proxy.relay", "mcp_tool_grant_proxy.remote.endpoint",
    *(f"grantgate.commands.{name}" for name in COMMANDS),
)  # fmt: skip
# None of our own modules, some of which look at the process as they load.
_SDK = ForkServer("mcp", "mcp.server.mcpserver", "mcp.server.stdio", "uvicorn")


@functools.cache
def forking_workers():
    """The variables with which a gate's worker is forked too."""
    folder = Path(_GRANTGATE.address).parent
    (folder / "launcher.py").symlink_to(launcher.__file__)
    (folder / "sitecustomize.py").symlink_to(Path(__file__).with_name("worker_hook.py"))
    return {"PYTHONPATH": str(folder)}


def sdk_python(*arguments):
    """A command like `python ARGUMENT...`, with the `mcp` SDK loaded. A sandbox cannot reach the fork server."""
    return [sys.executable, "-I", "-S", launcher.__file__, _SDK.address, *map(str, arguments)]


def sdk_entry(*arguments, **more):
    """The same, as a server's entry in an MCP config."""
    command, *arguments = sdk_python(*arguments)
    return {"command": command, "args": arguments, **more}


def can_fork(command, env):
    own = env.items() - forking_workers().items()
    # An interpreter reads these variables only as it starts.
    needs_start = any(name.startswith(("PYTHON", "LANG", "LC_", "TZ")) for name, _ in own)
    return not needs_start and list(command[:2]) in ([GRANTGATE, name] for name in [*COMMANDS, "proxy"])


class ForkedCommand:
    """A `grantgate` command, with as much of `Popen` as the tests need. Each stream is a file or `PIPE`."""

    def __init__(self, command, *, env, stdin, stdout, stderr, cwd=None):
        self.args, self.returncode = [os.fspath(word) for word in command], None
        with ExitStack() as theirs:
            if stdin == subprocess.PIPE:
                stdin, self.stdin = _pipe()
                theirs.enter_context(stdin)
            if stdout == subprocess.PIPE:
                self.stdout, stdout = _pipe()
                theirs.enter_context(stdout)
            streams = {0: stdin.fileno(), 1: stdout.fileno(), 2: stderr.fileno()}
            env = {name: os.fspath(value) for name, value in env.items()}
            link = launcher.request_fork(_GRANTGATE.address, self.args, env, str(cwd or os.getcwd()), streams)
        self._link = socket.socket(fileno=link.detach())
        self.pid = self._read_number()

    def _read_number(self):
        with self._link.makefile("rb", buffering=0) as replies:
            return int(replies.readline())

    def wait(self, timeout=None):
        if self.returncode is None:
            if not wait_for_input([self._link], timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._link:
                self.returncode = self._read_number()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        with suppress(OSError):
            self._link.send(bytes([number]))

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _pipe():
    reading, writing = os.pipe()
    return open(reading, "rb"), open(writing, "wb")


def run_forked(command, *, env, cwd, input, timeout):
    with ExitStack() as stack:
        stdin, stdout, stderr = (stack.enter_context(tempfile.TemporaryFile("a+")) for _ in range(3))
        stdin.write(input)
        stdin.seek(0)
        process = ForkedCommand(command, env=env, cwd=cwd, stdin=stdin, stdout=stdout, stderr=stderr)
        stack.callback(process.kill)
        process.wait(timeout)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, process.returncode, stdout.read(), stderr.read())
