import json

import pytest

from daemon_runtime.base.errors import InputError
from daemon_runtime.mcp.config import HttpServer, StdioServer, read_config

BANK = StdioServer("bank", "bank-server", ("--key", "${KEY}"), {"REGION": "north"})
ENTRY = {"command": "bank-server", "args": ["--key", "${KEY}"], "env": {"REGION": "north"}}


@pytest.fixture
def read(tmp_path):
    def read(content):
        text = content if isinstance(content, str) else json.dumps({"mcpServers": content})
        (path := tmp_path / "mcp.json").write_bytes(text.encode())
        return read_config(path)

    return read


def test_a_file_loads_as_people_save_it(read):
    document = {"_comment": "ours", "mcpServers": {"_comment": "two", "bank": ENTRY, "bare": {"command": "x"}}}
    text = "\ufeff" + json.dumps(document, indent="\t").replace("\n", "\r\n")
    assert read(text) == {"bank": BANK, "bare": StdioServer("bare", "x")}


def test_numbers_become_text_and_the_clients_own_keys_are_kept(read):
    entry = {"type": "STDIO", "command": "x", "args": [8080], "env": {"DEBUG": True}, "timeout": 5}
    assert read({"a": entry}) == {
        "a": StdioServer("a", "x", ("8080",), {"DEBUG": "true"}, client_options={"timeout": 5}, start_seconds=0.005)
    }


@pytest.mark.parametrize("kind", [{"type": "http"}, {"type": "streamable-http"}, {}])
def test_a_remote_server(read, kind):
    headers = {"Authorization": "Bearer ${TOKEN}"}
    assert read({"a": {"url": "${BASE}/mcp", "headers": headers, **kind}}) == {
        "a": HttpServer("a", "${BASE}/mcp", headers)
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("\ufeff \r\n", "is empty"),
        ("// later", "only comments"),
        ('```json\n{"mcpServers": {}}\n```', "Markdown fence"),
        ('Add this:\n\n```\n{"mcpServers": {}}\n```', "Markdown fence"),
        ('```toml\n[mcp_servers.a]\ncommand = "x"\n```', "Markdown fence"),
        ('"mcpServers": {}', "fragment of JSON"),
        ("mcpServers:\n  a:\n    command: x", "looks like YAML"),
        ("[mcp_servers.a]\ncommand = x", r"not valid TOML: .*line 2"),
        ('model = "o3"', "TOML without servers"),
        ('{"mcpServers": {\n"a": {"command": "x" "args": []}}}', r"mcp\.json:2: not valid JSON"),
        ('{"mcpServers": {"a": {"command": "x"}', "ends too soon"),
        ("{\u201cmcpServers\u201d: {}}", "curly quotes"),
        ('{"command": "x"}', "one server without a name"),
        ('{"mcpservers": {"a": {"command": "x"}}}', "write `mcpServers`"),
        ('{"context_servers": {"a": {"command": "x"}}}', "Zed's format"),
        ('{"name": "plugin", "mcpServers": "./servers.json"}', "points to another file"),
        ('{"mcp": {"serverCommand": "x"}, "mcpServers": {}}', "`serverCommand`"),
        ('{"permissions": {}}', "no `mcpServers`"),
        ('{"mcpServers": []}', "does not hold the servers by name"),
        ('{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "`a` is given twice"),
        pytest.param("[" * 100_000, "nests too deeply", id="deep"),
    ],
)
def test_a_broken_file_never_reads_as_no_servers(read, text, words):
    with pytest.raises(InputError, match=words):
        read(text)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"type": "ws", "url": "u"}, "`ws` transport"),
        ({"type": "sdk"}, "`sdk` transport"),
        ({"command": "x", "headersHelper": "h"}, "`headersHelper` does not go with"),
        ({"type": "http", "url": "u", "command": "x"}, "`command` does not go with"),
        ({"url": "unix:///run/a.sock"}, "`unix:` URL"),
        ({"command": "x", "sandboxEnabled": True}, "`sandboxEnabled`"),
        ({"command": "x", "dev": {"debug": {"type": "node"}}}, "`dev.debug`"),
        ({"command": "x", "experimental_environment": "remote"}, "`experimental_environment`"),
        ({"command": "x", "env_vars": [{"name": "A", "source": "remote"}]}, "`env_vars`"),
        ({"command": "x", "workingDirectory": "/srv"}, "write `cwd`"),
        ({"command": "x", "env_file": ".env"}, "write `envFile`"),
        ({"command": "x", "disabledTool": ["wipe"]}, "write `disabled"),
        ({"command": "x", "disabledTools": "wipe"}, "not a list"),
        ({"command": "x", "disabledTools": ["wipe*"]}, "is a pattern"),
        ({"command": "x", "disabled": "true"}, "neither true nor false"),
        ({"command": "x", "args": [3.10]}, "put it in quotes"),
        ({"httpUrl": "u", "authProviderType": "google_credentials"}, "`authProviderType`"),
        ({"url": "u", "auth": "chatgpt"}, "`auth` is not supported"),
        ({"url": "u", "oauth": {"tokenParamName": "t"}}, "`oauth.tokenParamName`"),
        ({"url": "u", "oauth": {"clientID_": "c", "calbackPort": 1}}, "`oauth.calbackPort`"),
        ({"url": "u", "oauth": {"grantType": "client_credentials", "clientId": "c", "clientSecret": "s"}}, "`issuer`"),
        ({"type": "http"}, "no `url`"),
        ({"args": []}, "no `command`"),
        ({"command": "x", "Args": ["--read-only"]}, "write `args`"),
        ({"command": "x", "args": "--read-only"}, "not a list"),
        ({"command": "x", "args": ["\0"]}, "not text"),
        ({"command": "x", "env": {"A": ["b"]}}, "not text"),
        ({"command": "x", "timeout": "5"}, "milliseconds"),
        ({"command": "grantgate", "args": ["proxy", "--server-name", "a"]}, "has no server"),
        ("x", "not an object"),
    ],
)
def test_a_bad_entry_is_refused_by_name(read, entry, words):
    with pytest.raises(InputError, match=f"server `a`: .*{words}"):
        read({"a": entry})


