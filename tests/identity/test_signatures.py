"""Every kind of signature that gpg can hand us, on a binding and on a revocation."""

from contextlib import ExitStack

import pytest

from daemon_runtime.admin.keys import registry, trust
from daemon_runtime.admin.keys.minting import new_key
from daemon_runtime.identity.key_files import save_key
from daemon_runtime.identity.statements import Binding, Revocation, Signed, text_of
from daemon_runtime.store.protocol import Change
from tests.identity.helpers import PAST, decided
from tests.support.host import Host
from tests.support.keys import Operator
from tests.support.unchecked import commit

NOW = "2020-01-01T00:00:00Z"


def together(*operators):
    return lambda text: "".join(operator.sign(text) for operator in operators)


def with_subkey(operator):
    operator.gpg("--quick-add-key", operator.fingerprint, "ed25519", "sign")
    return operator


@pytest.fixture(scope="module")
def world(tmp_path_factory, operator, stranger):
    """One host, with two subjects for each kind of signature: one bound by it, and one revoked by it."""
    with ExitStack() as stack:
        second, revoked, subkeyed, revoked_subkey = (stack.enter_context(Operator(name)) for name in "abcd")
        expired = stack.enter_context(Operator("e", expires="1y", made_at=PAST))
        old = stack.enter_context(Operator("f", made_at=PAST))
        with_subkey(subkeyed), with_subkey(revoked_subkey)
        signers = {
            "good": operator.sign,
            "signing subkey": subkeyed.sign,
            "dated 2040": lambda text: operator.sign(text, "--faked-system-time", "20400101T000000!"),
            "tampered": lambda text: operator.sign(text.replace("2020", "2021")),
            "unknown key": stranger.sign,
            "expired key": expired.sign,
            "revoked key": revoked.sign,
            "revoked subkey": revoked_subkey.sign,
            "expired signature": lambda text: old.sign(text, "--default-sig-expire", "1d"),
            "empty": lambda text: "",
            "junk": lambda text: "junk\n[GNUPG:] GOODSIG",
            "truncated": lambda text: operator.sign(text)[:90],
            "inline message": lambda text: operator.gpg("--armor", "--sign", input=text.encode()).decode(),
            "clear-signed message": lambda text: operator.gpg("--clearsign", input=text.encode()).decode(),
            "good A, good B": together(operator, second),
            "good A twice": lambda text: operator.sign(text) * 2,
            "unknown, good A": together(stranger, operator),
            "good A, unknown": together(operator, stranger),
            "revoked, good A": together(revoked, operator),
            "good A, revoked": together(operator, revoked),
            "text mode": lambda text: operator.sign(text, "--textmode"),
            "SHA-1": lambda text: operator.sign(text, "--digest-algo", "SHA1"),
        }
        host = Host(tmp_path_factory.mktemp("signatures"))
        stack.callback(host.close)
        changes = []

        def state(statement, sign):
            signed = Signed(statement, text_of(statement), sign(text_of(statement)))
            changes.append(Change(signed.entity_type, signed.fields()))

        for case, sign in signers.items():
            for subject, sign_binding in ((f"bound: {case}", sign), (f"revoked: {case}", operator.sign)):
                save_key(host.home, key := new_key(subject))
                about = {"agent_sub": subject, "thumbprint": key.public.thumbprint, "created_at": NOW}
                state(Binding(**about, public_key=key.public), sign_binding)
            state(Revocation(**about), sign)
        revoked_subkey.gpg(
            "--command-fd", "0", "--edit-key", revoked_subkey.fingerprint, input=b"key 1\nrevkey\ny\n0\n\ny\nsave\n"
        )
        for it in (operator, second, revoked, subkeyed, revoked_subkey, expired, old):
            it.trust(host)
        trust.trust(host.location, revoked.certificate())
        with host.store() as store:
            commit(store, changes)
        yield host, registry.local_keys(host.location)


GOOD = ["good", "signing subkey", "dated 2040"]
LAPSED = {"expired key": "has expired", "revoked key": "is revoked", "revoked subkey": "is revoked"}
BAD = {
    "tampered": "altered after it was signed",
    "unknown key": "signer is not trusted",
    "expired signature": "signature has expired",
    "empty": "not signed",
    "junk": "not a detached one",
    "truncated": "not a detached one",
    "inline message": "not a detached one",
    "clear-signed message": "not a detached one",
    "good A, good B": "several signatures",
    "good A twice": "several signatures",
    "unknown, good A": "several signatures",
    "good A, unknown": "several signatures",
    "revoked, good A": "several signatures",
    "good A, revoked": "several signatures",
    "text mode": "text mode",
    "SHA-1": "weak or damaged",
}


@pytest.mark.parametrize("case", GOOD)
def test_a_good_signature_binds_and_revokes(world, case):
    host, _ = world
    assert decided(host.gate(f"bound: {case}")) == "permissive"
    assert decided(host.gate(f"revoked: {case}")) == "key_revoked"


@pytest.mark.parametrize(("case", "cause"), LAPSED.items())
def test_a_lapsed_signer_binds_nothing_and_its_revocations_stand(world, case, cause):
    host, _ = world
    ticket = host.gate(f"bound: {case}").authorize("bank", "send")
    assert ticket.decision.code == "key_unverified"
    assert cause in ticket.reason
    assert decided(host.gate(f"revoked: {case}")) == "key_revoked"


@pytest.mark.parametrize(("case", "cause"), BAD.items())
def test_any_other_signature_does_neither_and_is_shown(world, case, cause):
    host, found = world
    ticket = host.gate(f"bound: {case}").authorize("bank", "send")
    assert ticket.decision.code == "key_unverified"
    assert cause in ticket.reason
    assert "grantgate key" in ticket.reason
    assert decided(host.gate(f"revoked: {case}")) == "permissive"
    shown = {fault.subject: fault.problem for fault in found.faults}
    assert cause in shown[f"bound: {case}"]
    assert cause in shown[f"revoked: {case}"]
