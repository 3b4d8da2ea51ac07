import json
import stat
import sys
from pathlib import Path

import pytest
from joserfc.jwk import ECKey, OKPKey

from daemon_runtime.admin.keys import minting, trust
from daemon_runtime.admin.keys.findings import examine_keys
from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.identity.key_files import key_paths, save_key
from daemon_runtime.store.protocol import KEY, REVOCATION
from tests.identity.helpers import OTHER, copy_store, decided, entities, private_key, with_token
from tests.support.host import AGENT
from tests.support.keys import Operator


def signing(host, operator, *arguments, **options):
    return host.run("key", *arguments, "--sign-with", operator.fingerprint, **operator.env, **options)


def test_token_prints_what_a_gate_accepts_until_the_key_is_revoked(host, operator):
    host.grant("tool:bank:send")
    assert "no usable key" in host.run("key", "token", AGENT, status=2).stderr
    operator.mint(host)
    token = host.run("key", "token", AGENT, "--run-id", "run-7", "--operator", "ada").stdout.strip()
    gate = with_token(host, token)
    assert decided(gate) == "granted"
    assert [(it["run_id"], it["operator"]) for it in host.records()] == [("run-7", "ada")]
    assert not host.run("key", "token", AGENT, status=2, GRANTGATE_DISPATCHED="1").stdout
    operator.revoke(host)
    assert "no usable key" in host.run("key", "token", AGENT, status=2).stderr


def test_trust_mint_rotate_revoke_and_list(host, operator):
    assert host.json("key", "trust", operator.export()) == [
        {"fingerprint": operator.fingerprint, "state": "active", "expires_at": None, "name": "ops@example.org"}
    ]
    first = json.loads(signing(host, operator, "mint", AGENT, "--json").stdout)
    path = Path(first["key_file"])
    written = path.read_bytes()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert ECKey.import_key(json.loads(written)).thumbprint() == first["thumbprint"]
    [entity] = entities(host, KEY)
    assert (entity.snapshot["agent_sub"], entity.snapshot["thumbprint"]) == (AGENT, first["thumbprint"])
    assert json.loads(written)["d"] not in json.dumps(entity.snapshot)

    assert f"key revoke {first['thumbprint']}" in signing(host, operator, "mint", AGENT).stderr
    assert path.read_bytes() == written
    signing(host, operator, "revoke", first["thumbprint"], "--reason", "rotated\x1b[2J")
    assert [(it["state"], it["signed_by"]) for it in host.json("key", "list")] == [
        ("active", operator.fingerprint),
        ("revoked", operator.fingerprint),
    ]
    assert "rotated\\x1b[2J" in host.run("key", "list").stdout
    assert "1 active, 1 revoked" in host.run("doctor").stdout


def test_a_revocation_signed_ahead_is_published_without_the_operators_key(host, new_host, operator, stranger):
    operator.mint(host)
    signing(host, operator, "revoke", AGENT, "--out", "kill.json")
    assert decided(host.gate()) == "permissive"
    assert "exists already" in signing(host, operator, "revoke", AGENT, "--out", "kill.json", status=2).stderr
    file = host.folder / "kill.json"
    assert "checked no signature" in new_host.run("key", "publish", file).stderr

    altered = host.folder / "altered.json"
    altered.write_text(file.read_text().replace("heron", "egret"))
    assert "altered after it was signed" in host.run("key", "publish", altered, status=2).stderr
    assert entities(host, REVOCATION) == []
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    host.run("key", "publish", file)
    assert decided(host.gate()) == "key_revoked"


def test_a_forged_revocation_is_shown_and_can_be_discarded(host, new_host, operator, stranger):
    operator.mint(host)
    stranger.trust(new_host), copy_store(host, new_host), stranger.revoke(new_host)
    forged = host.put(REVOCATION, **entities(new_host, REVOCATION)[0].snapshot)
    assert decided(host.gate()) == "permissive"
    assert [(it["state"], it.get("entity_id")) for it in host.json("key", "list")] == [
        ("active", None),
        ("refused", forged),
    ]
    assert f"grantgate key discard {forged}" in host.run("doctor", status=1).stdout
    assert "not a refused statement" in host.run("key", "discard", entities(host, KEY)[0].entity_id, status=2).stderr
    host.run("key", "discard", forged)
    assert [finding.level for finding in examine_keys(host.location)] == ["ok"]


