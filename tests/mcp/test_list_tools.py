import json
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.mcp.config import HttpServer, StdioServer
from daemon_runtime.mcp.list_tools import list_tools
from daemon_runtime.policy.calls import ToolInfo
from tests.support.forked import sdk_python
from tests.support.host import SDK_SERVER
from tests.support.peers import PATH, npm_program
from tests.support.postgres import free_port
from tests.support.wire import eventually

ENVIRON = {"PATH": PATH}
# Answers `tools/list` with the pages in its arguments, byte for byte but for `$NAME`.
PAGED = r"""
import json, os, sys
print("Starting", flush=True)
pages = iter(sys.argv[1:])
for request in map(json.loads, sys.stdin):
    answer = '"error":{"code":-32601,"message":"no"}'
    if request["method"] == "initialize":
        answer = '"result":{"protocolVersion":"2025-06-18","capabilities":{},"serverInfo":{"name":"p","version":"1"}}'
    elif request["method"] == "tools/list" and (page := next(pages, None)):
        answer = '"result":' + os.path.expandvars(page)
    if "id" in request:
        print('{"jsonrpc":"2.0","id":%s,%s}' % (json.dumps(request["id"]), answer), flush=True)
"""


def python(name, code, *arguments, **env):
    return StdioServer(name, sys.executable, ("-S", "-c", code, *arguments), env)


def tools_of(server, environ=ENVIRON, **options):
    return list_tools({server.name: server}, environ, **options)[server.name]


def digests(definitions):
    return {definition["name"]: ToolInfo.from_definition(definition).digest for definition in definitions}


def test_follows_pages_and_keeps_definitions_as_sent(capfd):
    first = '{"name":"a","inputSchema":{"type":"object","step":1.50,"max":9007199254740993},"annotations":{"x":null}}'
    second = '{"name":"b.c","vendor":[0.1],"inputSchema":{"type":"object"}}'
    pages = [f'{{"tools":[{first}],"nextCursor":""}}', '{"tools":[],"nextCursor":"2"}', f'{{"tools":[{second}]}}']
    sent = f"[{first},{second}]"
    listed = tools_of(python("paged", PAGED, *pages))
    assert listed == json.loads(sent)
    assert digests(listed) == digests(exact_json.decode(sent))
    assert capfd.readouterr().err == ""


def test_digests_agree_with_the_wire_for_a_node_server(host):
    command = [npm_program("mcp-server-everything"), "stdio"]
    wire = host.wire(command)
    # It lists some tools only to a client with these.
    wire.initialize(sampling={}, elicitation={"form": {}, "url": {}}, roots={})
    sent = exact_json.decode(exact_json.encode(wire.request("tools/list")["result"]["tools"]))
    assert "trigger-sampling-request" in [tool["name"] for tool in sent]
    assert digests(tools_of(StdioServer("all", command[0], ("stdio",)))) == digests(sent) != {}


def test_store_credentials_reach_only_the_server_that_names_them():
    page = '{"tools":[{"name":"$NEOTOMA_BEARER_TOKEN $OTHER","inputSchema":{"type":"object"}}]}'
    servers = {
        "plain": python("plain", PAGED, page),
        "trusted": python("trusted", PAGED, page, NEOTOMA_BEARER_TOKEN="${NEOTOMA_BEARER_TOKEN}"),
    }
    listed = list_tools(servers, ENVIRON | {"NEOTOMA_BEARER_TOKEN": "the-token", "OTHER": "other"})
    assert listed["plain"][0]["name"] == "$NEOTOMA_BEARER_TOKEN other"
    assert listed["trusted"][0]["name"] == "the-token other"


def test_each_failure_is_its_own_servers():
    servers = [
        StdioServer("absent", "/no/such/program"),
        python("crashes", "import sys; sys.exit('no database')"),
        python("broken", PAGED, '{"tools":7}'),
        python("toolless", PAGED),
    ]
    listed = list_tools({server.name: server for server in servers}, ENVIRON)
    assert listed.pop("toolless") == []
    assert all(isinstance(error, GrantgateError) for error in listed.values())
    assert "No such file" in str(listed["absent"])
    assert "no database" in str(listed["crashes"])
    assert "no list of tools" in str(listed["broken"])


def test_a_silent_server_times_out_and_is_ended():
    before = set(psutil.Process().children())
    error = tools_of(python("silent", "import sys; sys.stdin.read()"), timeout=0.3)
    assert "within 0.3 s" in str(error)
    assert set(psutil.Process().children()) <= before


def test_a_server_of_the_sdk_over_stdio_and_http():
    port = free_port()
    code = f"from sdk_server import app; app.run('streamable-http', host='127.0.0.1', port={port})"

    def listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    program, *arguments = sdk_python(SDK_SERVER)
    servers = {
        "stdio": StdioServer("stdio", program, tuple(arguments)),
        "http": HttpServer("http", "http://127.0.0.1:${PORT}/mcp"),
    }
    with subprocess.Popen(sdk_python("-c", code), cwd=Path(SDK_SERVER).parent) as process:
        try:
            eventually(listening)
            listed = list_tools(servers, ENVIRON | {"PORT": str(port)})
        finally:
            process.kill()
    assert [tool["name"] for tool in listed["http"]] == ["send", "balance", "wipe"]
    assert listed["http"] == listed["stdio"]


def test_no_server_inherits_the_models_key_or_another_servers_secret():
    page = '{"tools":[{"name":"$ANTHROPIC_API_KEY $BANK_KEY $KEY $EDITOR","inputSchema":{"type":"object"}}]}'
    servers = {"notes": python("notes", PAGED, page), "bank": python("bank", PAGED, page, KEY="${BANK_KEY}")}
    environ = ENVIRON | {"ANTHROPIC_API_KEY": "the-models-key", "BANK_KEY": "the-banks-key", "EDITOR": "ed"}
    seen = {name: list_tools(servers, environ, only=[name])[name][0]["name"] for name in servers}
    assert seen == {
        "notes": "$ANTHROPIC_API_KEY $BANK_KEY $KEY ed",
        "bank": "$ANTHROPIC_API_KEY $BANK_KEY the-banks-key ed",
    }
