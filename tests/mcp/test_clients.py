"""Each client's file, as its users write it: what is read from it, and what `wrap` makes of it."""

import json
import re
import subprocess
import sys
import tomllib

import pytest

from daemon_runtime import wrap_config
from daemon_runtime.base.errors import InputError
from daemon_runtime.dispatch.wrap import wrap_text
from daemon_runtime.mcp.config import Config, HttpServer, StdioServer, read_config
from daemon_runtime.mcp.environment import server_secrets
from daemon_runtime.mcp.remote.access import OAuthClient
from daemon_runtime.mcp.tool_filter import ToolFilter
from tests.support.host import AGENT, SCRIPTED_SERVER
from tests.support.peers import npm_program
from tests.support.wire import denial_of, text_of

S = {"command": "python3", "args": ["stub.py"]}
STUB = StdioServer("stub", "python3", ("stub.py",))
URL = "http://127.0.0.1:8123/mcp"

VS_CODE = """// For the whole team.
{
	"inputs": [{"id": "api-key", "type": "promptString"}, {"id": "region", "default": "north"},],
	"servers": {
		/* Ours */ "stub": {
			"command": "python3", // not python
			"args": ["${workspaceFolder}/stub.py", "https://example.org/*", "${input:region}",],
			"envFile": "${workspaceFolder}/.env",
			"env": {"KEY": "${input:api-key}", "WHO": "${env:USER}${env:UNSET}", "GONE": null},
		},
		"socket": {"type": "ws", "url": "ws://127.0.0.1:1"} // never used
	}
}
"""
CODEX = """# Mine
model = "o3"

[mcp_servers.stub]  # local
command = "python3"
args = ["stub.py", "${LITERAL}"]
env_vars = ["KEY", { name = "OTHER", source = "local" }]
cwd = "/srv"
startup_timeout_sec = 45
tool_timeout_sec = 90
disabled_tools = ["wipe"]

[mcp_servers.docs]
url = "https://example.org/mcp"
bearer_token_env_var = "KEY"
http_headers = { "X-Region" = "north" }
env_http_headers = { "X-Team" = "TEAM", "X-Absent" = "ABSENT" }

[mcp_servers.stub.env]
MODE = "fast"

[mcp_servers.stub.tools.send]
approval_mode = "prompt"

[mcp_servers.off]
command = "x"
enabled = false

[features]
hooks = true
"""


