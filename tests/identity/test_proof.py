"""Once a subject has a key, only a run token or the key file speaks for it."""

import base64
import json
import subprocess
import sys
import time

import msgspec
import pytest
from joserfc import jwt
from joserfc.jwk import ECKey, OctKey

from daemon_runtime import Gate
from daemon_runtime.admin.keys.minting import new_key
from daemon_runtime.identity.claim import Claim
from daemon_runtime.identity.key_files import key_paths, save_key
from daemon_runtime.identity.tokens import RunToken
from daemon_runtime.store.protocol import KEY
from tests.identity.helpers import OTHER, copy_key_files, copy_store, decided, delete, private_key, with_token
from tests.support.host import AGENT, Host
from tests.support.keys import run_token
from tests.support.wire import denial_of

TYPE = "grantgate-run+jwt"


def encoded(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).rstrip(b"=").decode()


def forge(key, header=None, **claims):
    """A token that joserfc signs, with whatever it is told to say."""
    header = {"alg": "ES256", "typ": TYPE, "kid": key.public.thumbprint} | (header or {})
    claims = {"sub": AGENT, "run_id": "run-1", "exp": int(time.time()) + 600} | claims
    claims = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(header, claims, ECKey.import_key(msgspec.to_builtins(key)))


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, operator):
    host = Host(tmp_path_factory.mktemp("keyed"))
    host.grant("tool:*"), host.grant("tool:*", sub=OTHER)
    yield host, private_key(host, operator.mint(host)), private_key(host, operator.mint(host, OTHER), OTHER)
    host.close()


def swapped(token, part, value):
    parts = token.split(".")
    parts[part] = value
    return ".".join(parts)


def unsigned(own, other):
    header = encoded({"alg": "none", "typ": TYPE, "kid": own.public.thumbprint})
    return swapped(swapped(forge(own), 0, header), 2, "")


def keyed_with_the_public_key(own, other):
    header = {"alg": "HS256", "typ": TYPE, "kid": own.public.thumbprint}
    secret = OctKey.import_key(msgspec.json.encode(own.public))
    return jwt.encode(header, {"sub": AGENT, "run_id": "run-1", "exp": 2**33}, secret)


BAD_TOKENS = {
    "alg none": unsigned,
    "HS256": keyed_with_the_public_key,
    "a key that nobody bound": lambda own, other: forge(new_key(AGENT)),
    "another key under our kid": lambda own, other: forge(new_key(AGENT), {"kid": own.public.thumbprint}),
    "another subject's key": lambda own, other: forge(other),
    "another subject's token": lambda own, other: forge(other, sub=OTHER),
    "our key for another subject": lambda own, other: forge(own, sub=OTHER),
    "a past expiry": lambda own, other: forge(own, exp=int(time.time()) - 1),
    "no expiry": lambda own, other: forge(own, exp=None),
    "an expiry in text": lambda own, other: forge(own, exp="9999999999"),
    "another type": lambda own, other: forge(own, {"typ": "aa-agent+jwt"}),
    "a key of its own": lambda own, other: forge(own, {"jwk": msgspec.to_builtins(own.public)}),
    "altered claims": lambda own, other: swapped(forge(own), 1, encoded({"sub": AGENT, "run_id": "x", "exp": 2**33})),
    "no signature": lambda own, other: swapped(forge(own), 2, ""),
    "a zero signature": lambda own, other: swapped(forge(own), 2, "A" * 86),
    "a longer signature": lambda own, other: forge(own) + "AAAA",
    "four parts": lambda own, other: forge(own) + ".",
    "junk": lambda own, other: "é.🙂.x",
    "a megabyte": lambda own, other: "A" * 2**20,
}


def test_a_token_from_a_jose_library_is_accepted(keyed):
    host, own, _ = keyed
    assert decided(with_token(host, forge(own))) == "granted"


@pytest.mark.parametrize("case", BAD_TOKENS)
def test_a_bad_token_is_denied_even_beside_the_key_file(keyed, case):
    host, own, other = keyed
    ticket = with_token(host, BAD_TOKENS[case](own, other)).authorize("bank", "send")
    assert (ticket.allowed, ticket.decision.code) == (False, "bad_token")
    assert "dispatch the agent again" in ticket.reason


def test_our_tokens_and_thumbprints_are_standard(keyed):
    host, own, _ = keyed
    public = ECKey.import_key(msgspec.to_builtins(own.public))
    assert public.thumbprint() == own.public.thumbprint
    claims = jwt.decode(run_token(host, grant_id="g", run_id="r", lifetime=60), public, ["ES256"]).claims
    assert (claims["sub"], claims["grant_id"], claims["run_id"]) == (AGENT, "g", "r")
    assert 60 <= claims["exp"] - claims["iat"] <= 61


def test_a_token_ends_under_a_running_gate(keyed, monkeypatch):
    gate = with_token(keyed[0], run_token(keyed[0], lifetime=60))
    assert decided(gate) == "granted"
    later = time.time() + 62
    monkeypatch.setattr(time, "time", lambda: later)
    assert decided(gate) == "bad_token"


def test_the_token_says_who_runs_what_and_the_record_names_the_key(host, operator):
    grant_id = host.grant("tool:bank:send")
    wider = host.grant("tool:*", match_iss="https://example.org")
    thumbprint = operator.mint(host, issuer="")
    token = run_token(host, grant_id=grant_id, run_id="run-7", operator="wren")
    assert decided(with_token(host, token, GRANTGATE_RUN_ID="run-8", OPERATOR_ID="root")) == "granted"
    assert decided(with_token(host, token, GRANT_ID=wider)) == "bad_token"
    assert decided(with_token(host, run_token(host), GRANT_ID=grant_id)) == "bad_token"
    record = host.records()[0]
    assert [record[it] for it in ("thumbprint", "run_id", "operator", "grant_id")] == [
        thumbprint, "run-7", "wren", grant_id,
    ]  # fmt: skip


