"""A client that times calls, with as little work of its own as it can."""

import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

SERVER = [sys.executable, "-S", "-m", "_echo_server"]
SERVER_ENV = {"PYTHONPATH": str(Path(__file__).parent)}
CAPPED = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 500_000, "to_allowlist": ["bc1qalice"]}}
OPENING = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}


def prose(size):
    sentence = 'Invoice 1042, for "spring" work at the café: paid in full.\n'
    return (sentence * (size // len(sentence) + 1))[:size]


def memos(seed):
    """Short texts of the kinds that tools are sent, each with values of its own."""
    pick = random.Random(seed)
    words = "rent invoice refund order ticket report draft notes budget release backup customer spring march".split()  # noqa: SIM905
    while True:
        one, two, number = *pick.sample(words, 2), pick.randrange(10**6)
        yield pick.choice([
            one,
            f"{one.title()} {number} for the {two}",
            f"src/{one}/{two}_{number}.py",
            f"https://example.org/{one}/{number}?view={two}",
            f"{one}.{two}@example.org",
            f"SELECT id, total FROM {one}s WHERE {two}_id = {number}",
            f"Please send the {one} by 2027-{number % 12 + 1:02}-14, and copy the {two} team. Thanks!",
            f"{pick.getrandbits(128):032x}",
        ])  # fmt: skip


class Caller:
    def __init__(self, command, env, folder, seed=0):
        started = time.perf_counter()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, env=env | SERVER_ENV, cwd=folder, bufsize=1 << 16, **pipes)
        self._id, self._memos = 0, memos(seed)
        self.request("initialize", OPENING)
        self.startup = time.perf_counter() - started
        self.process.stdin.write(b'{"jsonrpc":"2.0","method":"notifications/initialized"}\n')
        self.request("tools/list", {})

    def request(self, method, params):
        """Seconds from the first byte written to the last byte read."""
        self._id += 1
        line = json.dumps({"jsonrpc": "2.0", "id": self._id, "method": method, "params": params}).encode() + b"\n"
        started = time.perf_counter()
        self.process.stdin.write(line)
        self.process.stdin.flush()
        answer = self.process.stdout.readline()
        elapsed = time.perf_counter() - started
        self.result = json.loads(answer).get("result")
        assert self.result and not self.result.get("isError"), answer[:500]
        return elapsed

    def call(self, memo=None, pause=0, **more):
        if pause:
            time.sleep(pause)  # as an agent does, so that no call waits for what is left of the one before
        memo = memo or next(self._memos)
        arguments = {"to": "bc1qalice", "amount_sats": 1000 + self._id % 1000, "memo": memo}
        elapsed = self.request("tools/call", {"name": "send", "arguments": arguments, **more})
        assert self.result["content"][0]["text"] == memo
        return elapsed

    def megabytes(self):
        return psutil.Process(self.process.pid).memory_info().rss / 1e6

    def close(self):
        self.process.stdin.close()
        self.process.wait(30)
        self.process.stdout.close()


def interleaved(callers, rounds, calls, **call):
    """Each caller's median seconds for a call. Callers take turns, so that a busy moment hits all alike."""
    names, samples = list(callers), {name: [] for name in callers}
    for round in range(rounds + 1):
        for name in names[round % len(names) :] + names[: round % len(names)]:
            times = [callers[name].call(**call) for _ in range(calls)]
            samples[name] += times if round else []  # the first round warms up
    return {name: statistics.median(times) for name, times in samples.items()}
