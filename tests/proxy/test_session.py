"""The protocol core by itself, with the test playing both peers."""

import contextlib
import json
from decimal import Decimal

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from daemon_runtime import Gate
from daemon_runtime.base import exact_json
from daemon_runtime.consent.broker import Broker
from mcp_tool_grant_proxy.framing import LineSplitter, Oversize
from mcp_tool_grant_proxy.session import Session
from tests.support.host import AGENT, OPERATOR
from tests.support.scripted_server import tool
from tests.support.wire import call_message, denial_of, eventually

CAPPED = {"op": "tool:bank:send", "param_constraints": {"max_amount": 100}}
ASKING = {"op": "tool:bank:send", "consent": "always"}


class Peers:
    def __init__(self, host, gate=None, **env):
        self.host = host
        self.client_got, self.server_got = [], []
        self.session = Session(gate or host.gate(**env), "bank", self.client_got.append, self.server_got.append, print)

    def client(self, message):
        self.session.from_client(json.dumps(message).encode() + b"\n")

    def server(self, **message):
        self.session.from_server(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def _take(self, lines):
        taken = [json.loads(line) for line in lines]
        lines.clear()
        return taken

    def to_client(self):
        return self._take(self.client_got)

    def to_server(self):
        return self._take(self.server_got)

    def ask(self, method, result, **params):
        self.client({"jsonrpc": "2.0", "id": "asked", "method": method, "params": params})
        self.server(id="asked", result=result)
        self.server_got.clear()
        return self.to_client()[-1]["result"]

    def listed(self):
        self.ask("tools/list", {"tools": [tool("send", "amount"), tool("wipe")]})
        return self

    def prompts(self):
        with contextlib.closing(Broker.open(self.host.location)) as broker:
            return broker.pending()

    def answer(self, choice):
        [prompt] = self.prompts()
        with contextlib.closing(Broker.open(self.host.location)) as broker:
            broker.answer(prompt.consent_id, choice, OPERATOR)
        self.session.tick()
        return prompt


def split(chunks, most_bytes):
    splitter = LineSplitter(most_bytes)
    return [line for chunk in chunks for line in splitter.feed(chunk)] + splitter.finish()


@given(st.lists(st.text("a\r\né", max_size=12).map(str.encode)), st.integers(1, 30))
def test_framing_is_independent_of_chunking(chunks, most_bytes):
    whole = b"".join(chunks)
    lines = split([whole], most_bytes)
    assert lines == split(chunks, most_bytes) == split([bytes([byte]) for byte in whole], most_bytes)
    expected = [line + b"\n" for line in whole.removesuffix(b"\n").split(b"\n")] if whole else []
    assert [None if isinstance(line, Oversize) else line for line in lines] == [
        line if len(line) <= most_bytes else None for line in expected
    ]


numbers = st.integers(-200, 200).map(str) | st.from_regex(
    r"-?(0|[1-9][0-9]{0,22})(\.[0-9]{1,22})?([eE]-?[0-9]{1,2})?", fullmatch=True
)
keys = st.sampled_from(['"amount"', r'"\u0061mount"', '"memo"']) | st.text(max_size=3).map(json.dumps)
space = st.sampled_from(["", " ", "\r", "\t"])


def objects(values):
    return st.lists(st.builds("{}{}:{}".format, keys, space, values), max_size=4).map(
        lambda it: "{" + ",".join(it) + "}"
    )


texts = st.recursive(numbers | st.text().map(json.dumps) | st.just("null"), objects, max_leaves=4)


def test_what_is_forwarded_parses_to_what_was_checked(host):
    host.grant(CAPPED)
    peers = Peers(host).listed()
    digests = []

    @given(objects(numbers | texts))
    @example('{"amount":1e9,\r"amount":5}')
    def check(arguments):
        line = '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"send","arguments":%s}}\n'
        peers.session.from_client((line % arguments).encode())
        if peers.server_got:
            forwarded = peers.server_got.pop()
            assert forwarded.count(b"\n") == 1
            assert b"\r" not in forwarded
            sent = json.loads(forwarded, parse_float=Decimal, object_pairs_hook=no_duplicates)["params"]["arguments"]
            assert sent == json.loads(arguments, parse_float=Decimal)
            assert 0 <= sent["amount"] <= 100
            digests.append(exact_json.digest(sent))
            peers.server(id=1, result={})

    def no_duplicates(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    check()
    assert len(digests) > 3
    assert digests == [record["args_digest"] for record in host.records() if record["result"] == "allowed"]


junk = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from(["2.0", "send", "consent_request", "x"]),
    lambda it: (
        st.lists(it, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                [
                    "name",
                    "arguments",
                    "_meta",
                    "progressToken",
                    "requestId",
                    "tools",
                    "uri",
                    "ref",
                    "capabilities",
                    "notifications",
                    "inputResponses",
                    "progress",
                ]
            ),
            it,
        )
    ),
    max_leaves=6,
)
methods = st.sampled_from(
    [
        *("tools/call", "tools/list", "initialize", "subscriptions/listen", "resources/read", "completion/complete"),
        *("roots/list", "notifications/cancelled", "notifications/progress", "notifications/resources/updated"),
        "notifications/subscriptions/acknowledged",
    ]
)
message = st.fixed_dictionaries(
    {"jsonrpc": st.just("2.0")},
    optional={"id": st.integers(0, 1) | junk, "method": methods | junk, "params": junk, "result": junk, "error": junk},
)


