import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from daemon_runtime.admin.migration.evidence import Evidence
from daemon_runtime.admin.migration.verdicts import decider_over
from daemon_runtime.admin.pins import review, store_pins
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.grant import AgentGrant
from tests.support.host import AGENT


def learned(migrate, *flags):
    return migrate.json("learn", AGENT, *flags)[0]


def payments(count=6, **more):
    return [{"to": f"bc1q{n % 2}", "amount_sats": 700 * (n + 1), "memo": f"no {n}", **more} for n in range(count)]


def test_it_suggests_caps_and_lists_that_bind_once_enforced(migrate):
    migrate.called("bank:send", *payments())
    migrate.called("bank:balance")
    constraints = {"max_amount_sats": 5000, "to_allowlist": ["bc1q0", "bc1q1"]}
    grant = [{"op": "tool:bank:balance"}, {"op": "tool:bank:send", "param_constraints": constraints}]
    assert learned(migrate)["capabilities"] == grant
    assert migrate.grants() == {}

    migrate.run("learn", AGENT, "--apply")
    assert (migrate.capabilities(), migrate.status()["mode"]) == (grant, "shadow")
    migrate.run("enforce", AGENT)
    assert migrate.allows("bank:send", {"to": "bc1q0", "amount_sats": 5000})
    assert not migrate.allows("bank:send", {"to": "bc1q0", "amount_sats": 5001})


def test_tools_only(migrate):
    migrate.called("bank:send", *payments())
    assert learned(migrate, "--tools-only")["capabilities"] == [{"op": "tool:bank:send"}]


def test_denied_old_and_other_agents_calls_teach_nothing(migrate):
    migrate.called("bank:send", *payments())
    migrate.called("bank:send", {"to": "bc1qmallory", "amount_sats": 10**9}, result="denied")
    migrate.called("bank:wipe", result="denied")
    migrate.called("bank:old", ago=40 * 86400)
    migrate.called("bank:theirs", sub="wren")
    result = learned(migrate)
    (entry,) = result["capabilities"]
    assert entry["param_constraints"] == {"max_amount_sats": 5000, "to_allowlist": ["bc1q0", "bc1q1"]}
    assert result["notes"] == ["calls that were denied teach nothing: 2"]
    assert len(learned(migrate, "--since", "60d")["capabilities"]) == 2


@pytest.mark.parametrize(
    ("calls", "doubt"),
    [
        ([{"limit": 1}] * 4, "too few calls"),
        ([{"password": "hunter2"}] * 9, "hide `password` in 9"),
        ([{"name": "a"}] * 9 + [{"name": "long " * 200}], "hide `name` in 1"),
        ([{"limit": 1}] * 9 + [{}], None),
        ([{"limit": 1}] * 9 + [{"limit": "1"}], None),
        ([{"limit": 1}] * 9 + [{"limit": -1}], None),
        ([{"issue_number": 7, "pageId": 3, "text": "the same words"}] * 9, None),
        ([{"tag": f"t{n}"} for n in range(9)], None),
    ],
)
def test_no_term_is_suggested_on_weak_evidence(migrate, calls, doubt):
    for run in range(20 if len(calls) > 4 and not doubt else 1):
        migrate.called(
            "bank:find", *(it | ({"tag": f"{it['tag']}{run}"} if "tag" in it else {}) for it in calls), run_id=str(run)
        )
    result = learned(migrate)
    assert result["capabilities"] == [{"op": "tool:bank:find"}]
    doubts = [it for it in result["evidence"][0]["doubts"] if "few runs" not in it]
    assert [doubt in it for it in doubts] == ([True] if doubt else [])


def test_a_summary_that_is_not_the_arguments_teaches_only_the_tool(migrate):
    migrate.called("bank:send", *payments(), args_summary='{"to":"***"}', chain_id=None)
    migrate.called("bank:pay", *payments(), args_summary="to=bc1q0")
    assert learned(migrate)["capabilities"] == [{"op": "tool:bank:pay"}, {"op": "tool:bank:send"}]


def test_calling_a_star_does_not_earn_the_wildcard(migrate):
    for target in ("bank:*", "builtin:*", "bank: send", "bank:", "bank:[redacted]"):
        migrate.called(target)
    migrate.called("bank:bank://*", kind="resource")
    migrate.called("bank:bank://rates", kind="resource")
    result = learned(migrate)
    assert result["capabilities"] == [{"op": "resource:bank:bank://rates"}]
    assert result["notes"][0].endswith("teach nothing: 6")


