"""A stdio MCP server as a child process, in a process group of its own so that all of it can be ended."""

import os
import signal
import time
from collections.abc import Mapping, Sequence

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.mcp import PROXY_KEY

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# `claude` kills us 500 ms after it asks us to stop, and the server must be gone by then.
_TERM_SECONDS = 0.25


def _passing_key(command: Sequence[str]) -> list[str] | None:
    """The command, made to hand PROXY_KEY on, if it copies the stream to a server elsewhere."""
    program, *words = command
    if any(PROXY_KEY in word for word in words):
        return list(command)
    if os.path.basename(program) == "ssh":
        return [program, "-o", f"SendEnv={PROXY_KEY}", *words]
    verb = 1 if words[:1] == ["container"] else 0
    if os.path.basename(program) in ("docker", "podman") and words[verb : verb + 1] in (["run"], ["exec"]):
        return [program, *words[: verb + 1], "--env", PROXY_KEY, *words[verb + 1 :]]
    return None


class ServerProcess:
    def __init__(self, command: Sequence[str], environ: Mapping[str, str], cwd: str | None = None) -> None:
        self.proxy_key: str | None = None
        if passing := _passing_key(command):
            self.proxy_key = os.urandom(32).hex()
            command, environ = passing, {**environ, PROXY_KEY: self.proxy_key}
        if cwd:
            if not os.path.isdir(cwd):
                raise InputError(f"the server's folder {cwd} does not exist; correct its `cwd`")
            # posix_spawn cannot change folder, and the gateway has threads, so we cannot either.
            command = ["/bin/sh", "-c", 'cd -- "$0" && exec "$@"', os.path.abspath(cwd), *command]
        its_input, self.write_fd = os.pipe()
        self.read_fd, its_output = os.pipe()
        pipe = os.fstat(its_input)
        self._status: int | None = None
        try:
            self._pid = os.posix_spawnp(
                command[0],
                list(command),
                {**environ, environment.PROXIED_STDIN: f"{pipe.st_dev}:{pipe.st_ino}"},
                file_actions=[(os.POSIX_SPAWN_DUP2, its_input, 0), (os.POSIX_SPAWN_DUP2, its_output, 1)],
                setpgroup=0,
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        except (OSError, ValueError) as error:
            os.close(self.write_fd)
            os.close(self.read_fd)
            cause = getattr(error, "strerror", error)
            raise InputError(f"cannot start the server {command[0]!r} ({cause}); check its path") from error
        finally:
            os.close(its_input)
            os.close(its_output)

    def exit_status(self) -> int | None:
        """None while it runs; 128 + N after signal N."""
        if self._status is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                self._status = code if code >= 0 else 128 - code
        return self._status

    def _signal_group(self, number: int) -> bool:
        self.exit_status()
        try:
            os.killpg(self._pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def stop(self) -> None:
        deadline = time.monotonic() + _TERM_SECONDS
        alive = self._signal_group(signal.SIGTERM)
        while alive and time.monotonic() < deadline:
            time.sleep(0.005)
            alive = self._signal_group(0)
        if alive:
            self._signal_group(signal.SIGKILL)
        if self._status is None:
            # In case it has left its group.
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
            self._status = 128 + signal.SIGKILL
