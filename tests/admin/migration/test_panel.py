"""Twelve made-up agents go from permissive to enforced, through the real commands, proxies and hook."""

import json
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from daemon_runtime.store.protocol import GRANT, Schema
from tests.support.wire import denial_of, text_of

SERVERS = {
    "ledger": ["store", "retrieve", "ledger_read", "report.daily", "search", "purge"],
    "wallet": ["wallet_send_transfer", "balance", "sweep"],
    "computer-use": ["screenshot", "click"],
    "Web in Browser": ["find", "search", "run__script"],
}
PANEL_SERVER = str(Path(__file__).with_name("panel_server.py"))


class Agent(NamedTuple):
    sub: str
    definition: str | dict
    """Markdown, or the fields of an entity."""
    normal: list
    outside: list


def bash(command):
    return "builtin:Bash", {"command": command}


def transfer(to, sats):
    return "wallet:wallet_send_transfer", {"to": to, "amount_sats": sats, "api_key": "not-for-the-record"}


def table(name):
    return "ledger:retrieve", {"data_type": name}


PANEL = [
    Agent(
        "avocet@example.org",
        "---\nname: avocet\naauth_sub: avocet@example.org\ntool_allowlist:\n  - mcp__ledger__store\n  - Read\n"
        "tools: mcp__ledger__purge\n---\n",
        ["ledger:store", ("builtin:Read", {"file_path": "a.txt"})],
        ["ledger:purge", "builtin:Write"],
    ),
    Agent(
        "bittern",
        "<!-- generated -->\n\n---\nname: bittern\nallowed_tools: mcp__computer-use__screenshot, WebFetch\n---\n",
        ["computer-use:screenshot", ("builtin:WebFetch", {"url": "https://example.org/"})],
        ["computer-use:click"],
    ),
    Agent(
        "crane",
        "---\nname: crane\nallowed-tools: mcp__Web_in_Browser__find mcp__Web_in_Browser__run__script\n---\n",
        ["Web in Browser:find", "Web in Browser:run__script"],
        ["Web in Browser:search"],
    ),
    Agent(
        "dunlin",
        """---\nname: dunlin\ntools: '["mcp__ledger__*"]'\n---\n""",
        ["ledger:store", "ledger:search"],
        ["wallet:balance"],
    ),
    Agent("egret", "\ufeff---\r\nname: egret\r\ntools: mcp__ledger\r\n---\r\n", ["ledger:purge"], ["builtin:Read"]),
    Agent(
        "finch",
        "---\nname: finch\ntools: Bash(gh pr view:*) Bash(npm run eval:tier1:*)\n---\n",
        [bash("gh pr view 12"), bash("npm run eval:tier1 -- --quick")],
        [bash("gh pr merge 12")],
    ),
    Agent(
        "godwit",
        "---\nname: godwit\ntools:\n- bash:gh pr create\n- git\n---\n",
        [bash("gh pr create --fill"), bash("git push")],
        [bash("rm -rf build")],
    ),
    Agent(
        "heron",
        "---\nname: heron\ntools: [wallet_send_transfer]\n---\n",
        [transfer(f"bc1q{n % 2}", 700 * n) for n in range(1, 7)],
        [transfer("bc1qmallory", 1), transfer("bc1q0", 5001), "wallet:sweep"],
    ),
    Agent(
        "ibis",
        '---\nname: ibis\ntools: "*"\n---\n',
        [table("accounts"), table("invoices")] * 3,
        [table("salaries"), "ledger:store"],
    ),
    Agent("jay", "---\nname: jay\ntools: []\n---\n", [], ["ledger:search"]),
    Agent("kite", "---\nname: kite\ndescription: has no list\n---\n", ["wallet:balance"], ["wallet:sweep"]),
    Agent(
        "lark@example.org",
        {"name": "lark", "aauth_sub": "lark@example.org", "tools": "ledger_read, mcp__ledger__report_daily, search"},
        ["ledger:ledger_read", "ledger:report.daily", "ledger:search"],
        ["ledger:purge"],
    ),
]


