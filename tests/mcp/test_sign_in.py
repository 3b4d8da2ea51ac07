"""OAuth against oidc-provider, for a server on the official SDK."""

import json
import re
import subprocess
import time
from pathlib import Path

import httpx
import pytest
from joserfc.jwk import ECKey

from daemon_runtime.admin.home.backup import is_backed_up
from daemon_runtime.dispatch.wrap import wrap_config
from daemon_runtime.mcp.config import read_config
from daemon_runtime.mcp.list_tools import list_tools
from tests.dispatch.support import Bench
from tests.gateway.support import gateway
from tests.mcp.protected_server import Bank, serving
from tests.support.host import AGENT
from tests.support.keys import Operator
from tests.support.peers import GRANTGATE, ROOT, missing, need
from tests.support.scripted_api import use
from tests.support.wire import eventually, text_of

KEY = ECKey.generate_key("P-256")
PAID = "paid with [redacted]"
SECRET = "the-robots-own-secret"


@pytest.fixture(scope="module")
def issuer():
    if not (ROOT / "tests/peers/node_modules/oidc-provider").exists():
        missing("oidc-provider")
    command = [
        need("node"),
        Path(__file__).with_name("authorization_server.mjs"),
        json.dumps(KEY.as_dict(private=False)),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()
        process.terminate()


@pytest.fixture
def bank(issuer):
    with serving((bank := Bank(issuer)).app):
        bank.before = len(tell(bank, "lifetime", 3600))
        yield bank


def tell(bank, what, value=""):
    return httpx.get(f"{bank.issuer}/{what}", params={"value": value}, trust_env=False, timeout=60).json()


def issued(bank):
    return tell(bank, "issued")[bank.before :]


def write(host, bank, **keys):
    (path := host.folder / "servers.json").write_text(json.dumps({"mcpServers": {"bank": {"url": bank.url, **keys}}}))
    return path


def robot(bank, **keys):
    return {"grantType": "client_credentials", "issuer": bank.issuer, "clientId": "robot", "scopes": ["bank"], **keys}


def start_proxy(host, config):
    entry = wrap_config(config, AGENT, environ=host.env)["mcpServers"]["bank"]
    return host.wire([entry["command"], *entry["args"]], **entry["env"])


def log_in(host, config, *options):
    """Plays the person: fills in the provider's two forms, and follows it back to the command."""
    login = host.wire([GRANTGATE, "login", "bank", "--mcp-config", config, *options], BROWSER="true")
    eventually(lambda: "\n" in login.stderr, 100)
    with httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as browser:
        page = browser.get(re.search(r"http://\S+", login.stderr)[0])
        while form := re.search(r'action="([^"]+)".*?name="prompt" value="(\w+)"', page.text, re.DOTALL):
            page = browser.post(form[1], data={"prompt": form[2], "login": "ops", "password": "any"})
    assert login.close() == 0, login.stderr
    return login.stderr


def test_a_person_signs_in_once_for_all_proxies_until_that_is_revoked(host, bank):
    host.grant("tool:bank:pay")
    config = write(host, bank)
    command = f"run `grantgate login bank --mcp-config {config}`"
    first, second = start_proxy(host, config), start_proxy(host, config)
    for said in (first.initialize()["error"]["message"], list_tools(read_config(config), host.env)["bank"]):
        assert f"server `bank` needs sign-in (HTTP 401); {command}" in str(said)

    tell(bank, "lifetime", 2)
    printed = log_in(host, config)
    tell(bank, "lifetime", 3600)
    [shared] = (host.home.path / "oauth").glob("*.json")
    eventually(lambda: time.time() > json.loads(shared.read_text())["renew_at"])
    # Both find the token stale. Were each to use the refresh token, the provider would end the sign-in.
    opening = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "wire", "version": "1"}}
    for wire in (first, second):
        wire.send({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": opening})
        wire.send({"jsonrpc": "2.0", "method": "notifications/initialized"})
    assert [text_of(wire.call("pay")) for wire in (first, second)] == [PAID] * 2
    assert issued(bank) == ["authorization_code", "refresh_token"]

    tell(bank, "revoke-token", bank.paid_with[-1])
    assert "now renewed; send it again" in first.call("pay")["error"]["message"]
    assert len(bank.paid_with) == 2
    assert [text_of(wire.call("pay")) for wire in (second, first)] == [PAID] * 2
    assert issued(bank).count("refresh_token") == 2
    assert host.json("pin", "--mcp-config", config)[0]["tools"] == 1

    tell(bank, "revoke-sign-in", bank.paid_with[-1])
    for wire in (first, second):
        assert f"needs sign-in, since its last one has ended; {command}" in json.dumps(wire.call("pay"))
    assert "for bank admin" in log_in(host, config, "--scope", "admin")
    assert text_of(first.call("pay")) == PAID

    assert len(bank.paid_with) == 5
    kept = [path for path in host.home.path.rglob("*") if path.is_file()]
    seen = printed + first.stderr + second.stderr + json.dumps(host.records())
    seen += "".join(path.read_text("latin-1") for path in kept if path.parent != shared.parent)
    assert not [token for token in bank.paid_with if token in seen]
    assert not is_backed_up(shared.relative_to(host.home.path))
    assert {path.stat().st_mode & 0o077 for path in shared.parent.iterdir()} == {0}

    assert "revoked" in host.run("login", "bank", "--mcp-config", config, "--logout").stderr
    assert "needs sign-in" in json.dumps(first.call("pay"))


def test_a_registered_client_signs_in_where_its_entry_says(host, bank):
    metadata = f"{bank.issuer}/.well-known/openid-configuration"
    oauth = {"clientId": "desk", "redirectUri": "http://127.0.0.1:0/callback", "scopes": "bank"}
    for config in (write(host, bank, oauth=oauth | more) for more in ({}, {"authServerMetadataUrl": metadata})):
        assert f"Signed in to `bank` at {bank.issuer}" in log_in(host, config)
        assert [it["name"] for it in list_tools(read_config(config), host.env)["bank"]] == ["pay"]


def test_client_credentials_need_nobody_and_outlast_a_revoked_token(host, bank):
    def listed(**keys):
        return list_tools(read_config(write(host, bank, oauth=robot(bank, **keys))), host.env)["bank"]

    host.grant("tool:bank:pay")
    wire = start_proxy(host, write(host, bank, oauth=robot(bank, clientSecret=SECRET)))
    wire.initialize()
    assert text_of(wire.call("pay")) == PAID
    tell(bank, "revoke-token", bank.paid_with[-1])
    assert wire.request("tools/list")["result"]["tools"]
    assert text_of(wire.call("pay")) == PAID
    assert (issued(bank), len(set(bank.paid_with))) == (["client_credentials"] * 2, 2)

    refusal = str(listed(clientSecret="not-the-secret"))
    assert "invalid_client" in refusal and "not-the-secret" not in refusal
    (key := host.folder / "key.pem").write_bytes(KEY.as_pem(private=True))
    assert listed(clientId="signer", privateKeyFile=str(key))[0]["name"] == "pay"


def test_a_dispatched_agent_uses_the_token_and_sees_neither_it_nor_the_secret(host, bank):
    host.grant("tool:bank:pay", "builtin:Bash")
    bench = Bench(host)
    bench.servers(bank={"url": bank.url, "oauth": robot(bank, clientSecret="${ROBOT}")})
    look = use("Bash", command=f"env; cat {host.home.path}/oauth/*.json")
    bench.run(use("mcp__bank__pay"), look, environ=bench.env | {"ROBOT": SECRET})
    paid, seen = (it.text for it in bench.api.results())
    assert PAID in paid and SECRET not in seen and bank.paid_with[0] not in paid + seen


def test_the_gateway_signs_in_for_its_agents_and_keeps_to_an_entrys_tools(host, bank):
    host.grant("tool:bank:*")
    with Operator() as operator:
        operator.mint(host, AGENT)
    entry = {"url": bank.url, "oauth": robot(bank, clientSecret="${ROBOT}"), "disabledTools": ["wipe"]}
    with gateway(host, {"bank": entry}, ROBOT=SECRET) as running:
        (agent := running.agent()).initialize()
        assert text_of(agent.call("pay")) == PAID
        assert "switches this tool off" in text_of(agent.call("wipe"))
