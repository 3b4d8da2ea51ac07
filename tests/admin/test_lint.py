import pytest

from daemon_runtime.admin import pins
from daemon_runtime.admin.acl import put_row
from daemon_runtime.admin.lint.linter import lint
from tests.support.configs import offering, tool, write_config
from tests.support.forked import sdk_python
from tests.support.host import AGENT, SDK_SERVER
from tests.support.peers import npm_program

STRING, NUMBER = {"type": "string"}, {"type": "number"}
ITEM = {"type": "object", "properties": {"amount": NUMBER, "next": {"$ref": "#/$defs/Item"}}}
ORDER = {
    "type": "object",
    "$defs": {"Item": ITEM, "Loop": {"$ref": "#/$defs/Loop"}},
    "properties": {
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
        "gift": {"anyOf": [{"$ref": "#/$defs/Item"}, {"type": "null"}]},
        "both": {"allOf": [{"properties": {"a": NUMBER}}, {"properties": {"b": STRING}}]},
        "pair": {"type": "array", "prefixItems": [STRING, NUMBER]},
        "tags": {"type": "array", "items": STRING},
        "prices": {"type": "object", "additionalProperties": NUMBER},
        "speed": {"enum": ["slow", "fast"]},
        "count": {"type": ["integer", "null"]},
        "a.b": NUMBER,
        "free": {},
        "far": {"$ref": "https://example.org/schema"},
    },
}
TOOLS = {
    "bank": [
        tool("send", {"to": STRING, "amount_sats": {"type": "integer"}, "memo": STRING}),
        tool("balance", annotations={"readOnlyHint": True}),
        tool("open", {"name": STRING}, annotations={"destructiveHint": False}),
    ],
    "shop": [{"name": "order", "inputSchema": ORDER}, {"name": "vague", "inputSchema": {"type": "object"}}],
}


def constrained(op, **constraints):
    return {"op": f"tool:{op}", "param_constraints": constraints}


def order(key, value):
    return constrained("shop:order", **{key: value})


ADVICE = ("optional_argument", "never_binds", "leak")


def found(host, tools=TOOLS, **options):
    return [(it.level, it.code, it.message) for it in lint(host.location, tools, **options) if it.code not in ADVICE]


def advice(host, code, tools=TOOLS):
    return [it.message for it in lint(host.location, tools) if it.code == code]


def add_row(host, tool, agent="*", operator="*", effect="deny"):
    with host.store() as store:
        put_row(store, operator, agent, tool, effect, "ops")


def test_grants_that_fit_have_no_problem(host):
    host.grant(
        constrained("bank:send", max_amount_sats=5, to_allowlist=True, forbidden_memo=True, pattern_to="bc1.*"),
        {"op": "tool:bank:send", "limits": [{"sum": "amount_sats", "max": 5, "per": "run"}]},
        constrained("bank:open", tables=["a"]),
        "tool:bank:*",
        {"op": "tool:shop:*", "consent": "mutating"},
        *(order(f"max_{field}", 1) for field in ["items[*].amount", "items[0].next.next.amount", "gift.amount"]),
        *(order(f"min_{field}", 1) for field in ["both.a", "pair[1]", "prices.tea", "count", "a.b", "free.x", "far"]),
        *(order(key, ["/srv"]) for key in ["paths_tags", "allowed_tags", "allowed_tags[*]", "allowed_both.b"]),
        order("allowed_speed", ["slow"]),
        "builtin:Read", "builtin:SomethingNew", "builtin:*", "resource:bank:*", "retrieve",
    )  # fmt: skip
    assert found(host) == []


