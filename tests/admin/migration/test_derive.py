import pytest

from daemon_runtime.base.errors import InputError
from daemon_runtime.store.protocol import GRANT, Schema
from tests.support.host import AGENT

CAPPED = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 5}, "consent": "always"}
RETRIEVE = {"op": "retrieve", "entity_types": ["*"]}


def test_it_shows_a_diff_and_changes_nothing_without_apply(migrate):
    path = migrate.define(["Read", "mcp__bank__send", "Bash(git log:*)", "bash:git status", "git"])
    assert migrate.run("derive", path).stdout.splitlines() == [
        f"{AGENT}: permissive -> shadow",
        '  + builtin:Bash {"rules":["git log:*","git status"]}',
        "  + builtin:Read",
        "  + tool:bank:send",
        f"  ! {path}:3: cannot map `git`: it names no server; give --mcp-config, or say what it means in a"
        " --mapping file",
    ]
    assert migrate.grants() == {}
    assert migrate.json("log") == []


def test_applying_leads_to_shadow_and_repeating_it_changes_nothing(migrate):
    path = migrate.define(["mcp__bank__send"])
    migrate.run("derive", path, "--apply")
    assert migrate.status()["mode"] == "shadow"
    assert migrate.allows("bank:wipe")
    assert not migrate.json("derive", path, "--apply")[0]["changes"]
    assert len(migrate.json("log")) == 1


@pytest.mark.parametrize("tools", [[], "*", None])
def test_an_empty_list_a_star_and_no_list_give_a_shadow_grant_of_nothing(migrate, tools):
    shown = migrate.run("derive", migrate.define(tools), "--apply").stdout
    assert ("may use any tool" in shown) == (tools != [])
    (grant,) = migrate.grants().values()
    assert (grant["match_sub"], grant["capabilities"], grant["enforcement"]) == (AGENT, [], "shadow")


def test_it_keeps_all_that_a_grant_has(migrate, host):
    fields = {"match_sub": AGENT, "match_iss": "https://example.org", "expires_at": "2999-01-01", "team": "ops"}
    future = {"op": "tool:bank:pay", "param_constraints": {"geofence": "EU"}}
    grant_id = host.put(GRANT, **fields, capabilities=[RETRIEVE, CAPPED, future])
    migrate.run("derive", migrate.define(["mcp__bank__send", "mcp__bank__pay", "Read"]), "--apply")
    assert migrate.grants() == {grant_id: fields | {"capabilities": [RETRIEVE, CAPPED, future, {"op": "builtin:Read"}]}}
    assert migrate.status()["mode"] == "enforced"


def test_it_writes_where_a_grant_keeps_its_tools(migrate, host):
    host.put(GRANT, match_sub=AGENT, capabilities=[RETRIEVE], tool_capabilities=[CAPPED], enforcement="permissive")
    migrate.run("derive", migrate.define(["Read"]), "--apply")
    (grant,) = migrate.grants().values()
    assert (grant["capabilities"], grant["tool_capabilities"]) == ([RETRIEVE], [CAPPED, {"op": "builtin:Read"}])
    assert grant["enforcement"] == "shadow"


def test_a_listed_tool_never_lifts_the_terms_of_a_wildcard_or_of_another_grant(migrate, host):
    host.grant({"op": "tool:bank:*", "param_constraints": {"max_sats": 5}}, "tool:mail:*")
    host.grant({"op": "tool:files:read", "param_constraints": {"allowed_path": ["a"]}}, match_iss="https://example.org")
    path = migrate.define(["mcp__bank__pay", "mcp__files__read"])
    (plan,) = migrate.json("derive", path, "--apply")
    assert (plan["changes"], plan["notes"]) == (
        False,
        ["tool:bank:* covers more than is needed; --tighten replaces it"],
    )

    (plan,) = migrate.json("derive", path, "--apply", "--tighten")
    assert plan["added"] == [{"op": "tool:bank:pay", "param_constraints": {"max_sats": 5}}]
    assert [entry["op"] for entry in plan["removed"]] == ["tool:bank:*"]
    assert migrate.allows("bank:pay", {"sats": 5}) and migrate.allows("mail:send")
    assert not migrate.allows("bank:pay", {"sats": 6})
    assert not migrate.allows("bank:wipe", {"sats": 1})
    assert not migrate.allows("files:read", {"path": "b"})


@pytest.mark.parametrize(
    "held",
    [
        [{"op": "tool:bank:*", "limits": [{"calls": 1, "per": "1h"}]}],
        [{"op": "tool:bank:*", "consent": "always"}, {"op": "tool:*", "limits": [{"calls": 9, "per": "1h"}]}],
    ],
)
def test_tightening_never_widens(migrate, host, held):
    host.grant(*held)
    (plan,) = migrate.json("derive", migrate.define(["mcp__bank__a", "mcp__bank__b"]), "--apply", "--tighten")
    assert migrate.capabilities() == held
    assert "share its limits" in plan["notes"][0]


