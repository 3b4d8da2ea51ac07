"""How a run starts, or is refused, and how it ends."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from daemon_runtime import GrantgateError, Refused, run_agent_async
from tests.dispatch.support import decisions, is_gone, processes_in, prompts, read_pid
from tests.support.host import AGENT
from tests.support.peers import GRANTGATE
from tests.support.scripted_api import use
from tests.support.wire import PATIENCE, eventually

# It leaves its session and its parent, and ignores SIGTERM.
STRAY = """import os, signal, time
if os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    open("stray.pid", "w").write(str(os.getpid()))
    time.sleep(100)
"""
PYTHON = os.path.realpath(sys.executable)
LINGER = use("Bash", command=f"{PYTHON} -c {shlex.quote(STRAY)} >/dev/null 2>&1; echo $$ >shell.pid; sleep 100")
# The same for a stand-in, where the real client would add nothing.
LINGERS = f"print({{}}, flush=True); os.system({LINGER['input']['command']!r})"
MARKS_START = "open('started', 'w')"


def lingering(bench):
    return [read_pid(bench.work / name) for name in ("stray.pid", "shell.pid")]


@pytest.mark.parametrize("cause", ["grant", "key", "cancel"])
def test_a_revocation_or_a_cancellation_ends_the_whole_tree(bench, background, operator, cause):
    bench.host.grant("tool:bank:*", "builtin:Bash")
    thumbprint = operator.mint(bench.host) if cause == "key" else None
    cancel = threading.Event()
    running = background(bench.run, use("mcp__bank__echo"), LINGER, use("mcp__bank__send"), cancel=cancel)
    pids = lingering(bench)

    revoke_grant, revoke_key = lambda: bench.host.run("grant", "revoke", AGENT), lambda: operator.revoke(bench.host)
    {"grant": revoke_grant, "key": revoke_key, "cancel": cancel.set}[cause]()
    result = running.result(PATIENCE)

    assert result.ending == ("cancelled" if cause == "cancel" else "revoked") and not result.ok
    assert result.ending in result.problems[0]
    assert all(map(is_gone, pids)) and bench.calls_run() == ["echo"]
    assert [it.get("thumbprint") for it in result.allowed] == [thumbprint] * 2


def test_a_timeout_ends_a_client_that_ignores_it(bench):
    bench.host.grant("builtin:Read")
    program = "import signal, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\ntime.sleep(100)"
    result = bench.run(claude=bench.stand_in(program), timeout=0.5)
    assert result.ending == "timeout" and result.exit_status in (128 + signal.SIGKILL, 128 + signal.SIGTERM)


@pytest.mark.parametrize("no_sandbox", [False, True])
def test_what_a_finished_run_left_behind_is_ended(bench, no_sandbox):
    bench.host.grant("builtin:Write")
    program = STRAY + "while not os.path.exists('stray.pid') or not os.path.getsize('stray.pid'): time.sleep(0.01)"
    assert bench.run(claude=bench.stand_in(program), no_sandbox=no_sandbox).ending == "finished"
    assert (bench.work / "stray.pid").exists() and not processes_in(bench.work)


def test_a_prompt_for_consent_ends_with_its_run(bench, background):
    bench.host.grant({"op": "builtin:Bash", "consent": "always"})
    cancel = threading.Event()
    running = background(bench.run, use("Bash", command="touch made"), cancel=cancel)
    eventually(lambda: prompts(bench.host))
    cancel.set()
    assert [it["tool_name"] for it in running.result().denied] == ["Bash"]
    assert not prompts(bench.host) and not (bench.work / "made").exists()


def test_an_error_in_the_callback_ends_the_run_and_is_raised(bench):
    bench.host.grant("builtin:Write")
    program = "import time\nopen('pid', 'w').write(str(os.getpid()))\nprint('{}', flush=True)\ntime.sleep(100)"
    with pytest.raises(ZeroDivisionError):
        bench.run(claude=bench.stand_in(program), on_event=lambda event: 1 / 0)
    assert (bench.work / "pid").exists() and not processes_in(bench.work)


@pytest.mark.anyio
async def test_async_runs_go_at_once_and_keep_their_own_calls(bench):
    bench.host.grant("tool:bank:echo")
    together, kinds = threading.Barrier(3, timeout=PATIENCE), []
    bench.api.turns[:] = [lambda: (together.wait(), use("mcp__bank__echo"))[1]]

    async def note(event):
        kinds.append(event["type"])

    results = await asyncio.gather(*(run_agent_async(AGENT, "go", on_event=note, **bench.options()) for _ in range(3)))

    assert [decisions(it.allowed) for it in results] == [[("bank:echo", "granted")]] * 3
    assert len({it.run_id for it in results}) == kinds.count("result") == 3


@pytest.mark.anyio
async def test_cancelling_the_task_ends_the_tree_first(bench):
    bench.host.grant("builtin:Bash")
    options = bench.options(claude=bench.stand_in(LINGERS))
    # A reader that never returns must not keep the run alive.
    task = asyncio.create_task(run_agent_async(AGENT, "go", on_event=lambda _: asyncio.sleep(100), **options))
    pids = await asyncio.to_thread(lingering, bench)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert all(map(is_gone, pids))


def test_the_command_streams_events_and_takes_any_prompt(bench):
    bench.host.grant("tool:bank:echo")
    bench.api.turns[:] = [use("mcp__bank__echo"), "Done."]
    prompt = "--help é " + "x" * (200 << 10)

    done = bench.host.run(*bench.arguments("--json", "--", "--model", "some-model"), input=prompt, **bench.env)

    *events, result = map(json.loads, done.stdout.splitlines())
    assert "assistant" in [event["type"] for event in events]
    assert (result["type"], result["ok"], result["text"]) == ("grantgate_result", True, "Done.")
    assert decisions(result["allowed"]) == [("bank:echo", "granted")]
    request = bench.api.requests[0]
    assert request["model"] == "some-model" and json.dumps(prompt) in json.dumps(request)


def test_a_server_that_cannot_start_fails_the_run(bench):
    bench.host.grant("tool:*")
    bench.servers(bank=bench.scripted("bank"), broken={"command": "/no/such/server"})
    bench.api.turns[:] = [use("Bash", command="ls"), "Two\n\x1b[2Jlines"]

    done = bench.host.run(*bench.arguments(), input="go", status=1, **bench.env)

    assert done.stdout == "Two\n\\x1b[2Jlines\n"
    assert "`broken` failed to start" in done.stderr and "`bank`" not in done.stderr
    assert "denied builtin:Bash" in done.stderr and "0 allowed, 1 denied" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_command_ends_the_tree(bench, number):
    bench.host.grant("builtin:Bash")
    arguments = bench.arguments("--claude", bench.stand_in(LINGERS))
    with open(bench.write("prompt", "go")) as prompt:
        process = subprocess.Popen([GRANTGATE, *arguments], env=bench.env, stdin=prompt)
    pids = lingering(bench)
    process.send_signal(number)
    assert process.wait(PATIENCE) == (130 if number == signal.SIGTERM else -number)
    eventually(lambda: all(map(is_gone, pids)) and not list(bench.host.home.path.glob("runs/*")))
    eventually(lambda: not list(bench.work.glob(".*")))


def test_a_failure_of_the_client_is_told(bench):
    bench.host.grant("builtin:Read")
    result = bench.run(claude=bench.stand_in("print('not JSON'); print([1]); sys.exit('no credit')"))
    assert (result.ok, result.exit_status, result.problems) == (False, 1, ["claude failed with status 1: no credit"])


@pytest.mark.parametrize("word", ["suspended", "revoked", "expired"])
def test_a_grant_that_is_not_live_starts_nothing(bench, word):
    fields = {"expires_at": "2020-01-01"} if word == "expired" else {"status": word}
    bench.host.put("agent_grant", match_sub=AGENT, capabilities=["tool:*"], **fields)
    with pytest.raises(Refused, match=word):
        bench.run(claude=bench.stand_in(MARKS_START))
    assert not (bench.work / "started").exists()


def test_an_unknown_subject_is_refused_with_a_command_that_adds_it(bench):
    bench.host.grant("tool:*")
    done = bench.host.run(*bench.arguments(sub="herron@example.org"), input="go", status=2, **bench.env)
    assert f"did you mean `{AGENT}`" in done.stderr and not bench.api.requests

    subprocess.run(["sh", "-c", done.stderr[done.stderr.index("echo ") :]], env=bench.env, check=True)
    assert bench.run(sub="herron@example.org", claude=bench.stand_in("")).mode == "enforced"


def test_all_of_several_grants_count_unless_one_is_named(bench):
    first = bench.host.grant("tool:bank:echo")
    bench.host.grant("builtin:Read", match_iss="https://example.org")
    assert bench.run().grant_id is None and bench.api.tools() == ["Read", "mcp__bank__echo"]
    bench.api.requests.clear()
    assert bench.run(grant_id=first).grant_id == first and bench.api.tools() == ["mcp__bank__echo"]
    with pytest.raises(Refused, match="not a grant of"):
        bench.run(grant_id="ent_other")


@pytest.mark.parametrize(
    ("options", "entry", "words"),
    [
        ({"claude": "/no/such/claude"}, None, "no program `/no/such/claude`"),
        ({"mcp_config": "/no/such.json"}, None, "cannot read /no/such.json"),
        ({}, {"type": "pigeon", "command": "true"}, "server `bank`"),
        ({}, {"type": "http", "url": "${UNSET_BASE}/mcp"}, "`url` of server `bank`"),
        ({}, {"type": "http", "url": "http://bank.invalid/mcp", "headers": {"Authorization": "x"}}, "https"),
        ({"claude_args": ["--bare"]}, None, "`--bare`"),
        ({"cwd": "/no/such/folder"}, None, "not a folder"),
        ({"timeout": float("nan")}, None, "timeout"),
        ({"prompt": " \n"}, None, "prompt is empty"),
        ({"sub": ""}, None, "a subject has"),
        ({"gateway": "http://127.0.0.1"}, None, "either"),
    ],
)
def test_bad_input_is_one_error_before_anything_starts(bench, options, entry, words):
    bench.host.grant("tool:*", "builtin:Write")
    bench.servers(bank=entry or bench.scripted("bank"))
    with pytest.raises(GrantgateError, match=words):
        bench.run(**{"claude": bench.stand_in(MARKS_START)} | options)
    assert not (bench.work / "started").exists() and not list(bench.host.home.path.glob("runs/*"))


def test_a_freeze_ends_the_run_and_refuses_the_next(bench, background):
    bench.host.grant("builtin:Bash")
    running = background(bench.run, claude=bench.stand_in(LINGERS))
    pids = lingering(bench)
    bench.host.run("freeze", "--reason", "an incident")
    assert "frozen" in running.result(PATIENCE).problems[0] and all(map(is_gone, pids))
    with pytest.raises(Refused, match="an incident"):
        bench.run()


def test_servers_start_beside_the_client_and_end_if_it_never_asks(bench):
    bench.host.grant("tool:bank:echo", "builtin:Write")
    bench.servers(bank={"command": "sh", "args": ["-c", f"cd {bench.work}; : > started; exec sleep 100"]})
    waits = bench.stand_in("import time\nwhile not os.path.exists('started'): time.sleep(0.01)")
    assert bench.run(claude=waits, timeout=PATIENCE).ok and not processes_in(bench.work)


def test_proxies_start_again_after_their_fork_server_has_died(bench):
    bench.host.grant("tool:bank:echo")
    for _ in range(2):
        assert decisions(bench.run(use("mcp__bank__echo")).allowed) == [("bank:echo", "granted")]
        (server,) = (it for it in psutil.Process().children() if "dispatch.fork_server" in " ".join(it.cmdline()))
        eventually(lambda: not server.children())  # noqa: B023
        server.kill()
        eventually(lambda: is_gone(server.pid))  # noqa: B023
