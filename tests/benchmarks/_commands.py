"""Times whole commands. BENCH_SCALE=0.1 makes the fleets and trails a tenth of their size."""

import os
import pty
import threading
from contextlib import suppress

from tests.benchmarks._measure import report, time_and_memory
from tests.support.peers import GRANTGATE


def scaled(size):
    return int(size * float(os.environ.get("BENCH_SCALE", 1)))


def command(host, what, *arguments, status=0, runs=1, goal=""):
    """With standard error on a terminal, so that drawing progress counts. Returns what was drawn."""
    screen, terminal = pty.openpty()
    drawn = bytearray()

    def watch():
        with suppress(OSError):
            while data := os.read(screen, 65536):
                drawn.extend(data)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    words, env = [GRANTGATE, *map(str, arguments)], host.env | {"TERM": "xterm"}
    results = sorted(time_and_memory(words, env, cwd=host.folder, stderr=terminal) for _ in range(runs))
    os.close(terminal)
    watcher.join()
    os.close(screen)
    assert {it[2] for it in results} == {status}, (what, drawn.decode()[-2000:])
    seconds, megabytes, _ = results[runs // 2]
    is_silent = seconds > 3 and b"\x1b[?25l" not in drawn
    report(f"{what} ({megabytes:.0f} MB{', no progress shown' * is_silent})", seconds * 1e3, "ms", goal)
    return drawn.decode()