def test_shell_calls_give_rules_and_keep_narrower_ones(migrate, host):
    host.grant({"op": "builtin:Bash", "rules": ["git diff --stat:*"]}, enforcement="shadow")
    commands = ["git diff --stat main", "ls -l | wc -l", "git commit -m '" + "word " * 200 + "'", "$CC a.c"]
    migrate.called("builtin:Bash", *({"command": command} for command in commands))
    result = learned(migrate, "--apply")
    assert migrate.capabilities()[0]["rules"] == ["git diff --stat:*", "git commit:*", "ls:*"]
    assert "no rule could be made for 1 of them" in result["evidence"][0]["doubts"]


@pytest.mark.parametrize(
    ("command", "rules"),
    [
        ("gh pr view 12 --json body | jq '.a | .b'", ["gh pr view:*"]),
        ('cd /srv && A=1 timeout 9 npm run eval:tier1 2>&1; echo "a; b"', ["npm run eval:tier1:*"]),
        ("python -c 'import os' $(whoami); uv run pytest -q", ["python -c:*", "uv run pytest:*", "whoami:*"]),
        ("cat <<EOF\nrm -rf x\nEOF", []),
        ("PYTHONPATH=src pytest tests", ["PYTHONPATH=src pytest tests:*"]),
        (
            "bash -c 'make a'; export PATH=/opt; git ls-files | xargs -0 wc",
            ["bash -c 'make a'", "export PATH=/opt", "git ls-files:*", "xargs -0 wc"],
        ),
        ("PATH='*' make", []),
        ("bash -c '*'", []),
        ("make; eval a", []),
        ("git commit -m \"$(cat <<'E'\n" + "rm -rf x\n" * 200 + 'E\n)"', ["git commit:*"]),
    ],
    ids=lambda it: str(it)[:30],
)
def test_each_command_that_needs_a_rule_gets_one(migrate, command, rules):
    migrate.called("builtin:Bash", {"command": command})
    assert learned(migrate)["capabilities"] == [{"op": "builtin:Bash", "rules": rules}]


def test_a_command_after_a_long_message_gets_its_rule(migrate, host):
    gate, command = host.gate(), "git commit -m '" + "word " * 900 + "' && make test && git tag -m '" + "b " * 900 + "'"
    gate.finish(gate.authorize("builtin", "Bash", {"command": command}, kind="builtin"), "ok")
    assert learned(migrate)["capabilities"][0]["rules"] == ["git commit:*", "git tag:*", "make test:*"]


def test_only_what_is_known_to_have_run_teaches(migrate):
    folder = {"folder": "/srv/work"}
    migrate.called("builtin:Bash", {"command": "git status"}, **folder)
    migrate.called("builtin:Bash", {"command": "make test"}, outcome="error", **folder)
    migrate.called("builtin:Bash", {"command": "rm a"}, outcome="refused", **folder)
    migrate.called("builtin:Write", {"file_path": ".git/config"}, outcome="refused", **folder)
    migrate.called("builtin:Bash", {"command": "rm b"}, outcome="unknown", **folder)
    # As the first release recorded a refusal.
    migrate.called("builtin:Bash", {"command": "git status && rm c"}, outcome="error")
    result = learned(migrate)
    assert result["capabilities"] == [{"op": "builtin:Bash", "rules": ["git status:*", "make test:*"]}]
    assert [it.rpartition(" ")[2] for it in result["notes"]] == ["2", "2"]


def test_what_a_deny_catches_teaches_nothing(migrate, host):
    deny = ["tool:bank:wipe", {"op": "builtin:Bash", "rules": ["git push --force:*"]}]
    host.grant(deny=deny, enforcement="shadow")
    migrate.called("bank:wipe", decision="shadow_deny")
    migrate.called("builtin:Bash", {"command": "git push -f"}, {"command": "git log"}, decision="shadow_deny")
    assert learned(migrate)["added"] == [{"op": "builtin:Bash", "rules": ["git log:*"]}]