MISFITS = [
    ("tool:bank:sned", "unknown_tool", "did you mean `send`"),
    ("tool:bank:Send", "unknown_tool", "did you mean `send`"),
    ("tool:bnak:send", "unknown_server", "did you mean `bank`"),
    ("prompt:bnak:greet", "unknown_server", "did you mean `bank`"),
    ("builtin:Raed", "unknown_tool", "did you mean `Read`"),
    ("builtin:webfetch", "unknown_tool", "did you mean `WebFetch`"),
    (constrained("bank:send", max_amount=5), "unknown_argument", "did you mean `amount_sats`"),
    (constrained("bank:send", forbidden_meme=True), "unknown_argument", "forbids nothing"),
    (constrained("bank:send", tables=["a"]), "unknown_argument", "no argument `table`"),
    (constrained("bank:balance", max_n=5), "unknown_argument", "no argument `n`"),
    (constrained("bank:*", max_nothing=5), "unknown_argument", "no argument `nothing`"),
    (order("max_items[*].amuont", 5), "unknown_argument", "did you mean `amount`"),
    (order("max_items.amount", 5), "unknown_argument", "no argument `items.amount`"),
    (order("max_gift.price", 5), "unknown_argument", "no argument `gift.price`"),
    ({"op": "tool:bank:send", "limits": [{"sum": "sats", "max": 5, "per": "1h"}]}, "unknown_argument", "`sats`"),
    ({"op": "tool:bank:send", "limits": [{"sum": "to", "max": 5, "per": "1h"}]}, "wrong_type", "takes string"),
    (constrained("bank:send", max_to=5), "wrong_type", "takes string, and `max_to` needs number"),
    (constrained("bank:send", pattern_amount_sats="1"), "wrong_type", "takes number"),
    (constrained("bank:send", paths_amount_sats=["/srv"]), "wrong_type", "needs string"),
    (constrained("bank:send", allowed_amount_sats=[1, "2"]), "wrong_type", "needs string"),
    (order("max_tags", 5), "wrong_type", "as in `tags[*]`"),
    (order("max_pair[0]", 5), "wrong_type", "takes string"),
    (order("allowed_items", ["a"]), "wrong_type", "takes object"),
    (order("allowed_speed", ["fats"]), "unknown_value", "did you mean `fast`"),
    ({"op": "builtin:Read", "param_constraints": {"paths_path": ["/srv"]}}, "unknown_argument", "mean `file_path`"),
    (constrained("bank:send", json_schema={"properties": {"memos": {}}}), "unknown_argument", "checks nothing"),
    ({"op": "tool:bank:send", "consent": {"unless": {"max_sats": 5}}}, "unknown_argument", "asks about every call"),
    ("tool:bank:*", "destructive_wildcard", "grants bank:send, which"),
    ("tool:*", "destructive_wildcard", "bank:send, shop:order, shop:vague"),
]


@pytest.mark.parametrize(("capability", "code", "words"), MISFITS, ids=[words for _, _, words in MISFITS])
def test_a_misfit_is_an_error(host, capability, code, words):
    host.grant(capability)
    [(level, found_code, message)] = found(host)
    assert (level, found_code) == ("error", code)
    assert words in message


def test_slips_that_another_program_stored_are_errors(host):
    host.put("agent_grant", match_sub="a", capabilities=[constrained("bank:send", alowed_to=["x"])])
    host.put("agent_grant", match_sub="b", capabilities=[constrained("bank:send", colour="red")])
    host.put("agent_grant", match_sub="c", capabilities=7)
    host.put("agent_grant", match_sub="d", capabilities=["tool:bank:gone"], status="revoked")
    assert [code for _, code, _ in found(host)] == ["malformed", "unknown_key", "malformed"]


def test_what_may_be_meant_is_a_warning(host):
    host.grant(constrained("bank:*", max_amount_sats=5), constrained("shop:vague", max_n=1))
    with host.store() as store:
        pins.store_pins(store, [pins.review("bank", TOOLS["bank"][:2], None)], "ops")
    problems = found(host)
    assert [problem[:2] for problem in problems] == [
        ("warn", "unknown_argument"), ("warn", "unchecked_argument"), ("warn", "pin_outdated"),
    ]  # fmt: skip
    assert "bank:balance, bank:open" in problems[0][2]


def test_a_wildcard_is_judged_on_what_it_really_reaches(host):
    host.grant("tool:*", "tool:bank:send", {"op": "tool:shop:*", "consent": "always"}, sub="outranked")
    host.grant("tool:bank:*", sub="denied"), add_row(host, "send", agent="den*")
    host.grant("tool:bank:*", sub="partly"), add_row(host, "bank:send", agent="partly", operator="wren")
    assert [(it.agent, it.code) for it in lint(host.location, TOOLS)] == [("partly", "destructive_wildcard")]


