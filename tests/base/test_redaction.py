import base64
import json
import random
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daemon_runtime.base.exact_json import canonical
from daemon_runtime.base.redaction import (
    MASK,
    is_sensitive,
    mask_keys,
    redact_text,
    seed_phrases,
    shapes,
    shorten,
    summarize,
)
from daemon_runtime.base.redaction.command_list import list_commands
from daemon_runtime.base.redaction.summary import WHOLE_BYTES
from daemon_runtime.base.redaction.text import CUES, find_secrets, with_masks
from tests.base.redaction_cases import FACTS, PASSWORD, SECRETS, SEED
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


def summary_of(arguments, first=()):
    return summarize(arguments, canonical(arguments), first).text


def filled(row, secret=""):
    arguments = {"input": row} if isinstance(row, str) else row
    return json.loads(json.dumps(arguments, ensure_ascii=False).replace("§", json.dumps(secret)[1:-1]))


@pytest.mark.parametrize(("row", "secret"), SECRETS, ids=range(len(SECRETS)))
def test_the_secret_is_masked_and_nothing_else(row, secret):
    arguments = filled(row, secret)
    summary = summarize(arguments, canonical(arguments))
    assert (json.loads(summary.text), summary.masked) == (filled(row, MASK), True)


@pytest.mark.parametrize("row", FACTS, ids=range(len(FACTS)))
def test_a_fact_stays(row):
    summary = summarize(arguments := filled(row), canonical(arguments))
    assert (json.loads(summary.text), summary.masked) == (arguments, False)


def test_looking_only_at_cues_misses_nothing_that_looking_everywhere_finds():
    chance = random.Random(18)
    texts = [row.replace("§", secret) for row, secret in SECRETS if isinstance(row, str)]
    words = " ".join(texts + [row for row in FACTS if isinstance(row, str)]).split(" ")
    for _ in range(1500):
        changed = chance.choice(texts).split(" ")
        changed[chance.randrange(len(changed))] = chance.choice(words)
        texts.append(" ".join(changed))
    for text in filter(str.isascii, texts):
        everywhere = range(len(text))
        spans = [span for finder in CUES for span in finder(text, everywhere)]
        spans += shapes.random_words(text, everywhere, False)
        assert with_masks(text, sorted(spans + find_secrets(text))) == redact_text(text)


def test_leaping_through_prose_misses_no_seed_phrase():
    chance = random.Random(39)
    shortest = "act add age aim air all any arm art ask bag bar"
    fillers = ["a", "of", "the", "and", "with", "Then", "it.", "12", "(see)", "extraordinary", "home", "3)", "\n", ","]
    for _ in range(1500):
        phrase = chance.choice([SEED, shortest]).replace(" ", chance.choice([" ", ", ", "\n", " 7. "]))
        around = [" ".join(chance.choices(fillers, k=chance.randrange(60))) for _ in range(2)]
        text = f" {phrase} ".join(around).strip().encode()
        assert seed_phrases.find(text) == list(seed_phrases.between(text, 0, len(text))) != []


@pytest.mark.parametrize(
    "holding",
    [
        lambda it: {"body": f"{'word ' * 4000}{it}{' word' * 4000}"},
        lambda it: {"rows": [*range(3000), it]},
        lambda it: {f"a{n}": n for n in range(3000)} | {"z": it},
    ],
)
def test_large_arguments_are_read_whole_so_that_their_digest_can_be_plain(holding):
    summaries = [summarize(it, canonical(it)) for it in map(holding, ["no secret", "PIN: 4711", "a " * WHOLE_BYTES])]
    assert [(it.masked, it.unread) for it in summaries] == [(False, False), (True, False), (False, True)]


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


def test_a_short_field_outlives_a_long_neighbour():
    blob = base64.b64encode(b"a" * 100_000).decode()
    assert json.loads(summary_of({"a_file": blob, "body": "word " * 9999, "z_amount": 7}))["z_amount"] == 7


@pytest.mark.parametrize("padding", [" " * 520, "\n" * 9000, " # " + "la " * 3000 + "\n"], ids=len)
def test_padding_does_not_hide_the_end_of_a_command(padding):
    command = f"git status{padding}; cat .env"
    for shown in json.loads(summary_of({"command": command}))["command"], *list_commands(command, [command]):
        assert shown.startswith("git status")
        assert shown.endswith("; cat .env")


def test_white_space_on_both_sides_hides_nothing():
    assert "; cat .env;" in summary_of({"command": f"ls{' ' * 9000}; cat .env;{' ' * 9000}ls"})


