"""Small files that programs expect, written for the sandbox: the host's own tell too much."""

import os
import pwd
import re
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from daemon_runtime.policy.files import is_inside

_GIT_SECONDS = 10


def system_files(home: str) -> dict[str, str]:
    user, group, name = os.getuid(), os.getgid(), "agent"
    with suppress(KeyError):
        name = pwd.getpwuid(user).pw_name
    return {
        "/etc/passwd": f"{name}:x:{user}:{group}::{home}:/bin/sh\n",
        "/etc/group": f"{name}:x:{group}:\n",
        "/etc/hosts": f"127.0.0.1 localhost {os.uname().nodename}\n::1 localhost\n",
    }


def git_config(git: str | None, environ: Mapping[str, str], folder: str, hidden: Iterable[str], ignore: Path) -> str:
    """The user's name and address, and none of the rest, which may hold tokens. Git is told to skip hidden files."""
    names = (path[len(folder) :] for path in hidden if is_inside(path, folder) and "\n" not in path)
    ignore.write_bytes(os.fsencode("".join(re.sub(r"[\\*?\[ ]", r"\\\g<0>", name) + "\n" for name in names)))
    settings = {"core.excludesFile": str(ignore)}
    if git:
        with suppress(OSError, subprocess.TimeoutExpired):
            listed = subprocess.run(
                [git, "config", "--null", "--get-regexp", r"^user\.(name|email)$"], env=environ, cwd="/",
                stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS,
            ).stdout.decode(errors="replace")  # fmt: skip
            settings |= {key: value for key, _, value in (it.partition("\n") for it in listed.split("\0") if it)}
    quoted = {key: re.sub(r'["\\]', r"\\\g<0>", value).replace("\n", " ") for key, value in settings.items()}
    return "".join(f'[{key.replace(".", "] ")} = "{value}"\n' for key, value in quoted.items())
