import base64
import json
import random
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from daemon_runtime.base.exact_json import canonical
from daemon_runtime.base.redaction import mask_keys, summarize
from tests.support.wire import eventually

ALPHANUMERIC = string.ascii_letters + string.digits
KEYS = ["password", "apiKey", "API-KEY", "X_Auth_Token", "clientSecret", "private key", "Authorization", "PIN", "dbPwd"]
SHAPES = [
    "sk-ant-{}",
    "ghp_{}",
    "use xoxb-{} please",
    "Bearer {}",
    "https://user:{}@example.org/",
    "https://example.org/?a=1&access_token={}",
    "mysql --password {} db",
    "export DB_PASSWORD='{}'",
    '{{"secret": "{}"}}',
    "eyJhbGciOiJub25lIn0.{}.x",
    "-----BEGIN RSA PRIVATE KEY-----\n{}",
    "{0}Zz9{0}",
]


def summary_of(arguments):
    return summarize(arguments, canonical(arguments))


def planted(chance, secret):
    """Arguments with `secret` under a sensitive key or in a secret's shape, at some depth, among other things."""
    if chance.random() < 0.5:
        key = chance.choice(KEYS)
        value = chance.choice(
            [{key: secret}, {key: [{"a": secret}]}, {"name": key, "value": secret}, {"argv": [f"--{key}", secret]}]
        )
    else:
        text = "word " * chance.choice([0, 3, 17, 100]) + chance.choice(SHAPES).format(secret)
        value = chance.choice([{"note": text}, {text: 1}])
    for _ in range(chance.randrange(4)):
        value = {"filler": "x" * chance.choice([0, 50, 600]), "inner": chance.choice([value, [value]])}
    return value


def test_no_planted_secret_appears_in_any_file_or_log(host):
    host.grant("tool:bank:echo", {"op": "tool:bank:send", "param_constraints": {"allowed_memo": ["a"]}})
    chance, secrets = random.Random(4), []
    wire = host.proxy()
    for _ in range(600):
        secrets.append(secret := "".join(chance.choices(ALPHANUMERIC, k=14)))
        arguments = planted(chance, secret)
        wire.call(*chance.choice([("echo", arguments), ("send", {"memo": arguments}), (f"ghp_{secret}", arguments)]))
    wire.close()
    eventually(lambda: len(host.records()) == 600)
    written = b"".join(path.read_bytes() for path in host.home.path.rglob("*") if path.is_file()).decode("latin-1")
    written += wire.stderr + host.run("audit", "--limit", "0").stdout
    assert "[redacted]" in written
    assert [secret for secret in secrets if secret[:8] in written] == []


@pytest.mark.parametrize(
    "arguments",
    [
        {"to": "bc1qw508d6qejxtdg4y5r3zarvary0c5xw7kv8f3t4", "amount": 1.5},
        {"to": "1BoatSLRHtKNngkdXEeobR76b53LETtpyT", "also": "0x52908400098527886E0F7030069857D2E4169EE7"},
        {"commit": "da39a3ee5e6b4b0d3255bfef95601890afd80709", "id": "123e4567-e89b-12d3-a456-426614174000"},
        {"author": "a", "shipping": "b", "max_tokens": 5, "key": "colour", "path": "/srv/Projects2/task-list/a.txt"},
        {"url": "https://example.org:8080/a?b=c", "text": "basic information: a risk-assessment-template"},
    ],
)
def test_what_an_auditor_needs_stays(arguments):
    assert json.loads(summary_of(arguments)) == arguments


def test_a_short_field_outlives_a_long_neighbour():
    blob = base64.b64encode(b"a" * 100_000).decode()
    assert json.loads(summary_of({"a_file": blob, "body": "word " * 9999, "z_amount": 7}))["z_amount"] == 7


values = st.recursive(
    st.none() | st.integers() | st.text(max_size=400) | st.just(10**700),
    lambda it: st.lists(it, max_size=40) | st.dictionaries(st.text(max_size=100), it, max_size=40),
    max_leaves=20,
)


@given(st.dictionaries(st.text(), values, max_size=4))
def test_a_summary_is_json_of_at_most_512_bytes(arguments):
    summary = summary_of(arguments)
    assert len(summary.encode()) <= 512
    assert isinstance(json.loads(summary), dict)


def test_a_prompt_is_masked_by_key_alone():
    payee = "sk-" + "a1B2" * 10
    assert mask_keys({"to": [payee], "more": {"Api-Key": 1}}) == {"to": [payee], "more": {"Api-Key": "[redacted]"}}
