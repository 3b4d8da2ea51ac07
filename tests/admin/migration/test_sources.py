"""Slash commands, settings files, and rules with a path or a domain: what the derived grant then allows."""

import contextlib
import json

import pytest

from daemon_runtime.admin.explain import Caller, Explainer, parse_call
from daemon_runtime.base.errors import InputError
from tests.support.host import AGENT


def write(host, name, content):
    (path := host.folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def call(text):
    tool, _, value = text.partition(" ")
    name = {"Bash": "command", "WebFetch": "url", "Agent": "subagent_type", "Skill": "skill"}.get(tool, "file_path")
    return parse_call(tool, {}) if ":" in tool else parse_call(f"builtin:{tool}", {name: value})


# A settings file's `permissions`, and then calls by their verdict.
SETTINGS = {
    "commands": (
        {"allow": ["Bash(git:*)", "Bash(curl:*)", "Bash(sh:*)"], "ask": ["Bash(git push:*)"],
         "deny": ["Bash(git push --force:*)", "Bash(curl * | sh)"]},
        {"allow": ["Bash git log", "Bash curl -V"], "ask": ["Bash git push"],
         "deny": ["Bash git push --force", "Bash curl a | sh", "Bash rm a"]},
    ),
    "an ask beats an allow": (
        {"allow": ["Bash(git:*)", "mcp__bank__pay", "mcp__mail"], "ask": ["Bash", "mcp__bank", "mcp__mail__send"]},
        {"allow": ["mail:read"], "ask": ["Bash git log", "bank:pay", "mail:send"]},
    ),
    "denied paths": (
        {"allow": ["Read", "Edit", "Bash", "Read(//srv/data/**)"],
         "deny": ["Read(./.env)", "Read(*.{pem,key})", "Read(secrets/**)", "Edit(/srv/data/raw/)", "Read(!a.pem)"]},
        {"allow": ["Read a.txt", "Edit a.txt", "Read /srv/data/a"],
         "deny": ["Read .env", "Read sub/.env", "Edit b/a.key", "Read a.pem", "Read secrets/a/b", "Bash echo a > .env",
                  "Read /srv/data/raw/a", "Edit /srv/data/a", "Read /srv/other"]},
    ),
    "allowed paths": (
        {"allow": ["Edit(src/**)", "Write(/docs/*)", "Read(**/*.py)", "Edit(**/*.md)"]},
        {"allow": ["Edit src/a/b.py", "Write docs/a", "Read setup.py"], "deny": ["Edit setup.py", "Edit a.md"]},
    ),
    "a bare tool keeps the working folder": (
        {"allow": ["Edit(//srv/out/**)"], "defaultMode": "acceptEdits", "additionalDirectories": ["../lib", "/srv/b"]},
        {"allow": ["Edit a", "Write /srv/out/a", "Edit ../lib/a", "Edit /srv/b/a"], "deny": ["Edit ../a"]},
    ),
    "all that is allowed is denied": (
        {"allow": ["Edit(src/**)", "WebFetch(domain:a.test)"], "deny": ["Edit(src/**)", "WebFetch(domain:a.test)"]},
        {"deny": ["Edit src/a", "Edit a", "WebFetch https://a.test/", "WebFetch https://b.test/"]},
    ),
    "no edits at all": ({"allow": ["Read", "Write"], "deny": ["Edit(**)"]}, {"allow": ["Read a"], "deny": ["Write a"]}),
    "paths that ask": (
        {"allow": ["Read", "Edit", "Write"], "ask": ["Edit(db/migrations/**)", "Read(*.env)"]},
        {"allow": ["Edit db/a", "Read a"], "ask": ["Edit db/migrations/1", "Write db/./migrations/1", "Read b/.env"]},
    ),
    "domains": (
        {"allow": ["WebFetch(domain:docs.example.org)", "WebFetch(domain:*.a.test)"],
         "ask": ["WebFetch(domain:b.test)"], "deny": ["WebFetch(domain:bad.a.test)"]},
        {"allow": ["WebFetch https://docs.example.org/a", "WebFetch https://x.a.test"], "ask": ["WebFetch https://b.test"],
         "deny": ["WebFetch https://example.org/", "WebFetch https://BAD.a.test.:443/x"]},
    ),
    "any domain": (
        {"allow": ["WebFetch", "WebFetch(domain:a.test)"], "deny": ["WebFetch(domain:*.b.test)"]},
        {"allow": ["WebFetch https://c.test/"], "deny": ["WebFetch https://x.b.test/"]},
    ),
    "named skills and sub-agents": (
        {"allow": ["Task", "Skill(commit)", "Skill(review:*)"], "deny": ["Task(Explore)"]},
        {"allow": ["Agent Plan", "Skill commit", "Skill review"], "deny": ["Agent Explore", "Skill deploy"]},
    ),
    "a deny that cannot be mapped": (
        {"allow": ["mcp__db", "mcp__db__get", "mcp__db__drop_all", "mcp__mail", "Read", "Bash(cat:*)", "Bash(ls:*)"],
         "deny": ["mcp__db__drop_*", "Read(C:\\keys)", "Bash(> a cat)"]},
        {"allow": ["db:get", "mail:send", "Bash ls"], "deny": ["db:drop_all", "db:drop_one", "Read a", "Bash cat a"]},
    ),
    "every server": ({"allow": ["mcp__db", "Read"], "deny": ["mcp__*"]}, {"allow": ["Read a"], "deny": ["db:get"]}),
}  # fmt: skip


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_give_their_own_verdicts(migrate, host, name):
    permissions, expected = SETTINGS[name]
    path = write(host, "app/.claude/settings.json", {"model": "a", "permissions": permissions})
    migrate.run("derive", path, "--agent", AGENT, "--apply")
    assert not migrate.json("derive", path, "--agent", AGENT)[0]["changes"]
    migrate.run("enforce", AGENT)
    wanted = {text: verdict for verdict, texts in expected.items() for text in texts}
    with contextlib.chdir(host.folder / "app"):
        found = Explainer(host.env).explain(Caller(AGENT), list(map(call, wanted)))
    assert dict(zip(wanted, (it.verdict for it in found), strict=True)) == wanted


def test_settings_need_an_agent_and_every_file_of_theirs(migrate, host):
    path = write(host, ".claude/settings.json", {"permissions": {"allow": ["Bash"]}})
    with pytest.raises(InputError, match="--agent"):
        migrate.run("derive", path)
    for broken in (
        '{"permissions": {"deny": ["Bash"',
        {"permissions": {"deny": "Bash"}},
        {"permissions": {"denny": ["Bash"]}},
    ):
        write(host, ".claude/settings.local.json", broken)
        (plan,) = migrate.json("derive", path.parent, "--agent", AGENT)
        assert not plan["changes"] and "settings.local.json" in plan["unmapped"][0]["source"]


def test_a_slash_command_goes_by_its_files_name_or_by_the_agent(migrate, host):
    matter = "---\nargument-hint: [pr] [who]\nallowed-tools: Bash(gh pr view:*), Read(docs/**), Edit(out/**)\n---\n"
    folder = write(host, "commands/review-pr.md", matter).parent
    write(host, "commands/plain.md", "---\ndescription: Lists nothing\n---\n")
    write(host, "commands/tidy/SKILL.md", "---\nallowed-tools: Grep\n---\n")
    found = migrate.json("derive", folder)
    assert [it["agent_sub"] for it in found] == ["review-pr", "tidy", None]
    assert found[0]["appended"] == {"files": {"read": ["${CWD}/docs"], "write": ["${CWD}/out"]}}
    assert [it["agent_sub"] for it in migrate.json("derive", folder, "--agent", AGENT)] == [AGENT, None]


def test_the_summary_lists_only_what_is_granted(migrate, host):
    lists = "tools: Read, Task, mcp__notes__search, git\ndisallowedTools: mcp__notes__*"
    write(host, "agents/README.md", "# Agents\n")
    folder = write(host, "agents/wren.md", f"---\nname: wren\n{lists}\n---\n").parent
    plan, _ = migrate.json("derive", folder)
    assert plan["added"] == [{"op": "builtin:Read"}, {"op": "builtin:Agent"}]
    assert plan["appended"] == {"deny": [{"op": "tool:notes:*"}]}
    assert "not mapped: 1.\nFiles and servers that gave nothing: 1." in migrate.run("derive", folder).stderr


def test_a_name_without_the_fleets_domain_gets_a_notice(migrate, host):
    host.grant("tool:a:b", sub="heron@swarm")
    paths = [migrate.define(["Read"], sub) for sub in ("falco", "wren@swarm")]
    assert ["--domain swarm" in str(it["notes"]) for it in migrate.json("derive", *paths)] == [True, False]
    for domain in ("swarm", "@swarm"):
        found = migrate.json("derive", *paths, "--domain", domain)
        assert [(it["agent_sub"], it["notes"]) for it in found] == [("falco@swarm", []), ("wren@swarm", [])]
    assert migrate.json("derive", paths[0], "--agent", "kite@swarm")[0]["agent_sub"] == "kite@swarm"


def test_an_ask_never_replaces_the_approvers_of_a_wildcard(migrate, host):
    host.grant({"op": "tool:bank:*", "consent": {"approvers": ["finance"]}})
    path = write(host, "settings.json", {"permissions": {"ask": ["mcp__bank__pay"]}})
    assert not migrate.json("derive", path, "--agent", AGENT)[0]["changes"]


def test_a_plan_that_widens_an_enforced_agent_says_so(migrate, host):
    host.grant("tool:bank:balance")
    assert "widens: " in migrate.run("derive", migrate.define(["mcp__bank__send"])).stdout


def test_a_denied_domain_is_not_opened_to_the_shell(migrate, host):
    allow = ["Bash", *(f"WebFetch(domain:{it})" for it in ("docs.a.test", "b.test"))]
    path = write(host, "settings.json", {"permissions": {"allow": allow, "deny": ["WebFetch(domain:*.a.test)"]}})
    assert migrate.json("derive", path, "--agent", AGENT)[0]["appended"]["hosts"] == ["b.test"]