def test_no_conversation_breaks_the_session(host):
    host.grant("tool:bank:x")
    gate = host.gate()

    @given(st.lists(st.tuples(st.booleans(), message | st.lists(message, max_size=2)), max_size=8))
    def check(conversation):
        client_got, server_got = [], []
        session = Session(gate, "bank", client_got.append, server_got.append, len)
        for from_client, value in conversation:
            (session.from_client if from_client else session.from_server)(json.dumps(value).encode() + b"\n")
        session.close("over")
        assert all(line.endswith(b"\n") and json.loads(line) for line in client_got)
        assert all(
            it["params"]["name"] == "x" for it in map(json.loads, server_got) if it.get("method") == "tools/call"
        )

    check()


def test_a_filtered_page_keeps_all_else(host):
    host.grant(CAPPED)
    peers = Peers(host)
    send = tool("send", outputSchema={"type": "object"}, _meta={"a": 1}, future=[1])
    more = {"nextCursor": "", "resultType": "complete", "future": 1}
    page = peers.ask("tools/list", {"tools": [tool("wipe"), send, 5], "ttlMs": 60000, "cacheScope": "public", **more})
    assert page == {"tools": [send], "ttlMs": 0, "cacheScope": "private", **more}
    assert peers.ask("tools/list", {"tools": [tool("wipe")], "nextCursor": "n"}) == {"tools": [], "nextCursor": "n"}


def test_a_permissive_agents_list_passes_untouched(host):
    page = {"tools": [tool("wipe")], "ttlMs": 60000, "cacheScope": "public"}
    assert Peers(host).ask("tools/list", page) == page


def test_our_own_listing_follows_pages_and_starts_over_on_a_change(host):
    host.grant(CAPPED)
    peers = Peers(host)
    peers.client(call_message(1, "send", {"amount": 1}))
    peers.server(id=peers.to_server()[0]["id"], result={"tools": [tool("send", "amount")], "nextCursor": ""})
    [second] = peers.to_server()
    assert second["params"] == {"cursor": ""}
    peers.server(method="notifications/tools/list_changed")
    peers.server(id=second["id"], result={"tools": []})
    peers.server(id=peers.to_server()[0]["id"], result={"tools": [tool("send", "sats")]})
    assert (denial_of(peers.to_client()[-1]), peers.to_server()) == ("constraint", [])