@pytest.mark.parametrize(
    ("held", "listed", "flags", "rules"),
    [
        (["git:*"], ["Bash"], [], ["git:*"]),
        (["git:*"], ["Bash(git log:*)", "Bash(ls:*)"], [], ["git:*", "ls:*"]),
        (None, ["Bash(ls:*)"], [], None),
        (None, ["Bash(ls:*)"], ["--tighten"], ["ls:*"]),
        (None, ["Bash(ls:*)", "Bash", "Bash(cat:*)"], ["--tighten"], None),
    ],
)
def test_shell_rules_merge(migrate, host, held, listed, flags, rules):
    host.grant({"op": "builtin:Bash"} | ({"rules": held} if held else {}))
    migrate.run("derive", migrate.define(listed), "--apply", *flags)
    assert migrate.capabilities()[0].get("rules") == rules


@pytest.mark.parametrize("status", ["suspended", "revoked"])
def test_a_stopped_agent_stays_stopped(migrate, host, status):
    host.grant(RETRIEVE, status=status)
    assert status in migrate.run("derive", migrate.define(["Read"]), "--apply").stdout
    assert not migrate.allows("builtin:Read")


def test_it_reads_entities(migrate, host):
    with host.store() as store:
        store.extend_schema(Schema("agent_definition", "1.0.0", {"name": {"type": "string"}}, ["name"]))
    entity_id = host.put("agent_definition", name="heron", aauth_sub=AGENT, tool_allowlist='["Read", "git"]')
    (plan,) = migrate.json("derive")
    assert (plan["agent_sub"], plan["added"]) == (AGENT, [{"op": "builtin:Read"}])
    assert plan["unmapped"][0]["source"] == f"agent_definition {entity_id}"


def test_no_definition_is_an_error(migrate, host):
    for path in (host.folder / "missing", host.folder):
        with pytest.raises(InputError, match=r"no (file or folder|agent definition)"):
            migrate.run("derive", path)


def test_text_from_a_file_cannot_drive_the_terminal(migrate):
    assert "\x1b" not in migrate.run("derive", migrate.define(["\x1b[2J", "mcp__a__\x1b[2J"])).output


def test_an_agent_cannot_migrate_itself(migrate, host):
    host.grant("tool:bank:send")
    for arguments in (["derive", migrate.define(["Bash"]), "--apply"], ["shadow", AGENT], ["rollback", "--all"]):
        assert "dispatched agent" in host.run("migrate", *arguments, status=2, GRANTGATE_DISPATCHED="1").stderr


def test_disallowed_tools_become_denies(migrate, host):
    host.grant()
    path = host.folder / "heron.md"
    lists = "tools: Bash, mcp__notes__search, Task\ndisallowedTools: mcp__notes__*, Bash(git push:*)"
    path.write_text(f"---\nname: {AGENT}\n{lists}\n---\n")
    migrate.run("derive", path, "--apply")
    assert not migrate.json("derive", path)[0]["changes"]
    migrate.run("enforce", AGENT)
    assert migrate.allows("builtin:Bash", {"command": "git log"}) and migrate.allows("builtin:Agent")
    assert not migrate.allows("builtin:Bash", {"command": "git push"})
    assert not migrate.allows("notes:search")


def test_a_permissive_agents_denies_keep_binding(migrate, host):
    host.put(GRANT, match_sub=AGENT, deny=["tool:bank:wipe"])
    assert migrate.status()["mode"] == "permissive"
    migrate.run("derive", migrate.define(["mcp__bank__send", "mcp__bank__wipe"]), "--apply")
    migrate.run("shadow", "--all")
    assert migrate.capabilities() == [{"op": "tool:bank:send"}]
    assert migrate.allows("bank:other") and not migrate.allows("bank:wipe")


def test_rules_go_beside_a_roles_and_keep_its_consent(migrate, host):
    shell = [
        {"op": "builtin:Bash", "rules": ["git log:*"]},
        {"op": "builtin:Bash", "rules": ["npm publish:*"], "consent": "always"},
    ]
    host.apply({"role": "coder", "capabilities": [*shell, CAPPED]}, {"match_sub": AGENT, "roles": ["coder"]})
    migrate.run("derive", migrate.define(["Bash(git log -1)", "Bash(npm:*)", "mcp__bank__send"]), "--apply")
    assert migrate.capabilities() == [{"op": "builtin:Bash", "rules": ["npm:*"]}]
    assert host.run("check", AGENT, "builtin:Bash", '{"command": "npm publish"}', status=3).stdout.startswith("ask")