def test_it_learns_the_folders_that_enforcement_would_close(migrate, host):
    host.grant("builtin:Read", enforcement="shadow", files={"deny": ["**/.env"]})
    read = ("builtin", "Read", {"file_path": "/srv/data/sets/a.csv"})
    host.gate().authorize(*read, kind="builtin")
    host.run("sync")
    before = migrate.grants()
    assert "+ files" in migrate.run("learn", AGENT, "--apply").stdout
    assert not learned(migrate)["changes"]
    migrate.run("enforce", AGENT)
    assert migrate.allows("builtin:Read", read[2])
    assert not migrate.allows("builtin:Read", {"file_path": "/srv/data/sets/.env"})
    for _ in range(2):
        migrate.run("rollback", AGENT)
    assert migrate.grants() == before


@pytest.mark.parametrize("mode", ["permissive", "shadow"])
def test_one_pass_learns_new_tools_together_with_their_folders_and_hosts(migrate, host, mode):
    host.grant(enforcement=mode, hosts=["a.test"])
    calls = {
        "Grep": {"pattern": "a", "path": "/srv/data/sets"},
        "Bash": {"command": "make > /srv/logs/build/out"},
        "WebFetch": {"url": "https://b.test/a"},
    }
    gate = host.gate()
    for tool, arguments in calls.items():
        gate.finish(gate.authorize("builtin", tool, arguments, kind="builtin"), "ok")
    files = {"read": ["/srv/data/sets"], "write": ["${CWD}", "/srv/logs/build"]}
    assert learned(migrate, "--apply")["appended"] == {"files": files, "hosts": ["b.test"]}
    migrate.run("enforce", AGENT)
    assert all(migrate.allows(f"builtin:{tool}", arguments) for tool, arguments in calls.items())

    assert not migrate.allows("builtin:WebFetch", {"url": "https://c.test/"})
    result = learned(migrate)
    assert not result["changes"] and 'hosts: ["c.test"]' in result["notes"][0]


def test_enforcing_says_that_a_shell_will_reach_no_host(migrate, host):
    host.grant("builtin:Bash", enforcement="shadow")
    assert "will reach no host" in migrate.run("enforce", AGENT).stderr


def test_it_keeps_existing_constraints_and_adds_to_them(migrate, host):
    host.grant({"op": "tool:bank:send", "param_constraints": {"max_amount": 10}}, "tool:x:y", enforcement="shadow")
    migrate.called("bank:send", *[{"amount": 900, "to": "bc1q0"}] * 6, decision="shadow_deny")
    assert "6 ran in shadow against the grant" in learned(migrate, "--apply")["evidence"][0]["doubts"]
    assert migrate.capabilities() == [
        {"op": "tool:bank:send", "param_constraints": {"max_amount": 10, "to_allowlist": ["bc1q0"]}},
        {"op": "tool:x:y"},
    ]


def test_an_enforced_agent_gets_new_limits_only_with_tighten(migrate, host):
    host.grant("tool:bank:send")
    migrate.called("bank:send", *payments())
    assert not learned(migrate)["changes"]
    assert learned(migrate, "--tighten")["added"][0]["param_constraints"]["max_amount_sats"] == 5000


def test_a_misspelt_subject_is_refused(migrate, host):
    host.grant("tool:bank:send")
    with pytest.raises(InputError, match=f"did you mean `{AGENT}`"):
        migrate.run("learn", "herron@example.org", "--apply")


NAMES = st.sampled_from(["amount", "amount_sats", "Amount", "to", "to_address", "table", "data_type", "name", "a.b"])
SCALARS = st.sampled_from(["a", "b", "", True, False, None, 0, 1, 0.25, -3, 10**20, 1e-40, 99.5])
ARGUMENTS = st.dictionaries(NAMES, SCALARS | st.lists(SCALARS, max_size=2), max_size=3)


def taught(runs):
    """Each run is its calls' arguments. The runs are a minute apart."""
    evidence = Evidence(Call("bank", "send", {}))
    for run, calls in enumerate(runs):
        summaries = [(exact_json.decode(exact_json.encode(it)), True) for it in calls]
        evidence.add(summaries, [run] * len(calls), [format_time(60 * run)] * len(calls))
    return evidence


def allows(evidence, calls):
    decider = decider_over([AgentGrant.from_entity({"capabilities": [evidence.entry()]})], AGENT)
    return all(decider.decide(Call("bank", "send", exact_json.decode(exact_json.encode(it)))).allowed for it in calls)


