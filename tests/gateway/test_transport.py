"""Streamable HTTP, said raw. One gateway serves all of these tests, each under a run of its own."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from mcp_tool_grant_proxy.framing import MOST_BYTES
from tests.gateway.support import calls_run, events, gateway, prompts, reached_server
from tests.support.host import Host
from tests.support.wire import call_message, denial_of, eventually, text_of

eras = pytest.mark.parametrize("agent", ["session", "stateless"], indirect=True)
in_session = pytest.mark.parametrize("agent", ["session"], indirect=True)
stateless = pytest.mark.parametrize("agent", ["stateless"], indirect=True)
ANSWER = '{"jsonrpc":"2.0","id":$ID,"result":{"content":[]}}'


@pytest.fixture(scope="module")
def running(tmp_path_factory, operator):
    host = Host(tmp_path_factory.mktemp("gateway"))
    tools = [f"tool:bank:{name}" for name in ("echo", "hold", "release", "raw", "exit", "ask")]
    capped = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 100}}
    host.grant(*tools, capped, {"op": "tool:bank:pay", "consent": "always"})
    operator.mint(host)
    with gateway(host) as running:
        yield running
    host.close()


@pytest.fixture
def host(running):
    return running.host


@pytest.fixture
def agent(running, request):
    (running.host.folder / "server.log").write_bytes(b"")
    agent = running.agent(run_id=request.node.name)
    if request.param == "session":
        agent.initialize()
    yield agent
    agent.request("DELETE", "/run")


@pytest.fixture
def pool():
    with ThreadPoolExecutor(20) as pool:
        yield pool


def records(agent):
    return [(it["tool_name"], it["decision"], it.get("outcome")) for it in agent.request("GET", "/run").json()["calls"]]


def notice(method, **params):
    return json.dumps({"jsonrpc": "2.0", "method": f"notifications/{method}", "params": params})


@eras
def test_calls_are_gated_and_keep_their_ids_and_digits(host, agent):
    for id in (0, "", 1, "1", 2**70):
        answer = agent.call("send", {"amount_sats": 100}, id=id)
        assert (answer["id"], type(answer["id"]), denial_of(answer)) == (id, type(id), None)
    assert denial_of(agent.call("send", {"amount_sats": 101})) == "constraint"
    assert denial_of(agent.call("delete")) == "not_granted"
    assert calls_run(host) == ["send"] * 5
    odd = '"result":{"n":0.123456789012345678901,"cut":"\\ud83d"}'
    assert odd in agent.post(call_message(1, "raw", {"lines": ['{"jsonrpc":"2.0","id":$ID,' + odd + "}"]})).text
    large = "é€🙂" * 600_000
    assert json.loads(text_of(agent.call("echo", {"text": large})))["params"]["arguments"]["text"] == large


@eras
def test_many_calls_in_flight_get_their_own_answers(host, agent, pool):
    # Without a session, clients cannot know which ids the others use.
    ids = list(range(10)) if "mcp-session-id" in agent.headers else [1] * 10
    held = [pool.submit(agent.call, "hold", id=id) for id in ids]
    eventually(lambda: len(calls_run(host)) == 10)
    assert text_of(agent.call("release")) == "done"
    assert [(it.result()["id"], text_of(it.result())) for it in held] == [(id, "released") for id in ids]


@in_session
def test_a_twin_id_is_refused_and_the_first_request_lives(host, agent, pool):
    first = pool.submit(agent.call, "hold", id=7)
    eventually(lambda: calls_run(host))
    assert "still open" in agent.call("echo", id=7)["error"]["message"]
    agent.call("release")
    assert text_of(first.result()) == "released"


@in_session
def test_a_batch_is_gated_part_by_part(host, agent):
    nameless = {key: value for key, value in call_message(0, "echo").items() if key != "id"}
    answers = agent.post([call_message(1, "echo"), call_message(2, "delete"), nameless]).json()
    assert sorted((it["id"], denial_of(it)) for it in answers) == [(1, None), (2, "not_granted")]
    assert calls_run(host) == ["echo"]
    assert [it[1] for it in records(agent)] == ["granted", "not_granted", "malformed"]
    assert agent.post([call_message(id, "echo") for id in range(1001)]).status_code == 400


@eras
def test_logs_come_on_the_requests_stream_before_its_answer(agent):
    with agent.stream(call_message(5, "raw", {"lines": [notice("message", data="hi"), ANSWER]})) as response:
        assert [it.get("method", it.get("id")) for it in events(response)] == ["notifications/message", 5]
    plain = agent.post(call_message(6, "raw", {"lines": [notice("message"), ANSWER]}), {"accept": "application/json"})
    assert plain.json()["id"] == 6


@in_session
def test_what_the_server_says_unasked_waits_for_the_listening_stream(agent):
    agent.call("raw", {"lines": [ANSWER, '{"jsonrpc":"2.0","id":"s1","method":"ping"}']})
    with agent.listen() as response:
        heard = events(response)
        assert next(heard)["id"] == "s1"
        agent.call("raw", {"lines": [notice("tools/list_changed"), ANSWER]})
        assert next(heard)["method"] == "notifications/tools/list_changed"
        assert agent.http.delete(agent.path, headers=agent.headers).status_code == 200
        assert list(heard) == []
    assert agent.post(call_message(1, "echo")).status_code == 404


@eras
def test_a_prompt_reports_progress_and_holds_only_its_own_call(host, agent):
    with agent.stream(call_message(1, "pay", _meta={"progressToken": 1})) as response:
        heard = events(response)
        assert next(heard)["params"]["progressToken"] == 1
        assert not denial_of(agent.call("echo"))
        host.run("consent", "decide", prompts(host)[0].consent_id, "allow")
        assert list(heard)[-1]["id"] == 1
    assert calls_run(host) == ["echo", "pay"]


@eras
def test_a_client_that_leaves_withdraws_its_prompt(host, agent):
    with agent.abandoned(call_message(1, "pay")):
        eventually(lambda: prompts(host))
    assert eventually(lambda: [it for it in records(agent) if it[2]]) == [("pay", "consent_withdrawn", "cancelled")]
    assert (prompts(host), calls_run(host)) == ([], [])


@stateless
def test_closing_a_stateless_request_cancels_it(host, agent):
    with agent.abandoned(call_message(1, "hold")):
        eventually(lambda: calls_run(host))
    eventually(lambda: reached_server(host)[-1]["method"] == "notifications/cancelled")
    # The server answers the cancelled call all the same, and that must not pass for the answer to this one.
    assert text_of(agent.call("release", id=1)) == "done"
    assert records(agent)[0] == ("hold", "granted", "cancelled")


@in_session
def test_in_a_session_only_a_notification_cancels(host, agent, pool):
    with agent.abandoned(call_message(1, "hold")):
        eventually(lambda: calls_run(host))
    second = pool.submit(agent.call, "hold", id=2)
    eventually(lambda: len(calls_run(host)) == 2)
    assert agent.post(json.loads(notice("cancelled", requestId=2))).status_code == 202
    assert "cancelled" in second.result()["error"]["message"]
    agent.call("release")
    assert [it[2] for it in records(agent)[:2]] == ["ok", "cancelled"]


@eras
def test_a_server_that_exits_fails_its_call_and_its_session(running, agent):
    assert "outcome is unknown" in agent.call("exit")["error"]["message"]
    assert records(agent) == [("exit", "granted", "unknown")]
    eventually(lambda: not agent.post(call_message(1, "echo")).is_server_error)
    assert agent.post(call_message(1, "echo")).status_code == (404 if "mcp-session-id" in agent.headers else 200)


@stateless
def test_headers_that_differ_from_the_body_are_refused(host, agent):
    for header in ({"mcp-name": "send"}, {"mcp-method": "ping"}, {"mcp-protocol-version": "2025-11-25"}):
        response = agent.post(call_message(3, "echo"), header)
        assert (response.status_code, response.json()["id"], response.json()["error"]["code"]) == (400, 3, -32020)
    assert reached_server(host) == []
    assert agent.post(call_message(3, "echo"), {"mcp-name": "=?base64?ZWNobw==?="}).status_code == 200
    assert agent.http.get(agent.path, headers=agent.headers).status_code == 405


@in_session
def test_bad_requests_get_a_clear_status_and_the_session_lives(host, agent):
    def post(content, **headers):
        headers = agent.headers | {"content-type": "application/json"} | headers
        return agent.http.post(agent.path, content=content, headers={k: v for k, v in headers.items() if v})

    call = json.dumps(call_message(1, "echo"))
    for body in (b"", b"{", b"\xff", b"42", b"[]", b"[1]", b"{}", b"[" * 5000, call.replace("1", "null"), call + call):
        response = post(body)
        assert (response.status_code, "grantgate: " in response.json()["error"]["message"]) == (400, True), body
    assert post(call, **{"content-type": "text/plain"}).status_code == 415
    assert post(call, accept="text/html").status_code == 406
    assert post(call, **{"mcp-session-id": None}).status_code == 400
    assert post(call, **{"mcp-protocol-version": "latest"}).status_code == 400
    assert post(b" " * (1 << 20) for _ in range((MOST_BYTES >> 20) + 1)).status_code == 413
    assert calls_run(host) == []
    assert post(json.dumps(call_message(1, "echo"), indent=2).replace("\n", "\r\n")).status_code == 200
    assert calls_run(host) == ["echo"]