def test_a_thumbprint_may_start_with_a_dash(host, operator):
    key = next(key for key in iter(lambda: minting.new_key(AGENT), None) if key.public.thumbprint[0] == "-")
    operator.trust(host)
    signing(host, operator, "import", save_key(host.home, key))
    signing(host, operator, "revoke", key.public.thumbprint)
    assert decided(host.gate()) == "key_revoked"


def as_jwk(key, **fields):
    return {"sub": AGENT, "kid": "heron-1", **key.as_dict(private=True), **fields}


def as_pem(key, **fields):
    pems = {"private_key_pem": key.as_pem(True).decode(), "public_key_pem": key.as_pem(False).decode()}
    return {"sub": AGENT, "key_id": "heron-1", "algorithm": "ES256", **pems, **fields}


@pytest.mark.parametrize("form", [as_jwk, as_pem])
def test_an_existing_key_file_is_imported(host, operator, form):
    key, file = ECKey.generate_key("P-256"), host.folder / "heron.json"
    file.write_bytes(saved := b"\xef\xbb\xbf" + json.dumps(form(key), indent="\t").replace("\n", "\r\n").encode())
    operator.trust(host)
    signing(host, operator, "import", file)
    assert host.checker().decider().policy.identity.thumbprint == key.thumbprint()
    assert host.checker().is_active()
    assert private_key(host, key.thumbprint()).kid == "heron-1"
    assert file.read_bytes() == saved


def test_a_key_file_is_brought_to_another_host_without_signing(host, new_host, operator):
    thumbprint = operator.mint(host)
    operator.trust(new_host), copy_store(host, new_host)
    gate = new_host.gate()
    assert decided(gate) == "no_proof"
    new_host.run("key", "import", key_paths(host.home, AGENT)[thumbprint])
    assert decided(gate) == "permissive"


