"""What the benchmarks share."""

import subprocess
import sys
import time

from daemon_runtime.base.timestamps import format_time
from daemon_runtime.store.protocol import Record


def report(what, value, unit, goal=""):
    print(f"{what:<66}{value:>12,.1f} {unit:<8} {f'goal: {goal}' if goal else ''}".rstrip(), flush=True)


def timed(action):
    """Seconds."""
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


# A child's peak memory starts from its parent's, so a small process stands between the benchmark and the command.
_MEASURER = """
import os, sys, time
started = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(time.perf_counter() - started, usage.ru_maxrss, os.waitstatus_to_exitcode(status))
"""


def time_and_memory(command, env, **options):
    """A whole command's seconds, peak resident MB and exit status."""
    measurer = [sys.executable, "-S", "-c", _MEASURER, *command]
    seconds, peak, status = subprocess.run(measurer, env=env, stdout=subprocess.PIPE, **options).stdout.split()
    return float(seconds), int(peak) / (1e6 if sys.platform == "darwin" else 1e3), int(status)


def made_up_record(number, at, agent, tool="send", summary='{"amount_sats":1000,"to":"bc1qalice"}', **fields) -> Record:
    return {
        "call_id": f"bench-{number}",
        "observed_at": format_time(at),
        "agent_sub": agent,
        "operator": "ops",
        "run_id": f"run-{number // 1000}",
        "kind": "tool",
        "mcp_server": "bank",
        "tool_name": tool,
        "mode": "permissive",
        "result": "allowed",
        "decision": "permissive",
        "reason": "the agent is not enforced yet",
        "outcome": "ok",
        "latency_ms": 1.5,
        "args_digest": "0" * 64,
        "args_summary": summary,
        "chain_id": "20270101000000000000-00000000-00000000",
        "chain_seq": number,
        "chain_hash": "0" * 64,
        **fields,
    }