@pytest.mark.parametrize("schema", [None, [], {"properties": 7}, {"properties": {"n": {"$ref": "#/properties/n"}}}])
def test_a_broken_schema_is_reported_not_fatal(host, schema):
    host.grant(constrained("bank:send", **{"max_n.m": 1}))
    [(_, code, _)] = found(host, {"bank": [{"name": "send", "inputSchema": schema}]})
    assert code in ("unchecked_argument", "unknown_argument")


@pytest.mark.parametrize("tool", ["bank:send", "send", "*:s?nd", "[bs]*:order", "*", "Bash", "builtin:Web*"])
def test_an_acl_row_that_matches_is_fine(host, tool):
    host.grant("tool:bank:balance")
    add_row(host, tool, agent="heron@*")
    assert found(host) == []


@pytest.mark.parametrize(
    ("row", "code", "words"),
    [
        ({"tool": "bank:sned"}, "acl_no_tool", "did you mean `bank:send`"),
        ({"tool": "ordr"}, "acl_no_tool", "did you mean `order`"),
        ({"tool": "shop:delete_*"}, "acl_no_tool", "grantgate acl remove ent_"),
        ({"tool": "builtin:bash"}, "acl_no_tool", "did you mean `builtin:Bash`"),
        ({"tool": "send", "agent": "herno@example.org"}, "acl_no_agent", f"did you mean `{AGENT}`"),
    ],
)
def test_an_acl_row_that_matches_nothing_is_an_error(host, row, code, words):
    host.grant("tool:bank:balance")
    add_row(host, **row)
    [(level, found_code, message)] = found(host)
    assert (level, found_code) == ("error", code)
    assert words in message


def test_one_agent_can_be_checked_apart_from_a_fleet_with_other_servers(host):
    host.grant("tool:bank:sned"), host.grant("tool:mail:send", sub="wren")
    add_row(host, "mail:send", agent="wren"), add_row(host, "mail:delete")
    assert [problem[:2] for problem in found(host, agents=[AGENT])] == [
        ("error", "unknown_tool"), ("warn", "acl_no_tool"),
    ]  # fmt: skip


def test_real_servers_are_asked(host):
    files = [npm_program("mcp-server-filesystem"), str(host.folder)]
    config = write_config(host, files=files, bank=sdk_python(SDK_SERVER))
    host.grant(
        constrained("bank:send", max_amount_sats=5),
        constrained("files:read_multiple_files", paths_paths=["/srv"]),
        constrained("files:edit_file", **{"pattern_edits[*].newText": "x"}),
        constrained("files:move_file", paths_path=["/srv"]),
        "tool:files:*",
    )
    problems = host.json("lint", "--mcp-config", config, status=1)
    problems = [it for it in problems if it["code"] not in ADVICE]
    assert [(it["target"], it["code"]) for it in problems] == [
        ("tool:files:move_file", "unknown_argument"),
        ("tool:files:*", "destructive_wildcard"),
    ]
    assert "name one of source, destination" in problems[0]["message"]
    assert "grants files:write_file, which" in problems[1]["message"]


def test_the_exit_status_serves_ci(host):
    configs = [
        word
        for name, tools in TOOLS.items()
        for word in ("--mcp-config", write_config(host, f"{name}.json", **{name: offering(host, tools, name)}))
    ]
    host.grant("tool:bank:send", constrained("shop:vague", max_n=1))
    assert "Errors: 0. Warnings: 1." in host.run("lint", *configs).stderr
    host.run("lint", *configs, "--strict", status=1)

    add_row(host, "bank:send")
    down = write_config(host, bank=["no-such-program"], shop=["no-such-program"])
    done = host.run("lint", "--mcp-config", down, status=2)
    assert done.stdout == ""
    assert "cannot list the tools of `bank`" in done.stderr


