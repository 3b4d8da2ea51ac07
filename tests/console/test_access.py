"""Who gets in. These tests change nothing that another sees, and so share one server."""

import re
from contextlib import closing
from urllib.parse import quote

import pytest

from mcp_gateway.api import consent, session
from mcp_gateway.app import API_ROUTES
from tests.console.calls import agent_path
from tests.support import keys
from tests.support.host import AGENT, Host
from tests.support.serving import serving

HERON = agent_path()


def requests_to(routes):
    """One for each route and method, about an agent that exists."""
    paths = ((route, re.sub(r"{.*?}", "0", route.path.replace("{agent_id:path}", quote(AGENT)))) for route in routes)
    return [(method, path) for route, path in paths for method in sorted(route.methods - {"HEAD"})]


OPERATOR_ROUTES = requests_to([*consent.ROUTES, *session.ROUTES])
ADMIN_ROUTES = [request for request in requests_to(API_ROUTES) if request not in OPERATOR_ROUTES]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with closing(Host(tmp_path_factory.mktemp("access"))) as host:
        yield host


@pytest.fixture(scope="module")
def server(host):
    with serving(host, "--public-url", "HTTPS://Gate.Example.org:443/") as server:
        yield server


@pytest.fixture(scope="module")
def run_token(host):
    host.grant("tool:bank:*")
    with keys.Operator() as signer:
        signer.mint(host)
    return keys.run_token(host, operator="ops")


@pytest.mark.parametrize(("method", "path"), [*ADMIN_ROUTES, *OPERATOR_ROUTES, ("GET", "/metrics")])
def test_every_route_needs_an_operators_token(server, run_token, method, path):
    client, token = server.client(None), server.token("lead", admin=True)
    for value in ("", "Bearer", "Bearer gg_token_wrong", f"Bearer {run_token}", f"Basic {token}"):
        response = client.request(method, path, headers={"Authorization": value, "Cookie": f"token={token}"})
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


@pytest.mark.parametrize(("method", "path"), ADMIN_ROUTES)
def test_admin_routes_refuse_all_but_an_admin_of_that_agent(server, method, path):
    plain = server.client("plain")
    for tried in (path, path.replace(quote(AGENT), "*")):
        assert plain.request(method, tried).status_code == 403
    if quote(AGENT) in path:
        assert server.client("other", admin="wren*").request(method, path).status_code == 403
    with server.client("own", admin="heron@*").stream(method, path) as response:
        assert response.status_code in (200, 400, 404)


@pytest.mark.parametrize("path", ["/", "/health", "/consent", f"{HERON}/mcp/servers/bank"])
def test_a_host_name_that_is_not_ours_is_refused(server, path):
    client = server.client(admin=True)
    for name in ("other.example.org", "localhost.example.org:80", "127.0.0.1.example.org", "x@localhost", "[::1"):
        response = client.get(path, headers={"Host": name})
        assert response.status_code == 403
        assert "--public-url" in response.json()["error"]


def test_our_own_names_and_bare_addresses_are_served(server):
    client = server.client()
    for name in ("localhost:1", "[::1]:8787", "192.0.2.7", "GATE.example.org"):
        assert client.get("/consent", headers={"Host": name}).status_code == 200
    for origin in (server.url, "https://gate.example.org"):
        assert client.get("/consent", headers={"Origin": origin}).status_code == 200
    assert server.link.startswith("https://gate.example.org/#sign-in=")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example.org"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_request_from_another_site_is_refused_even_with_a_token(server, headers):
    client = server.client(admin=True)
    row = {"operator": "*", "tool": "*", "effect": "pre_approve"}
    for method in ("POST", "OPTIONS"):
        response = client.request(method, f"{HERON}/mcp/acl", json=row, headers=headers)
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers
    assert client.get(f"{HERON}/mcp/acl").json() == {"rows": []}


def test_the_page_opens_from_a_link_elsewhere_and_cannot_be_framed(server):
    response = server.client(None).get("/", headers={"Sec-Fetch-Site": "cross-site"})
    assert response.status_code == 200
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]


def test_a_link_signs_in_once(host, server):
    server.token("lead")
    client = server.client(None)
    link = host.run("operator", "link", "lead", "--url", server.url).stdout.strip()
    code = {"Authorization": f"Bearer {link.partition('=')[2]}"}
    signed = {"Authorization": f"Bearer {client.post('/session', headers=code).json()['token']}"}
    assert client.post("/session", headers=code).status_code == 401
    assert client.get("/session", headers=signed).json() == {"name": "lead", "admin_of": []}
    assert client.delete("/session", headers=signed).status_code == 204
    assert client.get("/session", headers=signed).status_code == 401


@pytest.mark.parametrize(
    ("path", "body", "status", "remedy"),
    [
        ("mcp/consent/0", b'{"decision": "yes"}', 400, "use allow, allow_for_session"),
        ("mcp/consent/0", b'{"decision": true}', 400, "a JSON object with decision"),
        ("mcp/consent/0", b"\xff", 400, "a JSON object with decision"),
        ("mcp/consent/0", b"[" * 60_000, 400, "a JSON object with decision"),
        ("mcp/consent/0", b" " * 70_000, 413, "at most 65536 bytes"),
        ("mcp/consent/%00", b'\xef\xbb\xbf{"decision": "Allow"}', 404, "no such prompt"),
        ("mcp/acl", b'{"operator": "*", "tool": "x", "effect": "block"}', 400, "use deny"),
        ("status", b'{"status": "paused"}', 400, "status"),
        ("mcp/audit?operater=ops", None, 400, "operater"),
        ("mcp/audit?since=soon", None, 400, "2027-01-31"),
        ("mcp/audit?limit=0", None, 400, "limit"),
        ("mcp/audit?cursor=é", None, 400, "next_cursor"),
        ("mcp/audit?operator=%00", None, 400, "NUL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_a_remedy(server, path, body, status, remedy):
    response = server.client(admin=True).request("POST" if body else "GET", f"/agents/{AGENT}/{path}", content=body)
    assert response.status_code == status
    assert remedy in response.json()["error"]


def test_a_subject_that_spells_another_route_reaches_its_own(server):
    client = server.client("lead", admin=True)
    for subject in ("a/mcp/servers/x", "a/mcp/acl"):
        assert client.get(f"{agent_path(subject)}/mcp/acl").json()["rows"] == []
        assert client.get(f"{agent_path(subject)}/mcp/audit").json()["records"] == []
