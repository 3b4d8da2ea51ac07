"""What one record holds."""

import json
from hashlib import sha256

import pytest

from daemon_runtime.audit.digests import KEY_FILE, DigestKey
from daemon_runtime.base.exact_json import canonical
from daemon_runtime.base.redaction import MASK
from daemon_runtime.policy.calls import Call
from daemon_runtime.store.schemas import our_schemas
from tests.base.redaction_cases import PASSWORD

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
PADDING = "echo " + "la " * 400


@pytest.fixture(autouse=True)
def without_a_worker(host):
    with host.home.locked("worker"):
        yield


def recorded(host, gate, *call, **options):
    call_id = gate.authorize(*call, **options).call_id
    [record] = [it for it in host.records() if it["call_id"] == call_id]
    assert record.keys() <= our_schemas()["tool_call_observation"].fields.keys()
    return record


def commands_of(host, line, tool="Bash"):
    return recorded(host, host.gate(), "builtin", tool, {"command": line}, kind="builtin")["commands"]


def test_the_digest_is_plain_where_all_was_read_and_nothing_masked(host):
    for arguments in {"to": "bc1qalice"}, {"memo": "la " * 1000}:
        record = recorded(host, host.gate(), "bank", "pay", arguments)
        assert record["args_digest"] == sha256(canonical(arguments)).hexdigest()
    assert not (host.home.path / KEY_FILE).exists()


@pytest.mark.parametrize(
    "arguments",
    [{"pin": "4711"}, {"form": "la " * 3000 + "pin=4711 " + "la " * 3000}, {"rows": [0] * 150 + [{"pin": "4711"}]}],
    ids=["masked", "unread text", "unread items"],
)
def test_a_reader_cannot_test_a_guess_at_a_secret(host, arguments):
    first, second = (recorded(host, host.gate(), "bank", "pay", arguments) for _ in range(2))
    assert sha256(canonical(arguments)).hexdigest() not in json.dumps(first)
    # Nor by making the same call.
    assert first["args_digest"] != second["args_digest"]
    assert first["args_digest"] == DigestKey.read(host.home).digest(first["call_id"], canonical(arguments))
    assert (host.home.path / KEY_FILE).stat().st_mode & 0o077 == 0


def test_a_key_that_was_cut_short_is_not_used(host):
    (host.home.path / KEY_FILE).write_bytes(b"")
    record = recorded(host, host.gate(), "bank", "pay", {"pin": "4711"})
    assert not DigestKey(b"").made(record["args_digest"])


def test_a_call_is_denied_while_the_key_cannot_be_read(host):
    (host.home.path / KEY_FILE).mkdir()
    ticket = host.gate().authorize("bank", "pay", {"pin": "4711"})
    assert (ticket.allowed, ticket.decision.code) == (False, "no_record")
    assert KEY_FILE in ticket.reason


def test_no_argument_pushes_out_one_that_the_grant_checked(host):
    payee = "bc1qw508d6qejxtdg4y5r3zarvary0c5xw7kv8f3t4"
    host.grant({"op": "tool:bank:pay", "param_constraints": {"allowed_zz.payee": [payee]}})
    arguments = {f"a{number}": number for number in range(500)} | {"zz": {"payee": payee}}
    record = recorded(host, host.gate(), "bank", "pay", arguments)
    assert (record["result"], json.loads(record["args_summary"])["zz"]) == ("allowed", {"payee": payee})


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        (f"{PADDING}; rm -rf /srv; {PADDING}", "rm -rf /srv"),
        (f"{PADDING} $(rm -rf /srv) {PADDING}", "rm -rf /srv"),
        ("".join(f"echo {n}; " for n in range(99)) + "rm -rf /srv" + "; ls -l /a; echo z" * 60, "rm -rf /srv"),
        (
            "".join(f"V{n}=1; " for n in range(99)) + "rm -rf /srv" + "".join(f"; W{n}=1" for n in range(99)),
            "rm -rf /srv",
        ),
        ('# password="rm -rf /srv"\nrm -rf /srv', "rm -rf /srv"),
        (f"{PADDING}; eval $X; rm -rf /srv; {PADDING}", "…unknown: rm -rf /srv"),
        ("ls; eval $X", "…unknown"),
        (f"echo {PASSWORD} | docker login -u ada --password-stdin", f"echo {MASK}"),
        (f"eval $X; mysql -p{PASSWORD} shop", f"…unknown: mysql -p{MASK} shop"),
    ],
    ids=lambda text: text[:12],
)
def test_each_command_of_a_shell_shows(host, line, shown):
    commands = commands_of(host, line)
    assert shown in commands
    assert PASSWORD not in str(commands)
    assert len(canonical(commands)) < 11_000


def test_a_line_that_no_parser_reads_shows_in_pieces(host):
    line = "Get-Date; Remove-Item -Recurse C:\\srv"
    assert commands_of(host, line, "PowerShell") == [f"…unknown: {piece}" for piece in line.split("; ")]


def test_the_policy_digest_changes_with_the_callers_policy_alone(host):
    gate, digests = host.gate(), []
    for change in (
        lambda: host.grant("tool:bank:pay"),
        lambda: host.grant("tool:bank:*", sub="egret"),
        lambda: host.grant("tool:bank:*"),
        lambda: host.put("acl_rule", operator="*", agent="*", tool="bank:wipe", effect="deny", rule_id="k"),
    ):
        change()
        digests.append(recorded(host, gate, "bank", "pay")["policy_digest"])
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


def test_who_called_and_what_it_left_on_the_run(host):
    host.grant({"op": "tool:mail:read", "marks": ["untrusted"]}, subagents={"reader": ["tool:mail:read"]})
    record = recorded(host, host.gate(CLAUDE_CODE_SESSION_ID="s-1"), "mail", "read", subagent="reader")
    assert (record["subagent"], record["marks"], record["session_id"]) == ("reader", ["untrusted"], "s-1")


def test_what_a_client_says_of_itself_is_checked_and_stays_text(host):
    gate = host.gate()
    for session_id, traceparent in ('"}\n\ud800', TRACEPARENT), (["a"], "00-" + "0" * 32 + TRACEPARENT[35:]):
        gate.begin(Call("bank", "pay", {}, session_id=session_id, traceparent=traceparent))
    found = [(it.get("session_id"), it.get("traceparent")) for it in host.records()]
    assert found == [('"}\n?', TRACEPARENT), (None, None)]


def test_a_narrowed_run_says_to_what(host):
    host.grant("tool:mail:*")
    only = '{"capabilities":["tool:mail:read"]}'
    record = recorded(host, host.gate(GRANTGATE_ONLY=only), "mail", "send")
    assert (record["result"], json.loads(record["only"])) == ("denied", json.loads(only))


def test_a_reason_quotes_no_command_that_is_a_secret_by_its_place(host):
    host.grant({"op": "builtin:Bash", "rules": ["sudo:*"]})
    line = "/bin/echo hunter22 | sudo -S ls"
    record = recorded(host, host.gate(), "builtin", "Bash", {"command": line}, kind="builtin")
    assert f"`/bin/echo {MASK}`" in record["reason"]