def test_roles_denies_and_subagents_are_checked_too(host):
    host.apply({"role": "teller", "capabilities": ["tool:bank:sned"]})
    host.grant(roles=["teller", "gone"], deny=["tool:bnak:send"], subagents={"helper": ["builtin:Raed"]})
    assert [(it.agent, it.code) for it in lint(host.location, TOOLS)] == [
        (AGENT, "malformed"), (AGENT, "unknown_server"), (f"{AGENT}, sub-agent helper", "unknown_tool"),
        ("role:teller", "unknown_tool"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("entries", "fields", "words"),
    [
        (["tool:bank:send"], {"deny": ["tool:bank:*"]}, "every call of it is denied"),
        (["tool:bank:send", constrained("bank:send", max_amount_sats=5)], {}, "lifts no cap"),
        ([constrained("bank:send", min_amount_sats=9, max_amount_sats=5)], {}, "no call meets both"),
        ([constrained("bank:send", allowed_to=[])], {}, "is empty"),
        ([constrained("bank:send", allowed_to=["a"]), constrained("bank:send", max_amount_sats=5)], {}, "in one entry"),
        ([{"op": "tool:bank:send", "expires_at": "2020-01-01"}], {}, "has expired"),
        ([{"op": "tool:bank:send", "consent": {"after": ["untrsted"]}}], {}, "which no entry sets"),
        (["tool:bank:balance"], {"deny": ["tool:bank:send"], "enforcement": "shadow"}, "only rehearsed"),
    ],
)
def test_an_entry_that_can_never_bind(host, entries, fields, words):
    host.grant(*entries, **fields)
    assert words in advice(host, "never_binds")[0]


def test_a_constrained_argument_that_is_optional(host):
    schema = {"properties": {"repo": STRING, "count": NUMBER | {"default": 10}, "branch": STRING}, "required": ["repo"]}
    tools, terms = {"git": [{"name": "log", "inputSchema": schema}]}, {"allowed_repo": ["a"], "max_count": 50}
    host.grant(constrained("git:log", **terms, allowed_branch=["main"]))
    assert [it.partition("add ")[2] for it in advice(host, "optional_argument", tools)] == ["`optional: [branch]`"]
    host.grant(constrained("git:log", **terms, allowed_branch=["main"], optional=["branch"]))
    assert lint(host.location, tools) == []


def test_a_renamed_server_leaves_its_pin_and_rows_behind(host):
    host.grant("tool:bank:balance"), add_row(host, "wallet:send")
    with host.store() as store:
        pins.store_pins(store, [pins.review("wallet", TOOLS["bank"], None)], "ops")
    [(_, row_code, row_message), (_, pin_code, pin_message)] = found(host)
    assert (row_code, pin_code) == ("acl_no_tool", "renamed_server")
    assert "renamed" in row_message and "`bank` has its tools without a pin" in pin_message


def test_the_leak_is_found_by_marks_or_by_hints(host):
    def reads(name, is_open):
        return tool(name, annotations={"readOnlyHint": True, "openWorldHint": is_open})

    hinted = {"mail": [reads("read", True), tool("send")], "crm": [reads("export", False)]}
    silent = {"mail": [tool("read"), tool("send")], "crm": [tool("export")]}
    host.grant("tool:mail:read", "tool:mail:send", "tool:crm:export")
    assert "tool:mail:send can send it out; give the first two" in advice(host, "leak", hinted)[0]
    assert advice(host, "leak", silent) == []
    marked = [{"op": "tool:mail:read", "marks": ["untrusted"]}, {"op": "tool:crm:export", "marks": ["private"]}]
    host.grant(*marked, "tool:mail:send")
    assert "; add `deny: [{op: tool:mail:send, after: [untrusted, private]}]`" in advice(host, "leak", silent)[0]
    host.grant(*marked, "tool:mail:send", deny=[{"op": "tool:mail:send", "after": ["untrusted", "private"]}])
    assert advice(host, "leak", silent) == []
    host.grant(*marked, {"op": "tool:mail:send", "consent": {"after": ["private"]}})
    assert advice(host, "leak", silent) == []
