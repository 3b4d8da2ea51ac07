"""Tells which client started this process, for proxies and hooks that were given no run's id."""

import os
from contextlib import suppress

# What a config or a hook's command may put between the client and us.
_LAUNCHERS = ("sh", "dash", "bash", "zsh", "env", "uv", "uvx", "pipx", "poetry", "pdm", "timeout", "nice", "sudo")


def client_process() -> str:
    """Its id and the time of its start, since ids come round again."""
    import psutil

    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if parent.name() not in _LAUNCHERS:
                return f"{parent.pid} {_start_of(parent.pid) or parent.create_time()}"
    return str(os.getppid())


def _start_of(pid: int) -> str | None:
    """On Linux, `create_time` moves when the clock is set."""
    with suppress(OSError), open(f"/proc/{pid}/stat") as stat, open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {stat.read().rpartition(')')[2].split()[19]}"
    return None