@pytest.fixture
def save(host):
    def save(content, name="mcp.json"):
        (path := host.folder / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return save


@pytest.fixture
def wrap(host):
    host.grant("tool:stub:*", "tool:docs:*")
    return lambda path: wrap_text(path, AGENT, environ=host.env)


@pytest.mark.parametrize(
    "document",
    [
        {"mcpServers": {"stub": S}, "globalShortcut": ""},
        {"servers": {"stub": S}},
        {"stub": S},
        {"stub": S, "description": "A plugin"},
        {"mcp": {"servers": {"stub": S}}, "editor.tabSize": 2},
        {"customizations": {"vscode": {"mcp": {"servers": {"stub": S}}}}},
        {"mcpServers": {"stub": S | {"type": "local"}, "off": S | {"disabled": True}, "old": {"disabled": True}}},
        {"mcpServers": {"stub": S, "other": S}, "mcp": {"allowed": ["stub"]}},
        {"mcpServers": {"stub": S, "other": S}, "mcp": {"excluded": ["other"]}},
        {"mcpServers": {"stub": S}, "projects": {"/elsewhere": {"mcpServers": {"other": S}}}},
    ],
)
def test_each_layout_is_read_as_a_file_or_a_mapping_and_every_entry_is_wrapped(save, wrap, document):
    assert read_config(save(document)) == read_config(document) == {"stub": STUB}
    text = wrap(save(document))
    assert '"command": "python3"' not in text
    assert json.loads(text).keys() == document.keys()
    assert {name: it.strings() for name, it in read_config(json.loads(text)).items()} == {"stub": STUB.strings()}


def test_the_working_folders_project_overrides_the_users_servers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = {"mcpServers": {"stub": S}, "disabledMcpServers": ["off"]}
    document = {"mcpServers": {"stub": {"command": "x"}, "off": S}, "projects": {str(tmp_path): project}}
    assert read_config(document) == {"stub": STUB}


def test_vs_code(save, wrap, caplog):
    path, project = save(VS_CODE, ".vscode/mcp.json"), save('export A="one ${USER}"\r\nKEY=old\n', ".env").parent
    text = wrap(path)
    assert "server `socket`: the `ws` transport" in caplog.text and '"socket"' not in text
    assert text.startswith(VS_CODE[: VS_CODE.index('\t\t\t"command"')])
    assert "// not python" in text and text.endswith("// never used\n\t}\n}\n")
    wrapped = save(text, ".vscode/wrapped.json")
    assert wrap(wrapped) == text
    for stub in (Config(path).servers["stub"], read_config(wrapped)["stub"]):
        with pytest.raises(InputError, match=r"server `stub`: .*set GRANTGATE_INPUT_API_KEY"):
            stub.expanded({})
        ready = stub.expanded({"GRANTGATE_INPUT_API_KEY": "k", "USER": "ops"})
        assert ready.args == (f"{project}/stub.py", "https://example.org/*", "north")
        assert (ready.env, ready.unset) == ({"A": "one ${USER}", "KEY": "k", "WHO": "ops"}, ("GONE",))
        assert (ready.cwd, stub.secret_files({})) == (str(project), [f"{project}/.env"])


def test_codex(host, save, wrap):
    path, environ = save(CODEX, ".codex/config.toml"), {"KEY": "k", "TEAM": "t", "LITERAL": "no"}
    text = wrap(path)
    for source in (path, save(text, "wrapped.toml")):
        stub, docs = (it.expanded(environ) for it in read_config(source).values())
        assert (stub.args, stub.env, stub.cwd) == (("stub.py", "${LITERAL}"), {"KEY": "k", "MODE": "fast"}, "/srv")
        assert (stub.start_seconds, stub.client_options["timeout"], stub.tools) == (45, 90_000, ToolFilter(("wipe",)))
        assert docs.headers == {"X-Region": "north", "X-Team": "t", "Authorization": "Bearer k"}
    assert wrap(source) == text
    assert text.startswith('# Mine\nmodel = "o3"\n\n[mcp_servers.stub]  # local\n')
    written = tomllib.loads(text)
    assert (written["features"], written["mcp_servers"]["stub"]["tools"]["send"]) == (
        {"hooks": True},
        {"approval_mode": "prompt"},
    )

    path.write_text(text)
    listing = [npm_program("codex"), "mcp", "list", "--json"]
    done = subprocess.run(listing, env=host.env | {"CODEX_HOME": str(path.parent)}, capture_output=True, check=True)
    seen = {it["name"]: (it["enabled"], it["transport"]["command"]) for it in json.loads(done.stdout)}
    assert seen == {"stub": (True, sys.executable), "docs": (True, sys.executable), "off": (False, sys.executable)}


@pytest.mark.parametrize(
    "text",
    [
        'mcp_servers.stub.command = "python3"\nmcp_servers.stub.args = ["stub.py"]\nmcp_servers.stub.cwd = "/"\n',
        '[mcp_servers]\nstub = { cwd = "/", command = "python3", args = ["stub.py"], env = { A = "b" } }\n',
        '[mcp_servers."stub"]\ncommand = "python3"\nenv.A = "b"\nargs = [\n"stub.py",\n]\n[mcp_servers.bad]\n',
    ],
)
def test_each_way_to_write_a_toml_table_is_wrapped(save, wrap, text):
    before, after = Config(save(text, "a.toml")), Config(save(wrap(save(text, "a.toml")), "b.toml"))
    assert after.servers["stub"].strings() == before.servers["stub"].strings()
    assert (after.text.document["mcp_servers"]["stub"]["command"], after.ungated) == (sys.executable, {})


@pytest.mark.parametrize("key", ["url", "httpUrl", "serverUrl"])
def test_each_clients_name_for_a_url(key):
    assert read_config({"mcpServers": {"a": {key: URL}}}) == {"a": HttpServer("a", URL)}


def test_gemini_windsurf_roo_and_plugins_have_their_own_variables_and_units(save):
    def ready(name, entry, **environ):
        return read_config(save({"mcpServers": {"a": entry}}, name))["a"].expanded(environ)

    bare = S | {"env": {"A": "$KEY"}, "cwd": "tools", "includeTools": ["read(path)"], "timeout": 60}
    gemini, project = ready(".gemini/settings.json", bare, KEY="k"), save(" secret\n", "key.txt").parent
    assert (gemini.env, gemini.cwd, gemini.tools.only) == ({"A": "k"}, f"{project}/tools", ("read",))
    assert ready(".mcp.json", S | {"env": {"A": "$KEY"}}, KEY="k").env == {"A": "$KEY"}
    windsurf = {"serverUrl": URL, "headers": {"A": "${env:KEY} ${file:~/key.txt}"}}
    assert ready("mcp_config.json", windsurf, KEY="k", HOME=str(project)).headers == {"A": "k secret"}
    assert ready(".roo/mcp.json", S | {"timeout": 60}).client_options["timeout"] == 60_000
    for name in (".mcp.json", ".claude-plugin/plugin.json"):
        assert ready(name, {"command": "${CLAUDE_PLUGIN_ROOT}/run"}).command == f"{project}/run"


@pytest.mark.parametrize(
    "keys",
    [
        {"oauth": {"clientId": "c", "clientSecret": "${S}", "callbackPort": 81, "scopes": "a b"}},
        {
            "oauth": {"enabled": True, "client_id": "c", "client_secret": "${S}", "callback_port": 81},
            "scopes": ["a", "b"],
        },
        {"auth": {"CLIENT_ID": "c", "CLIENT_SECRET": "${env:S}", "scopes": ["a", "b"], "callbackPort": 81}},
    ],
)
def test_each_clients_oauth_settings_survive_wrapping_with_the_secret_off_the_command_line(host, wrap, keys):
    document = {"mcpServers": {"docs": {"type": "sse", "url": URL, "headersHelper": "print $H", **keys}}}
    wrapped = wrap_config(document, AGENT, environ=host.env)
    assert not re.search(r"\$", " ".join(wrapped["mcpServers"]["docs"]["args"]))
    for docs in (read_config(document)["docs"], read_config(wrapped)["docs"]):
        access, back = docs.expanded({"S": "s", "H": "h"}).access, "http://localhost:81/callback"
        assert access.oauth == OAuthClient(client_id="c", client_secret="s", scopes="a b", redirect_uri=back)
        assert (access.sse, access.headers_helper, docs.variables()) == (True, "print $H", {"S", "H"})


def test_an_entry_that_cannot_be_gated_costs_no_other_and_keeps_its_secrets(save, wrap):
    odd = {"type": "ws", "url": URL, "headers": {"A": "Bearer ${ODD}"}}
    config = Config({"mcpServers": {"odd": odd, "stub": S, "off": S | {"disabled": True, "env": {"A": "${OFF}"}}}})
    assert (list(config.servers), list(config.ungated)) == (["stub"], ["odd"])
    assert server_secrets(config.secret_holders(), {})[0] == {"ODD", "OFF"}
    with pytest.raises(InputError, match="server `docs`: the `ws` transport"):
        wrap(save({"mcpServers": {"docs": odd}}))


def test_a_key_that_no_client_knows_is_named(caplog):
    read_config({"mcpServers": {"a": S | {"priority": 1, "description": "ours", "_note": "", "alwaysAllow": []}}})
    assert caplog.messages == ["grantgate: the MCP config: server `a`: `priority` has no effect here"]


def test_a_wrapped_entry_starts_as_its_keys_say_whichever_client_runs_it(host, save, wrap):
    env_file = save("FROM_FILE=1\nAGENT_SUB=crow\nGRANTGATE_STORE=http://127.0.0.1:9\n", ".env")
    stub = {"command": sys.executable, "args": ["-S", SCRIPTED_SERVER, "server.log"], "cwd": str(env_file.parent)}
    stub |= {"envFile": str(env_file), "disabledTools": ["delete"], "includeTools": ["env", "delete"]}
    entry = json.loads(wrap(save({"mcpServers": {"stub": stub}})))["mcpServers"]["stub"]
    wire = host.wire([entry["command"], *entry["args"]], env_file.parent / "server.log", **entry["env"])
    assert [it["name"] for it in wire.request("tools/list")["result"]["tools"]] == ["env"]
    assert [denial_of(wire.call(it)) for it in ("delete", "Delete ", "send")] == ["switched_off"] * 3
    given = json.loads(text_of(wire.call("env")))
    assert (given["FROM_FILE"], given["AGENT_SUB"], wire.calls_run()) == ("1", AGENT, ["env"])
    assert [it["decision"] for it in host.records()] == ["switched_off"] * 3 + ["granted"]


def test_a_tool_stays_off_however_it_or_the_entry_spells_it():
    tools = ToolFilter(("Wipe-All.",))
    assert [tools.offers(it) for it in ("wipe_all", "wipeAll", "wipe/all", " wipe_all", "wipe")] == [False] * 4 + [True]
