"""Each server gets its own secrets. `claude`, its shell, command lines and files get none."""

import contextlib
import json
import sys

import psutil
import pytest

from daemon_runtime.dispatch.variables import for_agent
from daemon_runtime.mcp.config import HttpServer, StdioServer
from daemon_runtime.mcp.environment import server_environment
from tests.dispatch.support import Bench, calls, decide_next, decisions
from tests.support.host import Host
from tests.support.postgres import Postgres
from tests.support.scripted_api import use
from tests.support.wire import eventually

STORE_TOKEN, BANK_KEY, MAIL_KEY = "store-token-0123456789", "bank-key-0123456789", "mail-key-0123456789"


def command_lines():
    lines = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            lines.append(" ".join(process.cmdline()))
    return "\n".join(lines)


def files_holding(folder, *secrets):
    # The client's own transcript holds what the servers told the model.
    files = (path for path in folder.rglob("*") if path.is_file() and ".claude" not in path.parts)
    return [path.name for path in files if any(secret.encode() in path.read_bytes() for secret in secrets)]


@pytest.mark.parametrize("no_sandbox", [False, True])
def test_secrets_reach_only_their_servers(bench, no_sandbox):
    bench.host.grant("tool:*", "builtin:Bash", env=["SHARED", "BANK_KEY", "COPY"])
    bench.env |= {"GRANTGATE_STORE": "embedded", "NEOTOMA_BEARER_TOKEN": STORE_TOKEN, "COPY": f"Bearer {STORE_TOKEN}"}
    bench.env |= {"BANK_KEY": BANK_KEY, "BANK_KEY_AGAIN": BANK_KEY, "SHARED": "for everyone"}
    bench.servers(
        bank=bench.scripted("bank", env={"KEY": "${BANK_KEY}", "REGION": "${REGION:-north}", "WHO": "${AGENT_SUB}"}),
        mail=bench.scripted("mail", env={"KEY": MAIL_KEY, "NEOTOMA_BEARER_TOKEN": "${NEOTOMA_BEARER_TOKEN}"}),
    )
    seen = {}

    def look_around():
        seen.update(lines=command_lines(), files=files_holding(bench.host.folder, STORE_TOKEN, BANK_KEY, MAIL_KEY))
        return use("Bash", command="env")

    def after_the_crash():
        eventually(lambda: "=bank" not in command_lines())
        return use("mcp__mail__env")

    # The client starts the bank's proxy again, and that needs its secrets again.
    bench.run(look_around, use("mcp__bank__exit"), after_the_crash, use("mcp__bank__env"), no_sandbox=no_sandbox)

    shell, _, mail, bank = (result.text for result in bench.api.results())
    assert "SHARED=for everyone" in shell and "=bank" in seen["lines"]
    for secret in (STORE_TOKEN, BANK_KEY, MAIL_KEY):
        assert secret not in shell and secret not in seen["lines"]
    assert seen["files"] == [bench.config.name]
    assert STORE_TOKEN not in bank and MAIL_KEY not in bank and BANK_KEY not in mail
    bank, mail = json.loads(bank), json.loads(mail)
    assert (bank["KEY"], bank["REGION"], bank["WHO"]) == (BANK_KEY, "north", bank["AGENT_SUB"])
    assert (mail["KEY"], mail["NEOTOMA_BEARER_TOKEN"], mail["SHARED"]) == (MAIL_KEY, STORE_TOKEN, "for everyone")
    assert not {"ANTHROPIC_API_KEY", "CLAUDE_CODE_MESSAGING_TOKEN", "GRANTGATE_TICKET"} & bank.keys()
    assert not list(bench.host.home.path.glob("runs/*"))


def test_a_proxy_without_its_ticket_gets_nothing(bench):
    bench.host.grant("tool:bank:*")
    program = """import subprocess
entry = json.load(open(sys.argv[sys.argv.index("--mcp-config") + 1]))["mcpServers"]["bank"]
sys.exit(subprocess.run([entry["command"], *entry["args"]], env={"GRANTGATE_TICKET": "0" * 32}).returncode)"""

    result = bench.run(claude=bench.stand_in(program), no_sandbox=True)

    assert result.exit_status == 2 and "does not know it" in result.stderr
    assert not bench.was_started("bank")


def test_a_server_is_looked_for_on_its_own_path(bench):
    bench.host.grant("tool:bank:*")
    entry = bench.scripted("bank", env={"PATH": f"{bench.work}:${{PATH}}"})
    (bench.work / "own-python").symlink_to(sys.executable)
    bench.servers(bank=entry | {"command": "own-python"})
    assert bench.run(use("mcp__bank__echo")).ok
    assert bench.calls_run() == ["echo"]


def test_what_claude_needs_stays_even_if_a_server_names_it():
    environ = {"HOME": "/home/heron/of/ours", "PWD": "/home/heron/of/ours", "ANTHROPIC_API_KEY": "k", "AWS_KEY": "a"}
    servers = [StdioServer("a", "${HOME}/a", ("${AWS_KEY}",)), HttpServer("b", "u", {"key": "${ANTHROPIC_API_KEY}"})]
    assert for_agent(environ, servers).keys() == {"HOME", "PWD", "ANTHROPIC_API_KEY"}