@pytest.mark.parametrize("enforcement", ["permissive", "shadow", "enforced"])
def test_the_name_alone_is_not_enough_in_any_mode(host, new_host, operator, enforcement):
    host.grant("tool:*", enforcement=enforcement)
    operator.mint(host)
    operator.trust(new_host), copy_store(host, new_host)
    ticket = new_host.gate().authorize("bank", "send")
    assert (ticket.allowed, ticket.decision.code) == (False, "no_proof")
    assert not new_host.checker().is_active()
    assert with_token(new_host, run_token(host)).authorize("bank", "send").allowed


def test_a_proxy_started_by_hand_proves_itself_with_the_key_file(host, operator):
    host.grant("tool:*")
    thumbprint = operator.mint(host)
    assert denial_of(host.proxy().call("echo")) is None
    assert host.records()[0]["thumbprint"] == thumbprint
    key_paths(host.home, AGENT)[thumbprint].unlink()
    proxy = host.proxy()
    assert denial_of(proxy.call("echo")) == "no_proof"
    assert proxy.calls_run() == []


@pytest.mark.parametrize("secret", [lambda: new_key(AGENT).d, lambda: "A" * 43, lambda: None])
def test_a_file_without_the_private_half_proves_nothing(host, operator, secret):
    thumbprint = operator.mint(host)
    path = key_paths(host.home, AGENT)[thumbprint]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"d": secret()}))
    assert decided(host.gate()) == "no_proof"


def test_deleting_the_binding_does_not_free_the_name(host, operator):
    thumbprint = operator.mint(host)
    path = key_paths(host.home, AGENT)[thumbprint]
    delete(host, KEY)
    assert decided(host.gate()) == "key_unverified"
    path.unlink()
    assert decided(host.gate()) == "key_unverified"


def test_a_host_that_trusts_nobody_says_what_to_run(host, new_host, operator):
    operator.mint(host)
    copy_store(host, new_host), copy_key_files(host, new_host)
    gate = new_host.gate()
    assert "grantgate key trust" in gate.authorize("bank", "send").reason
    assert decided(new_host.gate(OTHER)) == "permissive"
    operator.trust(new_host)
    assert decided(gate) == "permissive"


def test_a_remote_caller_needs_a_token(keyed):
    host = keyed[0]

    def remotely(subject, token=None):
        with Gate(environ=host.env, claim=Claim(subject=subject, operator="x", token=token, token_only=True)) as gate:
            return decided(gate), gate.decider().policy.identity.subject

    assert remotely(AGENT)[0] == remotely("unkeyed")[0] == remotely(None)[0] == "bad_token"
    assert remotely("unkeyed", forge(new_key("unkeyed"), sub="unkeyed"))[0] == "key_unverified"
    assert remotely(None, forge(keyed[1], sub=""))[0] == "key_unverified"
    assert remotely(AGENT, run_token(host)) == remotely(None, run_token(host)) == ("granted", AGENT)


def test_a_host_with_only_the_key_file_issues_tokens(keyed, host):
    assert run_token(host) is None
    save_key(host.home, keyed[1])
    assert decided(with_token(keyed[0], run_token(host))) == "granted"
    assert {path.name for path in host.home.path.iterdir()}.isdisjoint(["store.db", "follows"])


def test_match_thumbprint_is_honoured_through_a_rotation(host, operator):
    old = operator.mint(host)
    host.grant("tool:*", sub=None, match_thumbprint=old)
    new = operator.mint(host)
    # Both ways of proving take the key that the grant names, although it is the older one.
    assert decided(host.gate()) == decided(with_token(host, run_token(host))) == "granted"
    assert decided(with_token(host, forge(private_key(host, new)))) == "wrong_key"
    operator.revoke(host, old)
    assert decided(host.gate()) == "wrong_key"
    host.grant("tool:*", sub=None, match_thumbprint=new)
    assert decided(host.gate()) == "granted"


def test_match_iss_is_honoured(host, operator):
    host.grant("tool:*", match_iss="https://example.org")
    usual, other = operator.mint(host), operator.mint(host, issuer="https://example.net")
    assert decided(with_token(host, forge(private_key(host, usual)))) == "granted"
    claiming = forge(private_key(host, other), iss="https://example.org")
    assert decided(with_token(host, claiming)) == "wrong_key"


def test_rotation_overlaps_the_old_key_and_the_new(host, operator):
    host.grant("tool:*")
    old = operator.mint(host)
    running, by_hand = with_token(host, run_token(host)), host.gate()
    new = operator.mint(host)
    assert RunToken.parse(run_token(host)).thumbprint == new
    assert decided(running) == decided(by_hand) == "granted"
    operator.revoke(host, old)
    assert decided(running) == "key_revoked"
    assert decided(by_hand) == decided(with_token(host, run_token(host))) == "granted"
    assert not host.checker().is_revoked()


LOADED = """
import sys
from daemon_runtime import Gate
with Gate() as gate:
    assert gate.authorize("bank", "send").allowed
print(*(name for name in ("cryptography", "gnupg", "joserfc", "daemon_runtime.identity.proof") if name in sys.modules))
"""


@pytest.mark.parametrize(
    ("subject", "loaded"), [("unkeyed", []), (AGENT, ["cryptography", "daemon_runtime.identity.proof"])]
)
def test_a_gate_loads_only_what_it_needs(keyed, subject, loaded):
    host = keyed[0]
    env = host.env | {"AGENT_SUB": subject}
    assert subprocess.check_output([sys.executable, "-c", LOADED], env=env, text=True).split() == loaded