@given(ARGUMENTS, st.lists(ARGUMENTS, min_size=1, max_size=3), st.sampled_from([1, 10, 20]))
def test_a_learned_entry_allows_every_call_that_taught_it(shared, variations, repeats):
    runs = [[shared | variation] * 6 for variation in variations]
    assert allows(taught(runs * repeats), [run[0] for run in runs])


def each(name, values, calls=1):
    return [[{name: it}] * calls for it in values]


@pytest.mark.parametrize(
    ("runs", "terms"),
    [
        (each("customer", "abcdefgh", calls=9), None),
        (each("cabin", "ab" * 10), {"allowed_cabin": ["a", "b"]}),
        (each("cabin", "c" + "ab" * 20), None),
        (each("branch", "a" * 30 + "b" * 10), None),
        (each("day", ["2031-05-20", "2031-05-21"] * 20), None),
        (each("force", [False] * 20), {"allowed_force": [False]}),
        (each("force", [False, True] * 20), None),
        (each("payee", "ab", calls=3), {"allowed_payee": ["a", "b"]}),
        (each("table", "a", calls=5), {"tables": ["a"]}),
        (each("limit", [50, 100] * 10), {"max_limit": 100}),
        (each("limit", [50, 100] * 3, calls=9), None),
        (each("limit", [900] + [50] * 30), None),
        (each("bags", [0, 1, 2] * 10), {"max_bags": 10}),
        (each("price", [410, 420, 430, 5, 6]), {"max_price": 500}),
        (each("price", [410, 90, 30, 5, 6]), {"max_price": 900}),
        (each("price", [50, 100]), {"max_price": 500}),
        (each("fee", [0.25] * 5), {"max_fee": 0.3}),
    ],
    ids=lambda it: str(it)[:24],
)
def test_a_term_needs_values_that_have_settled_across_runs(runs, terms):
    assert taught(runs).entry().get("param_constraints") == terms


def test_a_pinned_schema_settles_a_required_argument(migrate, host):
    choice = {"enum": ["economy", "business"]}
    properties = {"cabin": choice, "meal": choice, "seats": {"minimum": 1, "maximum": 9}}
    tool = {"name": "book", "inputSchema": {"properties": properties, "required": ["cabin", "seats"]}}
    with host.store() as store:
        store_pins(store, [review("air", [tool], None)], "ops")
    migrate.called("air:book", {"cabin": "economy", "meal": "economy", "seats": 2})
    (entry,) = learned(migrate)["capabilities"]
    assert entry["param_constraints"] == {"allowed_cabin": ["business", "economy"], "max_seats": 9}


def test_the_forecast_is_what_learning_again_without_each_run_gives():
    surprised = 0
    for seed in range(24):
        chance = random.Random(seed)
        usual = {"to": ["a", "b"], "amount": range(1, 50), "cabin": ["x"], "limit": [100]}
        odd = ["c", "d", 5000, None, -1, ["a", "e"]]

        def call(chance=chance, usual=usual, odd=odd):
            picked = {name: chance.choice(its if chance.random() < 0.97 else odd) for name, its in usual.items()}
            return {name: it for name, it in picked.items() if it is not None}

        runs = [[call() for _ in range(chance.randint(1, 2))] for _ in range(chance.choice([4, 8, 24]))]
        denied = {at for at, run in enumerate(runs) if not allows(taught(runs[:at] + runs[at + 1 :]), run)}
        assert set().union(*taught(runs).surprises().values()) == denied, seed
        surprised += len(denied)
    assert surprised > 10


def test_it_prints_how_often_a_new_run_would_be_denied(migrate):
    migrate.called("bank:send", *payments(), run_id="first")
    assert learned(migrate)["forecast"] is None
    for run in range(9):
        migrate.called("bank:send", *payments(), run_id=str(run))
        migrate.called("builtin:Bash", {"command": "git log" if run else "make"}, run_id=str(run))
    migrate.called("bank:send", {"to": "bc1qnew", "amount_sats": 5}, run_id="1")
    migrate.called("bank:close", run_id="1")
    causes = {"`to` of tool:bank:send": 1, "the rules of builtin:Bash": 1, "tool:bank:close": 1}
    assert learned(migrate)["forecast"] == {"runs": 10, "denied": 2, "causes": causes}
    assert "forecast: 20.0% of new runs" in migrate.run("learn", AGENT).stdout
    assert learned(migrate, "--tools-only")["forecast"]["denied"] == 1
