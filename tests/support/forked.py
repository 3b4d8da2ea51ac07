"""Runs `grantgate` in a fork of a process that has loaded it, since loading is most of a short command's time.

The manual's examples and the packaging tests start the installed program itself.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from grantgate.main import main

# The others start servers or agents, and are tested as programs of their own.
COMMANDS = ["acl", "audit", "check", "consent", "doctor", "freeze", "grant", "home", "key", "lint", "migrate"]
COMMANDS += ["operator", "pin", "schema", "store", "sync", "unfreeze", "wrap"]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([
    __name__, "pytest", "typer._adapters", "daemon_runtime.mcp.list_tools", "daemon_runtime.store.neotoma.store",
    *(f"grantgate.commands.{name}" for name in COMMANDS),
])  # fmt: skip


def _become(command, env, cwd, paths):
    for descriptor, (name, path) in enumerate(zip(["stdin", "stdout", "stderr"], paths, strict=True)):
        opened = os.open(path, os.O_RDWR | os.O_APPEND)
        os.dup2(opened, descriptor)
        errors = "backslashreplace" if name == "stderr" else "surrogateescape"
        setattr(sys, name, open(descriptor, "w" if descriptor else "r", errors=errors, closefd=False))  # noqa: SIM115
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.argv = command
    sys.exit(main())


def run_forked(command, *, env, cwd, input, timeout):
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.NamedTemporaryFile("w+")) for _ in range(3)]
        files[0].write(input)
        files[0].flush()
        process = _context.Process(target=_become, args=(command, env, cwd, [file.name for file in files]))
        process.start()
        stack.callback(process.kill)
        process.join(timeout)
        assert process.exitcode is not None, f"{command} took over {timeout} s"
        return subprocess.CompletedProcess(command, process.exitcode, files[1].read(), files[2].read())
