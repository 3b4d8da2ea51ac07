"""Finds bubblewrap, and finds out whether it works here."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from functools import cache

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.base.findings import Finding
from daemon_runtime.policy.files import is_inside

# A new session keeps the command from typing into our terminal. Root would otherwise keep its capabilities.
ISOLATION = ("--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session", "--die-with-parent")
_PROBE_SECONDS = 30


class NoSandbox(GrantgateError):
    """This host cannot confine a process."""


def trusted_path(environ: Mapping[str, str], writable: Iterable[str], variable: str = "PATH") -> str:
    """A search path without the folders in which an agent could have left code."""
    folders, writable = environ.get(variable, os.defpath).split(os.pathsep), list(writable)
    return os.pathsep.join(
        folder
        for folder in folders
        if os.path.isabs(folder)
        and not any(is_inside(it, root) for it in (folder, os.path.realpath(folder)) for root in writable)
    )


def find_bubblewrap(environ: Mapping[str, str], writable: Iterable[str] = ()) -> str:
    """Its path, once it has confined a command. Raises NoSandbox with the remedy."""
    if sys.platform != "linux":
        raise NoSandbox("the sandbox needs Linux; run the agent in a Linux container or virtual machine")
    if not (program := shutil.which("bwrap", path=trusted_path(environ, writable))):
        raise NoSandbox("bubblewrap is not on the PATH; install it, as with `apt install bubblewrap`")
    _probe(program)
    return program


@cache  # Only a success is kept.
def _probe(program: str) -> None:
    root = os.open("/", os.O_PATH)
    mounts = ["--ro-bind-fd", str(root), "/", "--proc", "/proc", "--dev", "/dev"]
    try:
        done = subprocess.run(
            [program, *ISOLATION, *mounts, "/bin/sh", "-c", ":"], env={}, stdin=subprocess.DEVNULL, pass_fds=[root],
            capture_output=True, timeout=_PROBE_SECONDS,
        )  # fmt: skip
        cause = done.returncode and (done.stderr.decode(errors="replace").strip()[:200] or "it gave no reason")
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    finally:
        os.close(root)
    if cause:
        raise NoSandbox(f"bubblewrap does not work here ({cause}); set it up as docs/sandbox.md shows")


def examine_sandbox(environ: Mapping[str, str]) -> Finding:
    try:
        return Finding("sandbox", "ok", f"{find_bubblewrap(environ)} confines enforced agents")
    except NoSandbox as error:
        return Finding("sandbox", "warn", f"an enforced agent with a shell cannot be dispatched: {error}")