@pytest.mark.parametrize(
    ("provider", "credential"),
    [
        *((provider, "AWS_SECRET_ACCESS_KEY") for provider in ("BEDROCK", "MANTLE", "ANTHROPIC_AWS")),
        *((provider, "GOOGLE_APPLICATION_CREDENTIALS") for provider in ("VERTEX", "ANTHROPIC_GOOGLE_CLOUD")),
        ("FOUNDRY", "AZURE_CLIENT_SECRET"),
    ],
)
def test_a_cloud_credential_is_the_models_only_while_its_provider_is_on(provider, credential):
    servers = [StdioServer("a", "a", env={"KEY": f"${{{credential}}}"})]
    for switch, is_on in [("1", True), (" True", True), ("0", False), ("false", False), ("", False)]:
        environ = {f"CLAUDE_CODE_USE_{provider}": switch, credential: "secret"}
        assert (credential in for_agent(environ, servers)) == is_on
        assert (credential in server_environment({}, environ, ())) != is_on


def test_a_secret_is_withheld_inside_other_values_too():
    servers = [
        StdioServer("bank", "bank", env={"KEY": "${BANK_KEY}"}),
        HttpServer("mail", "https://mail.example.org", {"Authorization": f"Bearer {MAIL_KEY}"}),
    ]
    environ = {"BANK_KEY": BANK_KEY, "HEADER": f"Bearer {BANK_KEY}", "BARE": MAIL_KEY, "PLAIN": "for everyone"}
    assert for_agent(environ, servers) == {"PLAIN": "for everyone"}
    assert server_environment({"KEY": "own"}, environ, servers) == {"PLAIN": "for everyone", "KEY": "own"}


def test_a_server_gets_a_credential_of_the_model_only_by_naming_it():
    names = [
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "CLAUDE_CODE_OAUTH_TOKEN",
        "CLAUDE_CODE_OAUTH_REFRESH_TOKEN",
        "AWS_BEARER_TOKEN_BEDROCK",
        "ANTHROPIC_AWS_API_KEY",
        "ANTHROPIC_FOUNDRY_API_KEY",
        "ANTHROPIC_FOUNDRY_AUTH_TOKEN",
        "CLAUDE_CODE_CLIENT_KEY_PASSPHRASE",
        "ANTHROPIC_CUSTOM_HEADERS",
    ]
    plain = {"PATH": "/bin", "CLAUDE_PROJECT_DIR": "/work"}
    environ = dict.fromkeys(names, "model-key-0123456789") | {"COPY": "Bearer model-key-0123456789"} | plain
    assert server_environment({}, environ, ()) == plain
    assert server_environment({names[0]: "named"}, environ, (), minimal=True) == {"PATH": "/bin", names[0]: "named"}


def test_shared_budgets_and_prompts_work_without_the_password_in_the_agent(tmp_path, background):
    with Postgres() as postgres:
        url = postgres.database()
        operator = Host(tmp_path / "operator", GRANTGATE_STORE=url)
        once = [{"calls": 1, "per": "1h"}]
        operator.grant({"op": "tool:bank:send", "limits": once}, {"op": "builtin:Bash", "consent": "always"})
        agent_url = postgres.agent_url(url)
        bench = Bench(Host(tmp_path / "agent", GRANTGATE_STORE=agent_url))
        with bench.api:
            running = background(bench.run, use("Bash", command="env"), *[use("mcp__bank__send")] * 2)
            decide_next(operator, "allow")
            result = running.result()

        shell = bench.api.results()[0].text
        assert "AGENT_SUB=" in shell and agent_url.rpartition("@")[0].rpartition(":")[2] not in shell
        assert bench.calls_run() == ["send"] and decisions(result.denied) == [("bank:send", "limit")]
        assert not operator.gate().authorize("bank", "send").allowed
        assert len([it for it in calls(operator.records()) if it["run_id"] == result.run_id]) == 3
        operator.close()


def test_a_config_may_be_a_dictionary_with_entries_that_are_left_out_and_keep_their_secrets(bench):
    bench.host.grant("tool:bank:env", "builtin:Bash", env=["OLD_KEY"])
    bench.env["OLD_KEY"] = MAIL_KEY
    old = {"type": "carrier-pigeon", "env": {"KEY": "${OLD_KEY}"}}
    bank = bench.scripted("bank", envFile=str(bench.write("bank.env", f"KEY={BANK_KEY}")))

    result = bench.run(
        use("Bash", command="env; grep -r KEY ."),
        use("mcp__bank__env"),
        mcp_config={"mcpServers": {"bank": bank, "old": old}},
    )

    shell, server = (it.text for it in bench.api.results())
    assert result.ok and "server `old`" in result.notes[0] and "AGENT_SUB" in shell
    assert BANK_KEY in server and BANK_KEY not in shell and MAIL_KEY not in shell + server
