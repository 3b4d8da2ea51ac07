"""Fuzzes the parsers that we wrote, with atheris: `make fuzz ARGS="grants 60"`. Bad input may only raise our errors."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["daemon_runtime", "mcp_tool_grant_proxy"]):
    from daemon_runtime import Gate
    from daemon_runtime.admin.grants.declared import clean_item, read_declared
    from daemon_runtime.admin.migration.definitions import parse_definitions
    from daemon_runtime.admin.migration.tool_lists import ToolNames, split_list
    from daemon_runtime.base import exact_json
    from daemon_runtime.base.errors import InputError
    from daemon_runtime.base.redaction import summarize
    from daemon_runtime.mcp.config import read_config
    from daemon_runtime.policy.calls import Call
    from daemon_runtime.policy.decider import Decider
    from daemon_runtime.policy.grant import AgentGrant
    from daemon_runtime.policy.shell.parser import parse_command_line
    from daemon_runtime.policy.shell.rules import parse_rule
    from daemon_runtime.policy.subject import Identity, SubjectPolicy
    from mcp_tool_grant_proxy.framing import LineSplitter
    from mcp_tool_grant_proxy.session import Session
    from tests.support.host import AGENT, Host

GRANT = {
    "match_sub": AGENT,
    "expires_at": "2099-01-01T00:00:00+01:00",
    "recipients": ["a"],
    "capabilities": [
        {"op": "tool:bank:send", "param_constraints": {"max_amount": 100, "forbidden_a.b[*].c": True}},
        {"op": "tool:bank:*", "param_constraints": {"to_allowlist": True, "pattern_p": "a+", "paths_f": ["/x"]}},
        {"op": "tool:a:b", "consent": "mutating", "limits": [{"sum": "i[*].n", "max": 1.5, "per": "24h"}]},
        {"op": "builtin:Bash", "rules": ["git status:*"]},
        "resource:bank:x://*",
    ],
}
CONVERSATION = """\
>{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"capabilities":{"roots":{}}}}
<{"jsonrpc":"2.0","id":0,"result":{"capabilities":{"tools":{}}}}
>{"jsonrpc":"2.0","id":1,"method":"tools/list"}
<{"jsonrpc":"2.0","id":1,"result":{"tools":[{"name":"send","inputSchema":{"properties":{"amount":{}}}}]}}
>[{"jsonrpc":"2.0","id":"2","method":"tools/call","params":{"name":"send","arguments":{"amount":9.5e1}}}]
>{"id":3,"method":"tools/call","params":{"name":"send","arguments":{"amount":1},"_meta":{"progressToken":1}}}
<{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":1,"progress":0.5}}
<{"jsonrpc":"2.0","id":"2","result":{"resultType":"input_required","requestState":"\\ud83d"}}
>{"method":"notifications/cancelled","params":{"requestId":3}}
>{"id":4,"method":"resources/read","params":{"uri":"x://a/../b"}}
"""
CONFIG = {
    "mcpServers": {
        "a": {"command": "grantgate", "args": ["proxy", "--server-name", "a", "--", "x"], "env": {"K": "${V:-d}"}},
        "b": {"type": "http", "url": "https://example.org/${P}", "headers": {"Authorization": "Bearer ${T}"}},
    }
}
DEFINITION = "<!-- c -->\n\n---\nname: a\ntools: Read, mcp__a__b mcp__c__* Bash(gh pr:*), bash:gh x, y, *\n---\n"
SHELL_RULES = [parse_rule(it) for it in ("git push --force:*", "rm -rf /", "A=* p * b", "*x*", "curl --request=P*")]
SHELL_LINES = [
    "git commit -m \"$(cat <<'E'\na\nE\n)\" && cd ../s || cat <<-E >f 2>&1 | sort -k2\n\t`a` $(b) ${c:-d}\n\tE\n",
    "for a in *.py {b,c} ~/d; do A=1 timeout 5 p $'\\n' \"$a\" <(q) b; done <f; case a in (b|c) export D=1;; esac",
    'if [[ $a == b* ]] && [ -f "$c" ]; then (printf %s $((1+2))) & fi; while read -r a; do ! set -e; done',
    "sudo -u a xargs -I{} sh -c 'git -c alias.p=push p -f' && find . -exec rm -rf {} + ; GIT_EDITOR=a uv run b",
    "git push:*",
]


def framing(data, host, gate):
    splitter, to_server = LineSplitter(), []
    session = Session(gate, "bank", len, to_server.append, len)
    for line in [*splitter.feed(data[:7]), *splitter.feed(data[7:]), *splitter.finish()]:
        (session.from_server if line.startswith(b"<") else session.from_client)(line[1:])
    session.tick()
    session.close("over")
    for message in map(exact_json.decode, to_server):
        if message.get("method") == "tools/call" and message["params"]["name"] == "send":
            assert 0 <= message["params"]["arguments"]["amount"] <= 100


def grants(data, host, gate):
    with contextlib.suppress(InputError):
        for fields in read_declared(saved(data, host)):
            assert clean_item(fields) == fields
    # As another program might have stored it.
    try:
        stored = exact_json.decode(data)
    except exact_json.DECODE_ERRORS:
        return
    if isinstance(stored, dict):
        policy = SubjectPolicy(identity=Identity(subject=AGENT), grants=[AgentGrant.from_entity(stored)])
        for server, tool in (("bank", "send"), ("bank", "x"), ("a", "b")):
            Decider(policy, 0, str).decide(Call(server, tool, {"amount": 1, "to": "a", "p": "a", "i": [{"n": 1}]}))
        assert len(summarize(stored, exact_json.canonical(stored)).text.encode()) <= 512


def tool_lists(data, host, gate):
    text = data.decode(errors="replace")
    with contextlib.suppress(InputError):
        parse_definitions(text, "agent.md")
    with contextlib.suppress(InputError):
        for entry in split_list(text):
            with contextlib.suppress(InputError):
                ToolNames({"a": ["b", "y"], "c": None}).resolve(entry)


def configs(data, host, gate):
    with contextlib.suppress(InputError):
        for server in read_config(saved(data, host)).values():
            server.expanded({"V": "v", "T": "t"})


def shell(data, host, gate):
    text = data.decode(errors="surrogateescape")
    rules = list(SHELL_RULES)
    with contextlib.suppress(InputError):
        rules.append(parse_rule(text))
    for command in parse_command_line(text).commands:
        for rule in rules:
            is_caught = rule.catches(command)
            if rule.permits(command):
                assert is_caught
                assert rule.program in (None, command.words[0] if command.words else None)


def saved(data, host):
    (path := host.folder / "input").write_bytes(data)
    return path


SEEDS = {
    framing: [CONVERSATION],
    grants: [json.dumps(GRANT), "- &a\n  match_sub: a\n  capabilities: [tool:*]\n- {<<: *a, match_iss: 1_000}\n"],
    tool_lists: [DEFINITION, '["Read", "Bash(a b:*)"]', "mcp__a__b, mcp__c Bash(npm run a:b:*) y"],
    shell: SHELL_LINES,
    configs: [json.dumps(CONFIG)],
}


def fuzz(target, seconds, folder):
    host = Host(folder)
    host.grant(*GRANT["capabilities"], recipients=["a"])
    (corpus := Path(folder, "corpus")).mkdir()
    for number, seed in enumerate(SEEDS[target]):
        (corpus / str(number)).write_text(seed)
    with host.home.locked("worker"), Gate(AGENT, environ=host.env) as gate:
        options = [f"-max_total_time={seconds}", "-seed=1", "-max_len=2048", "-timeout=5", "-verbosity=0"]
        options += ["-print_final_stats=1", f"-artifact_prefix={tempfile.gettempdir()}/grantgate-"]
        atheris.Setup(["fuzz", *options, str(corpus)], lambda data: target(data, host, gate))
        atheris.Fuzz()


targets = {target.__name__: target for target in SEEDS}
if len(sys.argv) == 4:
    fuzz(targets[sys.argv[1]], sys.argv[2], sys.argv[3])
# libFuzzer ends its process, so each target gets one of its own.
for name in sys.argv[1:2] or targets:
    print(f"== {name}", flush=True)
    with tempfile.TemporaryDirectory(prefix="grantgate-fuzz-") as scratch:
        subprocess.run([sys.executable, "-m", __spec__.name, name, [*sys.argv[2:], "60"][0], scratch], check=True)
