"""From the refusals that shadow records to the lines that would lift them."""

import json
from collections import Counter

import pytest

from daemon_runtime.admin.migration.reach import needs_of, suggest_reach
from daemon_runtime.policy.calls import BUILTIN, Call, Workspace
from daemon_runtime.policy.confinement import Confinement
from daemon_runtime.policy.reach import line_to_add, parse_reach


def call(name, **arguments):
    return Call(BUILTIN, name, arguments, kind="builtin")


def refusal(call, *grants):
    stated, workspace = list(map(parse_reach, grants)), Workspace("/home/me/app", "/home/me")
    return Confinement(workspace, str, stated=stated, ended=[], builtins={"*": ()}).refusal(call)


def record(call, reason):
    return {
        "kind": call.kind, "tool_name": call.name, "result": "allowed", "chain_id": "c",
        "decision": "shadow_deny" if reason else "granted", "reason": f"would be denied: {reason}",
        "args_summary": json.dumps(call.arguments),
    }  # fmt: skip


def suggest(records, *grants):
    return suggest_reach(Counter(need for it in records for need in needs_of(it)), list(map(parse_reach, grants)))


def test_the_suggestion_allows_all_that_was_seen_and_is_made_once():
    calls = [
        call("Read", file_path="/opt/tools/bin/cc"), call("Grep", path="/opt/tools"), call("Read", file_path="~/out/a"),
        call("Write", file_path="~/out/b"), call("Edit", file_path="src/a.py"), call("WebFetch", url="https://a.test/x"),
        Call("network", "git.test:22", {}, kind="network"),
    ]  # fmt: skip
    records = [record(it, refusal(it)) for it in calls]
    additions = suggest(records).additions
    files = {"read": ["/opt/tools"], "write": ["${CWD}", "${HOME}/out"]}
    assert additions == {"files": files, "hosts": ["a.test", "git.test:22"]}
    assert not any(refusal(it, additions) for it in calls)
    assert suggest(records, additions).additions == {}
    assert "hosts" not in suggest(records[:-1]).additions
    assert suggest([it | {"result": "denied"} for it in records]).additions == {}


@pytest.mark.parametrize(
    "wide",
    [
        call("Read", file_path="~/.ssh/id"), call("Grep", path="~"), call("Grep", path="/"), call("Grep", path="/home"),
        call("Read", file_path="/etc/shadow"), call("Write", file_path="/usr/bin/git"),
        call("WebFetch", url="http://10.0.0.1/"),
    ],
    ids=repr,
)  # fmt: skip
def test_what_is_wide_or_private_is_left_to_a_person(wide):
    suggestion = suggest([record(wide, refusal(wide))])
    assert suggestion.additions == {}
    assert len(suggestion.notes) == 1


@pytest.mark.parametrize(("key", "entry"), [("hosts", "*"), ("hosts", "0.0.0.0/0"), ("read", "/srv/a/../..")])
def test_an_agents_own_words_earn_it_no_wildcard(key, entry):
    assert suggest([record(call("Bash"), line_to_add(key, [entry]))]).additions == {}