@pytest.mark.parametrize("others", [{f"a{n}": n for n in range(3000)}, {f"a{n}": "long " * 99 for n in range(30)}])
def test_what_the_grant_checked_comes_first(others):
    checked = {"to": "bc1qw508d6qejxtdg4y5r3zarvary0c5xw7kv8f3t4", "zone": "x " * 40}
    summary = json.loads(summary_of(others | checked | {"pay": others | {"sum": "1" * 30}}, [*checked, "pay.sum"]))
    assert checked.items() <= summary.items()
    assert summary["pay"]["sum"] == "1" * 30


def test_long_arguments_share_the_room():
    summary = json.loads(summary_of({name: f"{name} word " * 500 for name in "abcd"} | {"to": "x" * 60}))
    assert summary.pop("to") == "x" * 60
    assert [len(text) > 80 for text in summary.values()] == [True] * 4


def test_keys_that_are_cut_alike_stay_apart():
    assert sorted(json.loads(summary_of({f"{'k' * 200}{n}{'k' * 200}": n for n in (1, 2)})).values()) == [1, 2]


def test_cutting_is_not_masking_but_a_secret_that_is_cut_off_counts():
    long = {"body": "word " * 200}
    assert not summarize(long, canonical(long)).masked
    for arguments in {f"a{n}": n for n in range(90)} | {"pin": "4711"}, {"body": f"{'a ' * 600}PIN: 4711{' a' * 600}"}:
        summary = summarize(arguments, canonical(arguments))
        assert summary.masked
        assert "4711" not in summary.text


def test_no_cut_shows_part_of_a_secret():
    for length in range(0, 700, 7):
        for text in (
            f"{'a' * length} password={PASSWORD} {'b ' * 3000}",
            f"{'b ' * 3000}password={PASSWORD} {'a' * length}",
        ):
            for shown in summary_of({"text": text}), shorten(text, 300), *list_commands(text, [text]):
                assert PASSWORD[:2] not in shown
                assert PASSWORD[-3:] not in shown


def test_what_is_too_deep_to_read_is_not_shown():
    arguments = {"password": PASSWORD}
    for _ in range(40):
        arguments = {"a": arguments}
    assert PASSWORD not in summary_of(arguments)


PIECES = ["password", "Cookie", " -u ", " -p", "mysql", "echo ", "token", "login ", "login(", " is ", "secret set "]


@given(st.lists(st.sampled_from([*PIECES, "<<<", "net user ", "A1bcdefg", *"=:'\" \\a1|İ,(){}`\n@/%"])).map("".join))
def test_no_text_before_a_command_hides_it(text):
    assert redact_text(f"{text} ; rm -rf /srv/data ; echo {text}").count("rm -rf /srv/data") == 1


@pytest.mark.parametrize("separator", [";", "&&", "\n"])
def test_no_mask_takes_in_the_next_command(separator):
    for row, secret in SECRETS:
        if isinstance(row, str):
            assert "rm -rf /srv" in redact_text(f"{row.replace('§', secret)}{separator}rm -rf /srv")
    assert redact_text(f"shares -U ada%{PASSWORD}{separator}rm -rf /srv").endswith("rm -rf /srv")


def test_a_command_that_reads_as_a_password_is_still_listed():
    assert "reboot" in list_commands("echo the password is `reboot`", ["reboot", "echo the password is `reboot`"])


def test_a_blank_between_two_operators_is_no_command():
    assert redact_text("curl -u a; && b") == "curl -u a; && b"


def test_a_name_is_sensitive_by_its_whole_words():
    assert all(map(is_sensitive, KEYS))
    assert not any(map(is_sensitive, ["secretary", "token_amount", "max_tokens", "author", "shipping", "", "_"]))


values = st.recursive(
    st.none() | st.integers() | st.text(max_size=400) | st.just(10**700),
    lambda it: st.lists(it, max_size=40) | st.dictionaries(st.text(max_size=100), it, max_size=40),
    max_leaves=20,
)


@settings(max_examples=60)
@given(st.dictionaries(st.text(), values, max_size=4))
def test_a_summary_is_json_of_at_most_512_bytes(arguments):
    summary = summary_of(arguments)
    assert len(summary.encode()) <= 512
    assert isinstance(json.loads(summary), dict)


def test_a_prompt_is_masked_by_key_alone():
    payee = "sk-" + "a1B2" * 10
    assert mask_keys({"to": [payee], "more": {"Api-Key": 1}}) == {"to": [payee], "more": {"Api-Key": "[redacted]"}}
    assert mask_keys({"token": "USDC", "auth": {"user": "roberta", "pass": PASSWORD}}) == {
        "token": "USDC",
        "auth": {"user": "roberta", "pass": MASK},
    }
