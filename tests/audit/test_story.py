from functools import partial

from daemon_runtime.admin.story import find_call, tell_story
from daemon_runtime.audit.trail import read_trail


def test_a_story_has_the_policy_as_it_stood(host):
    capped = {"op": "tool:bank:pay", "param_constraints": {"max_amount": 10}}
    host.apply({"role": "payer", "capabilities": [capped]})
    host.grant("tool:bank:list", roles=["payer"], deny=["tool:bank:wipe"])
    call_id = host.gate().authorize("bank", "pay", {"amount": 50}).call_id
    host.apply({"role": "payer", "capabilities": ["tool:bank:*"]})
    with host.store() as store:
        record = find_call(partial(read_trail, store), call_id)
        story = tell_story(store, record)
        assert tell_story(store, record | {"policy_digest": "0"}).policy.matches is False
    assert (story.op, story.policy.matches) == ("tool:bank:pay", True)
    assert story.policy.roles["payer"]["capabilities"] == [capped]
    assert dict(story.lines)["outcome"] == "it did not run"


def test_show_compares_files_with_the_digests(host):
    gate = host.gate(GRANTGATE_RUN_ID="run-1")
    ticket = gate.authorize("bank", "pay", {"pin": "4711", "amount": 5})
    gate.finish(ticket, "ok", {"receipt": 7})
    gate.authorize("bank", "list")
    [record] = host.json("audit", "--run", "run-1", "--tool", "pay", "--result", "Allowed")
    assert (record["call_id"], record["result_bytes"]) == (ticket.call_id, len('{"receipt":7}'))
    (host.folder / "sent.json").write_text('\ufeff{\r\n "pin": "4711",\r\n "amount": 5\r\n}\r\n')
    (host.folder / "got.json").write_text('{"receipt": 8}')
    told = host.run(
        "audit", "show", ticket.call_id, "--arguments", "sent.json", "--result", "got.json", status=1
    ).stdout
    assert told.splitlines()[-2:] == ["arguments file  matches", "result file     does not match"]
    assert '"pin":"[redacted]"' in told
    assert "lists the ids" in host.run("audit", "show", "nothing", status=2).stderr