P256, ANOTHER = ECKey.generate_key("P-256"), ECKey.generate_key("P-256")
BAD_FILES = {
    "public only": ({"sub": AGENT, **P256.as_dict(private=False)}, "no private key"),
    "a list": ([], "no private key"),
    "no subject": (as_jwk(P256, sub=None), "add the agent's subject"),
    "a blank subject": (as_jwk(P256, sub=" "), "a subject has"),
    "halves that differ": (as_jwk(P256, d=ANOTHER.as_dict(private=True)["d"]), "matching"),
    "PEMs that differ": (as_pem(P256, public_key_pem=ANOTHER.as_pem(False).decode()), "matching"),
    "a number": (as_jwk(P256, x=5), "matching"),
    "P-384": (as_jwk(ECKey.generate_key("P-384")), "ES256"),
    "secp256k1": (as_pem(ECKey.generate_key("secp256k1")), "ES256"),
    "Ed25519": (as_pem(OKPKey.generate_key("Ed25519")), "ES256"),
    "an Ed25519 JWK": (as_jwk(OKPKey.generate_key("Ed25519")), "ES256"),
    "encrypted": (as_pem(P256, private_key_pem=P256.as_pem(True, "secret").decode()), "unencrypted"),
    "public for private": (as_pem(P256, private_key_pem=P256.as_pem(False).decode()), "matching"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_key_file_is_refused(tmp_path, case):
    fields, message = BAD_FILES[case]
    (file := tmp_path / "key.json").write_text(json.dumps(fields))
    with pytest.raises(InputError, match=message):
        minting.read_key_file(file)


def test_a_key_is_bound_to_one_subject_and_never_after_its_revocation(host, operator):
    thumbprint = operator.mint(host)
    path = key_paths(host.home, AGENT)[thumbprint]
    (twin := host.folder / "twin.json").write_text(path.read_text().replace(AGENT, OTHER))
    assert f"belongs to {AGENT}" in signing(host, operator, "import", twin, status=2).stderr
    operator.revoke(host)
    assert "that is final" in signing(host, operator, "import", path, status=2).stderr


@pytest.mark.parametrize("subject", ["../../outside", "Heron@example.org", "héron 🙂", "x" * 500])
def test_any_subject_gets_a_folder_of_its_own_in_the_home(host, subject):
    save_key(host.home, minting.new_key(AGENT))
    path = save_key(host.home, minting.new_key(subject))
    assert path.parent.parent == host.home.path / "keys"
    assert list(key_paths(host.home, subject).values()) == [path]
    assert len({folder.name.lower() for folder in path.parent.parent.iterdir()}) == 2


def test_a_mint_that_fails_leaves_nothing_behind(host, operator, stranger, monkeypatch):
    operator.trust(host)
    assert "grantgate key trust" in signing(host, stranger, "mint", AGENT, status=2).stderr
    assert "not UTF-8" in signing(host, operator, "mint", AGENT, "--issuer", "\udcff", status=2).stderr
    # gpg would take its default key in place of one that it lacks.
    lacking = host.run("key", "mint", AGENT, "--sign-with", stranger.fingerprint, status=2, **operator.env)
    assert "gpg --list-secret-keys" in lacking.stderr

    def refuse(changes):
        raise StoreError("read-only")

    monkeypatch.setenv("GNUPGHOME", str(operator.folder))
    with host.store() as store, pytest.raises(StoreError):
        monkeypatch.setattr(store, "write", refuse)
        minting.bind(store, minting.new_key(AGENT), operator.fingerprint)
    assert (entities(host, KEY), key_paths(host.home, AGENT)) == ([], {})


def test_signing_uses_the_operators_own_set_up_and_verifying_does_not(host):
    with Operator("wren") as operator:
        (operator.folder / "gpg.conf").write_text("textmode\ndefault-sig-expire 1d\n")
        # The key is in the user's keyring, and is not trusted for that.
        assert "not trusted" in signing(host, operator, "mint", AGENT, status=2).stderr
        operator.trust(host)
        spaced = " ".join(operator.fingerprint[at : at + 4] for at in range(0, 40, 4)).lower()
        host.run("key", "mint", AGENT, "--sign-with", spaced, **operator.env)
        assert b"sig expires" not in operator.gpg(
            "--list-packets", input=entities(host, KEY)[0].snapshot["signature"].encode()
        )
        trust.trust(host.location, operator.certificate())
        assert "is revoked on this host" in signing(host, operator, "mint", AGENT, status=2).stderr


@pytest.mark.parametrize(
    "save",
    [
        lambda operator: operator.gpg("--export"),
        lambda operator: b"\xef\xbb\xbf" + operator.export().read_bytes().replace(b"\n", b"\r\n"),
        lambda operator: b"Here is my key:\n\n" + operator.export().read_bytes() + b"\nRegards\n",
    ],
)
def test_a_public_key_is_read_as_people_save_it(host, operator, save):
    (file := host.folder / "key").write_bytes(save(operator))
    trust.trust(host.location, file)
    assert [signer.fingerprint for signer in trust.trusted(host.location)] == [operator.fingerprint]


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda operator: operator.gpg("--armor", "--export-secret-keys"), "holds a secret key"),
        (lambda operator: next(operator.folder.glob("openpgp-revocs.d/*")).read_bytes(), "remove the colon"),
        (lambda operator: operator.certificate().read_bytes(), "nor a revocation of a trusted one"),
        (lambda operator: b"", "no OpenPGP public key"),
        (lambda operator: b"junk" * 200_000, "no OpenPGP public key"),
        (lambda operator: b"\0" * (2 << 20), "larger than 1 MiB"),
    ],
)
def test_what_is_no_public_key_is_not_pinned(host, operator, save, message):
    (file := host.folder / "key").write_bytes(save(operator))
    with pytest.raises(InputError, match=message):
        trust.trust(host.location, file)
    assert trust.trusted(host.location) == []


def test_only_those_who_use_keys_need_gnupg(host, operator):
    without = {"PATH": str(Path(sys.executable).parent)}
    assert "gnupg" not in host.run("doctor", **without).stdout.lower().replace(str(host.folder).lower(), "")
    assert "apt install gnupg" in host.run("key", "trust", operator.export(), status=2, **without).stderr
    assert "apt install gnupg" in signing(host, operator, "mint", AGENT, status=2, **without).stderr


def test_an_agent_may_not_choose_whom_the_host_trusts(host, operator):
    assert "dispatched agent" in host.run("key", "trust", operator.export(), status=2, GRANTGATE_DISPATCHED="1").stderr


def test_doctor_finds_a_key_file_that_others_can_read(host, operator):
    thumbprint = operator.mint(host)
    key_paths(host.home, AGENT)[thumbprint].chmod(0o644)
    assert any("chmod 600" in it.detail and it.level == "fail" for it in examine_keys(host.location))
