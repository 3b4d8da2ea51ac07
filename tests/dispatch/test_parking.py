"""A run that waits for a person leaves no process, and goes on once they have answered."""

import re

import pytest

from daemon_runtime import GrantgateError, run_agent
from tests.dispatch.support import decide_next, decisions, processes_in, prompts
from tests.support.scripted_api import use

LASTING = {"wait": "1h"}
SEND = use("mcp__bank__send", to="bob", amount_sats=5)


@pytest.fixture(autouse=True)
def _short_hold(bench):
    bench.env["GRANTGATE_CONSENT_TIMEOUT"] = "0.2"


def test_a_payment_is_parked_approved_and_made_once_under_the_runs_limits_and_marks(bench):
    once = {"op": "tool:bank:echo", "limits": [{"calls": 1, "per": "run"}], "marks": ["private"]}
    deny = [{"op": "tool:bank:env", "after": ["private"]}]
    bench.host.grant(once, {"op": "tool:bank:send", "consent": LASTING}, "tool:bank:env", "tool:bank:delete", deny=deny)
    only = bench.write("../only.json", {"capabilities": [f"tool:bank:{it}" for it in ("echo", "send", "env")]})
    later = [use(f"mcp__bank__{tool}") for tool in ("echo", "env", "delete")]
    bench.api.turns[:] = [later[0], SEND, *later, "Paid."]

    parked = bench.host.run(*bench.arguments("--only", only), input="Pay Bob.", status=4, **bench.env)

    run_id = re.search(r"--resume (\S+)`", parked.stderr)[1]
    assert bench.calls_run() == ["echo"] and not processes_in(bench.work)
    bench.host.run("dispatch", "--resume", run_id, status=4, **bench.env)
    assert len(prompts(bench.host)) == 1
    decide_next(bench.host, "allow")

    assert bench.host.run("dispatch", "--resume", run_id, **bench.env).stdout == "Paid.\n"

    assert bench.calls_run() == ["echo", "send"] and "Pay Bob." in str(bench.api.requests[-1])
    assert [it.is_error for it in bench.api.results()] == [False, False, True, True, True]
    assert {it["run_id"] for it in bench.host.records()} == {run_id}
    assert "resumed already" in bench.host.run("dispatch", "--resume", run_id, status=2, **bench.env).stderr


def test_a_built_in_is_parked_and_the_model_is_told_of_a_refusal(bench):
    bench.host.grant({"op": "builtin:Bash", "consent": LASTING})
    first = bench.run(*(use("Bash", command=f"mkdir {name}") for name in ("approved", "refused")), "Done.")
    resume = {"resume": first.run_id, "environ": bench.env}
    assert (first.ending, first.ok, first.waiting[0]["consent_id"]) == (
        "parked",
        False,
        prompts(bench.host)[0].consent_id,
    )
    for wrong in ({"prompt": "more"}, {"subject": "crow@example.org"}, {"no_sandbox": True}, {"resume": "../store"}):
        with pytest.raises(GrantgateError, match=r"leave|not a run's id"):
            run_agent(**resume | wrong)

    decide_next(bench.host, "allow")
    second = run_agent(**resume)
    decide_next(bench.host, "deny")
    third = run_agent(**resume)

    assert (second.ending, [it["outcome"] for it in second.allowed]) == ("parked", ["ok"])
    assert (third.ok, third.text, decisions(third.denied)) == (True, "Done.", [("builtin:Bash", "consent_denied")])
    assert (bench.work / "approved").exists() and not (bench.work / "refused").exists()


def test_a_sub_agents_call_is_sent_again_after_the_answer(bench):
    bench.host.grant("builtin:Agent", {"op": "tool:bank:send", "consent": LASTING})
    bench.api.subagents = {"Paying": [SEND, "It is pending."]}
    start = use("Agent", description="pay", prompt="Paying", run_in_background=False)

    first = bench.run(start, "Waiting.", SEND, "Paid.")
    decide_next(bench.host, "allow")
    second = run_agent(resume=first.run_id, environ=bench.env)

    assert (first.ending, second.ok, second.text, bench.calls_run()) == ("parked", True, "Paid.", ["send"])
    assert "bank:send was waiting for approval" in str(bench.api.requests[-1])


def test_calls_beside_the_parked_one_run_once_and_are_recorded_as_they_went(bench):
    bench.host.grant({"op": "builtin:Bash", "consent": LASTING}, "tool:bank:echo")

    first = bench.run([use("Bash", command="echo x >> made"), use("mcp__bank__echo")], "Done.")
    decide_next(bench.host, "allow")
    second = run_agent(resume=first.run_id, environ=bench.env)

    assert (first.ending, second.text) == ("parked", "Done.")
    assert (bench.work / "made").read_text() == "x\n" and bench.calls_run() == ["echo"]
    assert [it["outcome"] for it in first.allowed + second.allowed] == ["ok", "ok"]