def test_a_name_that_a_grant_could_not_hold_is_refused(read):
    with pytest.raises(InputError, match="cannot name a server"):
        read({"a:b": ENTRY})


def test_variables_expand_as_in_claude_code():
    written = ("${SET}", "${UNSET}", "$SET", "${UNSET:-a b}", "${EMPTY:-a}", "x${SET}${SET:-a}", "${NESTED}")
    environ = {"SET": "1", "EMPTY": "", "NESTED": "${SET}"}
    server = StdioServer("a", "${SET}", written, {"${SET}": "${SET}"})
    assert server.expanded(environ) == StdioServer(
        "a", "1", ("1", "${UNSET}", "$SET", "a b", "", "x11", "${SET}"), {"${SET}": "1"}
    )
    assert server.variables() == {"SET", "UNSET", "EMPTY", "NESTED"}
    remote = HttpServer("a", "${SET}", {"h": "${SET}"}).expanded(environ)
    assert (remote.url, remote.headers) == ("1", {"h": "1"})


@pytest.mark.parametrize(
    "launcher",
    [
        "/usr/bin/grantgate proxy",
        "uv run grantgate proxy",
        "python -m mcp_tool_grant_proxy.proxy",
        "python3 /srv/execution/mcp/mcp_tool_grant_proxy/proxy.py",
        "grantgate proxy --server-name=bank -- grantgate proxy",
    ],
)
def test_a_wrapped_entry_comes_without_its_proxy_and_its_identity(read, launcher):
    command, *args = [*launcher.split(), "--server-name", "bank", "--", "bank-server", *ENTRY["args"]]
    assert read({"bank": {"command": command, "args": args, "env": ENTRY["env"] | {"AGENT_SUB": "x"}}}) == {
        "bank": BANK
    }


def test_a_wrapped_entry_keeps_the_name_that_grants_know_it_by(read):
    entry = {"command": "grantgate", "args": ["proxy", "--server-name", "bank", "--", "x"]}
    assert read({"wallet": entry}) == {"bank": StdioServer("bank", "x", alias="wallet")}
    with pytest.raises(InputError, match="also gated as `bank`"):
        read({"wallet": entry, "bank": ENTRY})


def test_a_server_does_not_print_its_secrets():
    assert "s3cret" not in repr([StdioServer("a", "x", ("s3cret",)), HttpServer("a", "u", {"h": "s3cret"})])