def set_up(host):
    (host.folder / "agents").mkdir()
    with host.store() as store:
        store.extend_schema(Schema("agent_definition", "1.0.0", {"name": {"type": "string"}}, ["name"]))
    for agent in PANEL:
        if isinstance(agent.definition, dict):
            host.put("agent_definition", **agent.definition)
        else:
            (host.folder / "agents" / f"{agent.sub}.md").write_bytes(agent.definition.encode())
    host.put(GRANT, aauth_sub="avocet@example.org", match_sub="avocet@example.org", capabilities="retrieve,store")
    servers = {name: {"command": sys.executable, "args": ["-S", PANEL_SERVER, *it]} for name, it in SERVERS.items()}
    (host.folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    (host.folder / "mapping.yaml").write_text("git: Bash(git:*)\n")


def test_a_fleet_goes_from_permissive_to_enforced(host, migrate):
    set_up(host)

    @cache
    def proxy(sub, server):
        """One for the whole test, so each step must reach agents that are running."""
        return host.proxy(sys.executable, "-S", PANEL_SERVER, *SERVERS[server], name=server, sub=sub)

    def runs(agent, call):
        target, arguments = (call, {}) if isinstance(call, str) else call
        server, _, tool = target.partition(":")
        if tool == "Bash":
            # As a dispatcher does, and the hook alone does not, this records that the command ran.
            gate = host.gate(agent.sub)
            if ticket := gate.authorize(server, tool, arguments, kind="builtin"):
                gate.finish(ticket, "ok")
            return ticket.allowed
        if server == "builtin":
            event = {"hook_event_name": "PreToolUse", "tool_name": tool, "tool_input": arguments, "cwd": "/srv"}
            output = host.run("hook", input=json.dumps(event), AGENT_SUB=agent.sub).stdout
            return not output or json.loads(output)["hookSpecificOutput"]["permissionDecision"] == "allow"
        answer = proxy(agent.sub, server).call(tool, arguments)
        assert (text_of(answer) == "done") == (denial_of(answer) is None)
        return denial_of(answer) is None

    def denied_work():
        return [(agent.sub, call) for agent in PANEL for call in agent.normal if not runs(agent, call)]

    def status(field):
        return {it["agent_sub"]: it[field] for it in migrate.json("status")}

    assert denied_work() == []
    assert set(status("mode").values()) == {"permissive"}

    options = ["--entities", "--mcp-config", "mcp.json", "--mapping", "mapping.yaml", "--apply"]
    derived = host.json("migrate", "derive", "agents", *options)
    assert [it["agent_sub"] for it in derived] == [agent.sub for agent in PANEL]
    unmapped = [(it["agent_sub"], problem["entry"]) for it in derived for problem in it["unmapped"]]
    assert unmapped == [("avocet@example.org", None), ("lark@example.org", "search")]

    breaking = migrate.json("enforce", "--all", status=1)
    assert {it["agent_sub"] for it in breaking if "verdict" in it} == {"godwit", "ibis", "kite", "lark@example.org"}

    migrate.run("learn", "--all", "--apply")
    assert status("mode") == {agent.sub: "shadow" for agent in PANEL}
    assert denied_work() == []
    assert {record["decision"] for record in host.records() if record["mode"] == "shadow"} == {"granted"}
    assert status("next_step") == {agent.sub: "enforce" if agent.normal else "observe" for agent in PANEL}

    skipped = [it["agent_sub"] for it in migrate.json("enforce", "--all") if "skipped" in it]
    assert skipped == [agent.sub for agent in PANEL if not agent.normal]
    for sub in skipped:
        migrate.run("enforce", sub)
    migrate.run("finish")
    assert status("mode") == {agent.sub: "enforced" for agent in PANEL}
    assert denied_work() == []
    assert [(agent.sub, call) for agent in PANEL for call in agent.outside if runs(agent, call)] == []
    assert "not-for-the-record" not in json.dumps([host.records(), host.json("grant", "list")])