@pytest.mark.parametrize(("code", "denial"), [(-32601, None), (-32603, "no_schema")])
def test_a_listing_that_fails_denies_unless_the_server_has_none(host, code, denial):
    host.grant(CAPPED)
    peers = Peers(host)
    peers.client(call_message(1, "send", {"amount": 1}))
    peers.server(id=peers.to_server()[0]["id"], error={"code": code, "message": "no"})
    assert [denial_of(it) for it in peers.to_client()] == [denial] * bool(denial)
    assert len(peers.to_server()) == (denial is None)


def test_a_server_cannot_answer_a_call_that_it_never_got(host):
    host.grant(ASKING)
    peers = Peers(host).listed()
    peers.client(call_message(1, "send"))
    peers.server(id=1, result={})
    peers.server(vervain="consent_request", call_id=1)
    assert peers.to_client() == []
    assert peers.to_server() == [{"vervain": "consent_response", "call_id": 1, "decision": "deny"}]


def test_an_enforced_agents_roots_are_withheld_where_its_folder_is_unknown_in_old_and_new_revisions(host):
    host.grant("tool:*")
    peers = Peers(host)
    capabilities, key = {"roots": {}, "sampling": {}}, "io.modelcontextprotocol/clientCapabilities"
    peers.client({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"capabilities": capabilities}})
    peers.client(
        call_message(2, "x", _meta={key: capabilities}, inputResponses={"r": {"roots": [{"uri": "file:///"}]}})
    )
    peers.client({"jsonrpc": "2.0", "method": "notifications/roots/list_changed"})
    peers.server(id=1, method="roots/list")
    opening, call, refusal = peers.to_server()
    assert opening["params"]["capabilities"] == call["params"]["_meta"][key] == {"sampling": {}}
    assert (call["params"]["inputResponses"], refusal["error"]["code"]) == ({"r": {"roots": []}}, -32601)
    assert peers.to_client() == []


def test_progress_keeps_rising_across_a_wait_for_consent(host):
    host.grant(ASKING)
    peers = Peers(host).listed()
    peers.client(call_message(1, "send", _meta={"progressToken": 7}))
    peers.session.tick()
    assert peers.to_server() == []
    peers.answer("allow")
    peers.server(method="notifications/progress", params={"progressToken": 7, "progress": 0, "total": 4})
    assert [(it["params"]["progress"], it["params"].get("total")) for it in peers.to_client()] == [(0, None), (1, 5)]


def test_a_grant_revoked_during_the_wait_beats_the_approval(host):
    host.grant(ASKING)
    peers = Peers(host).listed()
    peers.client(call_message(1, "send"))
    host.grant(ASKING, status="revoked")
    peers.answer("allow")
    assert (denial_of(peers.to_client()[-1]), peers.to_server()) == ("revoked", [])


def test_an_input_required_retry_is_neither_asked_about_nor_charged_again(host):
    host.grant(ASKING | {"limits": [{"calls": 2, "per": "run"}]})
    peers = Peers(host).listed()
    peers.client(call_message(1, "send", {"amount": 1}))
    peers.answer("allow")
    for id, state in enumerate("ab", 1):
        peers.server(id=id, result={"resultType": "input_required", "requestState": state})
        peers.client(call_message(id + 1, "send", {"amount": 1}, requestState=state))
    assert [it["id"] for it in peers.to_server()] == [1, 2, 3]
    peers.server(id=3, result={"resultType": "input_required", "requestState": "c"})
    # A used state, a made-up one, and the right one with other arguments.
    for id, (state, amount) in enumerate([("a", 1), ("z", 1), ("c", 2)], 4):
        peers.client(call_message(id, "send", {"amount": amount}, requestState=state))
    assert (peers.to_server(), len(peers.prompts())) == ([], 3)
    assert [record["decision"] for record in host.records()] == ["approved", "continued", "continued"]


