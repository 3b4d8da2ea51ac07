"""What the benchmarks share."""

import os
import subprocess
import time

from daemon_runtime.store.protocol import Record
from daemon_runtime.timestamps import format_time


def report(what, value, unit, goal=""):
    print(f"{what:<66}{value:>12,.1f} {unit:<8}{f'goal: {goal}' if goal else ''}".rstrip(), flush=True)


def timed(action):
    """Seconds."""
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def time_and_memory(command, env, **options):
    """A whole command's seconds, peak resident MB and exit status."""
    started = time.perf_counter()
    process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, **options)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return time.perf_counter() - started, usage.ru_maxrss / 1024, process.returncode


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
