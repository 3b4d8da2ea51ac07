"""Ends a run whose dispatcher was killed outright. `claude` would go on without it, and without a timeout."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# A shell does the waiting, so that Python starts only when the pipe ends without a line.
_WAIT = 'read line || exec "$@"'


@contextmanager
def watchdog(run_id: str, *folders: str) -> Iterator[None]:
    """If this process dies inside the block, the run's processes are ended and the folders removed."""
    command = ["/bin/sh", "-c", _WAIT, "grantgate-watchdog", sys.executable, "-E", "-P", "-m", __name__]
    process = subprocess.Popen(
        [*command, run_id, *folders], env={"HOME": os.path.expanduser("~")}, cwd="/", start_new_session=True,
        stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
    )  # fmt: skip
    try:
        yield
    finally:
        process.communicate(b"\n")


if __name__ == "__main__":
    from daemon_runtime.dispatch.processes import end_run
    from daemon_runtime.dispatch.sandbox.aftercare import do_left
    from daemon_runtime.dispatch.sandbox.placeholders import remove_listed

    end_run(sys.argv[1])
    for folder in sys.argv[2:]:
        do_left(folder)
        remove_listed(folder)
        shutil.rmtree(folder, ignore_errors=True)