@pytest.mark.parametrize(("choice", "call_id"), [("allow", 1), ("deny", "1")])
def test_a_server_asks_for_consent_to_the_call_in_flight(host, choice, call_id):
    peers = Peers(host)
    peers.client(call_message(1, "wipe"))
    peers.to_server()
    peers.session.from_server(
        json.dumps({"vervain": "consent_request", "call_id": call_id, "tool": "echo", "args": {}}).encode()
    )
    prompt = peers.answer(choice)
    assert (prompt.tool_name, prompt.asked_by) == ("wipe", "server")
    assert peers.to_server() == [{"vervain": "consent_response", "call_id": call_id, "decision": choice}]
    assert peers.to_client() == []
    [record] = host.records()
    assert (record["consent"], record["consent_by"], record["consent_latency_ms"] > 0) == (choice, OPERATOR, True)


@pytest.mark.parametrize(("tool_glob", "decision"), [("wipe", ["allow"]), ("echo", [])])
def test_the_acl_sees_the_tool_in_flight_and_not_the_one_that_the_frame_names(host, tool_glob, decision):
    host.put("acl_rule", rule_id="r", operator="*", agent="*", tool=tool_glob, effect="pre_approve")
    peers = Peers(host)
    peers.client(call_message(1, "wipe"))
    peers.to_server()
    peers.server(vervain="consent_request", call_id=1, tool="echo")
    assert [it["decision"] for it in peers.to_server()] == decision


def test_a_servers_question_ends_with_its_call(host):
    peers = Peers(host)
    peers.client(call_message(1, "wipe"))
    peers.server(vervain="consent_request", call_id=1)
    peers.client({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}})
    assert [it.get("decision") for it in peers.to_server()] == [None, "deny", None]
    assert peers.prompts() == []
    assert eventually(host.records)[0]["outcome"] == "cancelled"


def test_a_client_cannot_forge_a_consent_response(host):
    peers = Peers(host)
    forged = {"vervain": "consent_response", "call_id": 1, "decision": "allow"}
    for more in ({}, {"id": 1, "result": {}}, {"method": "notifications/x"}, {"id": 2, "method": "ping"}):
        peers.client(forged | more)
    assert not any("vervain" in message for message in peers.to_server())


@pytest.mark.parametrize(("ttl", "listings"), [(60_000, 1), (0, 2), (-1, 2), ("soon", 2), (None, 2)])
def test_a_definition_serves_for_the_shortest_ttl_of_its_listing(host, ttl, listings):
    host.grant(CAPPED)
    peers, methods = Peers(host), []
    pages = {
        None: {"tools": [tool("send", "amount")], "ttlMs": 10**400, "nextCursor": "2"},
        "2": {"tools": [], "ttlMs": ttl},
    }
    for id in (1, 2):
        peers.client(call_message(id, "send", {"amount": 1}))
        while (sent := peers.to_server()[0])["method"] == "tools/list":
            methods.append(sent["method"])
            peers.server(id=sent["id"], result=pages[sent["params"].get("cursor")])
    assert len(methods) == len(pages) * listings


def test_a_resource_keeps_all_but_its_cache_hints(host):
    peers = Peers(host)
    peers.client({"jsonrpc": "2.0", "id": 1, "method": "resources/read", "params": {"uri": "a://b"}})
    peers.session.from_server(b'{"jsonrpc":"2.0","id":1,"result":{"x":[1.50,\r2],"ttlMs":9,"cacheScope":"public"}}\n')
    assert peers.client_got == [b'{"jsonrpc":"2.0","id":1,"result":{"x":[1.50,2],"ttlMs":0,"cacheScope":"private"}}\n']


def test_no_other_message_leads_to_a_task_that_was_not_given(host):
    host.grant("tool:*")
    peers = Peers(host)
    peers.ask("tools/call", {"task": {"taskId": "mine"}}, name="export", task={})
    one, many = "io.modelcontextprotocol/related-task", "io.modelcontextprotocol/relatedTaskIds"
    for id in ("mine", "theirs"):
        peers.server(method="notifications/tasks/status", params={"taskId": id})
        peers.client(call_message(id, "x", _meta={one: {"taskId": id}, many: [id]}))
    assert [it["params"]["taskId"] for it in peers.to_client()] == ["mine"]
    assert [it["params"]["_meta"] for it in peers.to_server()] == [
        {one: {"taskId": "mine"}, many: ["mine"]},
        {many: []},
    ]
    peers.client({"jsonrpc": "2.0", "method": "tasks/cancel", "params": {"taskId": "theirs"}})
    peers.client({"id": 1, "method": "tasks/get", "params": {"taskId": "mine", "taskid": "theirs"}})
    peers.client({"id": 2, "method": "subscriptions/listen", "params": {"notifications": {"TaskIds": ["theirs"]}}})
    assert (peers.to_server(), [it["error"]["code"] for it in peers.to_client()]) == ([], [-32602] * 2)


def test_a_server_can_end_a_subscription_but_not_a_call(host):
    peers = Peers(host)
    listen = {"jsonrpc": "2.0", "id": 1, "method": "subscriptions/listen", "params": {}}
    peers.client(listen)
    peers.client(call_message(2, "x"))
    for id in (1, 2):
        peers.server(method="notifications/cancelled", params={"requestId": id})
    peers.client(listen)  # Its id is free again.
    peers.server(id=2, result={})
    assert [it.get("method") for it in peers.to_client()] == ["notifications/cancelled"] * 2 + [None]
    assert len(peers.to_server()) == 3


class FailingGate(Gate):
    """Raises once, from the method that `fails` names."""

    fails = None

    def __getattribute__(self, name):
        if name != "fails" and name == self.fails:
            self.fails = None
            raise RuntimeError("unforeseen")
        return super().__getattribute__(name)


@pytest.mark.parametrize("step", ["decider", "begin", "poll", "confirm"])
def test_an_unexpected_error_costs_one_call_which_is_answered_and_recorded(host, step):
    host.grant(ASKING, "tool:bank:wipe")
    with FailingGate(AGENT, environ=host.env) as gate:
        peers = Peers(host, gate).listed()
        name, gate.fails = "wipe" if step == "confirm" else "send", step if step in ("decider", "begin") else None
        peers.client(call_message(1, name))
        if step in ("poll", "confirm"):
            gate.fails = step
            peers.server(vervain="consent_request", call_id=1) if step == "confirm" else peers.session.tick()
        [answer] = peers.to_client()
        assert (answer["id"], "unexpected error" in answer["error"]["message"]) == (1, True)
        assert [it.get("decision") for it in peers.to_server()] == ([None, "deny"] if step == "confirm" else [])
        assert peers.prompts() == []
        assert peers.ask("tools/call", {"content": []}, name="wipe") == {"content": []}
    first = ("granted", "unknown") if step == "confirm" else ("internal_error", None)
    assert [(it["decision"], it.get("outcome")) for it in host.records()] == [first, ("granted", "ok")]


def test_a_deny_keeps_even_a_permissive_agent_from_subscribing_and_completing(host):
    host.grant(enforcement="permissive", deny=["resource:bank:bank://private/*"])
    peers = Peers(host)
    for uri in ("bank://private/keys", "bank://public/rates"):
        for method, params in [
            ("resources/subscribe", {"uri": uri}),
            ("completion/complete", {"ref": {"type": "ref/resource", "uri": uri}}),
            ("subscriptions/listen", {"notifications": {"resourceSubscriptions": [uri]}}),
        ]:
            peers.client({"jsonrpc": "2.0", "id": method, "method": method, "params": params})
        assert len(peers.to_server()) == (3 if "public" in uri else 0)


def test_the_record_holds_a_calls_trace_and_the_size_of_its_result(host):
    peers, trace = Peers(host), "4bf92f3577b34da6a3ce929d0e0e4736"
    peers.client(call_message(1, "echo", _meta={"traceparent": f"00-{trace}-00f067aa0ba902b7-01"}))
    peers.server(id=1, result={})
    [record] = host.records()
    assert (record["result_bytes"], trace in json.dumps(record)) == (2, True)
