"""A revocation binds the next call, nobody can forge one, and nothing undoes one."""

import json
import os
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from daemon_runtime.admin.keys import registry, trust
from daemon_runtime.admin.keys.findings import examine_keys
from daemon_runtime.store.protocol import KEY, REVOCATION, Change
from daemon_runtime.sync.refresh import refresh
from tests.identity.helpers import (
    OTHER,
    PAST,
    copy_key_files,
    copy_store,
    decided,
    delete,
    edit,
    entities,
    with_token,
)
from tests.support.configs import write_config
from tests.support.host import AGENT
from tests.support.keys import Operator, run_token
from tests.support.peers import need
from tests.support.wire import denial_of


def failures(host):
    return [finding.detail for finding in examine_keys(host.location) if finding.level == "fail"]


def hook(host, **env):
    event = json.dumps({"tool_name": "WebSearch", "tool_input": {"query": "herons"}})
    return json.loads(host.run("hook", input=event, AGENT_SUB=AGENT, **env).stdout)["hookSpecificOutput"]


def test_proxies_the_hook_and_a_checker_honour_it_on_the_next_call(host, operator):
    host.grant("tool:*", "builtin:WebSearch")
    thumbprint = operator.mint(host)
    token = run_token(host)
    proxies, checker = [host.proxy(), host.proxy(GRANTGATE_RUN_TOKEN=token)], host.checker()
    assert [denial_of(proxy.call("echo")) for proxy in proxies] == [None, None]
    assert hook(host, GRANTGATE_RUN_TOKEN=token)["permissionDecision"] == "allow"
    assert checker.is_active()

    operator.revoke(host)
    assert [denial_of(proxy.call("send")) for proxy in proxies] == ["key_revoked", "key_revoked"]
    assert [proxy.calls_run() for proxy in proxies] == [["echo"], ["echo"]]
    assert "revoked" in hook(host, GRANTGATE_RUN_TOKEN=token)["permissionDecisionReason"]
    assert checker.is_revoked()
    assert checker.check_tool("bank", "echo") == (False, None)
    assert {record["thumbprint"] for record in host.records()} == {thumbprint}


def test_the_dispatcher_starts_nothing_for_a_revoked_key(host, operator):
    host.grant("tool:*")
    operator.mint(host), operator.revoke(host)
    config = write_config(host, bank=["true"])
    done = host.run("dispatch", AGENT, "--mcp-config", config, "--claude", need("true"), input="hello", status=None)
    assert done.returncode != 0
    assert "it is revoked" in done.stderr


@pytest.mark.parametrize("enforcement", ["permissive", "shadow", "enforced"])
def test_a_subject_without_a_live_key_is_denied_until_a_new_one_is_minted(host, operator, enforcement):
    host.grant("tool:*", enforcement=enforcement)
    operator.mint(host), operator.mint(host)
    gate, old = host.gate(), with_token(host, run_token(host))
    operator.revoke(host)
    assert decided(gate) == "key_revoked"
    operator.mint(host)
    assert gate.authorize("bank", "send").allowed
    assert decided(old) == "key_revoked"


def copy_database(source, target):
    with closing(sqlite3.connect(source)) as reading, closing(sqlite3.connect(target)) as writing:
        reading.backup(writing)


UNDOINGS = {
    "deleting the revocation": lambda host: delete(host, REVOCATION),
    "deleting the binding": lambda host: delete(host, KEY),
    "deleting both": lambda host: delete(host, KEY, REVOCATION),
    "blanking the signature": lambda host: edit(host, entities(host, REVOCATION)[0], signature=None),
    "editing the statement": lambda host: edit(host, entities(host, REVOCATION)[0], statement="{}"),
    "editing the subject": lambda host: edit(host, entities(host, REVOCATION)[0], agent_sub=OTHER),
    "rolling the store back": lambda host: copy_database(host.folder / "backup.db", host.home.path / "store.db"),
    "unpinning the signer": lambda host: trust.distrust(host.location, trust.trusted(host.location)[0].fingerprint),
}


@pytest.mark.parametrize("undoing", UNDOINGS)
def test_nothing_brings_the_key_back(host, operator, undoing):
    host.grant("tool:*")
    operator.mint(host)
    running, token = host.gate(), run_token(host)
    copy_database(host.home.path / "store.db", host.folder / "backup.db")
    operator.revoke(host)
    UNDOINGS[undoing](host)
    for _ in ("before a refresh", "after it"):
        assert decided(running) == decided(host.gate()) == decided(with_token(host, token)) == "key_revoked"
        with host.store() as store:
            refresh(store)


def test_a_store_that_was_rolled_back_is_still_read_when_it_reaches_the_same_version(host, operator):
    operator.mint(host)
    revocations = operator.sign_revocations(host)
    copy_database(host.home.path / "store.db", host.folder / "backup.db")
    host.put("gate_setting", setting="unrelated", value="1")
    UNDOINGS["rolling the store back"](host)
    with host.store() as store:
        registry.publish(store, revocations)
    assert decided(host.gate()) == "key_revoked"


def test_a_lost_revocation_is_reported_and_can_be_published_again(host, operator):
    operator.mint(host), operator.revoke(host)
    [before] = entities(host, REVOCATION)
    delete(host, REVOCATION)
    assert "grantgate key publish" in failures(host)[0]
    host.run("key", "publish")
    assert (entities(host, REVOCATION), failures(host)) == ([before], [])


def test_a_new_host_honours_a_revocation_whose_binding_is_gone_and_whose_fields_were_edited(host, new_host, operator):
    operator.mint(host), operator.revoke(host)
    delete(host, KEY)
    edit(host, entities(host, REVOCATION)[0], agent_sub=OTHER)
    operator.trust(new_host), copy_store(host, new_host)
    assert decided(new_host.gate()) == "key_revoked"
    assert decided(new_host.gate(OTHER)) == "permissive"


def test_the_signers_expiry_ends_its_bindings_and_not_its_revocations(host, new_host, monkeypatch):
    with Operator(expires="1y", made_at=PAST) as operator:
        with monkeypatch.context() as in_2020:
            in_2020.setattr(time, "time", lambda: 1_580_000_000.0)
            operator.mint(host), operator.mint(host, OTHER), operator.revoke(host)
            running = host.gate(OTHER)
            assert decided(running) == "permissive"
        operator.trust(new_host), copy_store(host, new_host), copy_key_files(host, new_host)
        for it in (host, new_host):
            assert decided(it.gate()) == "key_revoked"
            assert "has expired" in it.gate(OTHER).authorize("bank", "send").reason
        assert decided(running) == "key_unverified"

        operator.set_clock(None)
        operator.gpg("--quick-set-expire", operator.fingerprint, "10d")
        operator.trust(host)
        assert (decided(running), decided(host.gate())) == ("permissive", "key_revoked")
        assert any("expires in 10d" in finding.detail for finding in examine_keys(host.location))


def test_revoking_an_operator_ends_the_keys_that_it_vouched_for(host, operator):
    with Operator("leaver") as leaver:
        operator.mint(host, "wren"), operator.mint(host, OTHER), leaver.mint(host), leaver.revoke(host, OTHER)
        gate = host.gate()
        assert decided(gate) == "permissive"
        trust.trust(host.location, leaver.certificate())
        trust.trust(host.location, leaver.certificate())
        assert "is revoked" in gate.authorize("bank", "send").reason
        # An export from before the revocation takes nothing back, by either road.
        leaver.trust(host)
        assert decided(gate) == "key_unverified"
        trust.distrust(host.location, leaver.fingerprint), leaver.trust(host)
        assert decided(gate) == "key_unverified"
    assert decided(host.gate(OTHER)) == "key_revoked"
    assert decided(host.gate("wren")) == "permissive"


def test_a_binding_replayed_as_a_revocation_revokes_nothing(host, operator):
    operator.mint(host)
    host.put(REVOCATION, **entities(host, KEY)[0].snapshot)
    assert decided(host.gate()) == "permissive"
    assert "signed for the type agent_key" in failures(host)[0]


def test_a_binding_replayed_for_another_subject_binds_nothing(host, operator):
    operator.mint(host)
    host.put(KEY, **entities(host, KEY)[0].snapshot | {"agent_sub": OTHER, "statement_id": "replay"})
    assert decided(host.gate(OTHER)) == "key_unverified"
    assert decided(with_token(host, run_token(host), OTHER)) == "bad_token"
    assert decided(host.gate()) == "permissive"
    assert "`agent_sub` is not what was signed" in failures(host)[0]


def test_a_forged_binding_does_not_get_another_agents_key_revoked(host, operator):
    operator.mint(host, OTHER)
    theirs = entities(host, KEY)[0].snapshot
    operator.mint(host)
    forged = {"agent_sub": AGENT, "statement_id": "forged", "statement": theirs["statement"].replace(OTHER, AGENT)}
    host.put(KEY, **theirs | forged)
    operator.revoke(host)
    assert decided(host.gate(OTHER)) == "permissive"
    assert decided(host.gate()) == "key_revoked"


def test_a_revocation_replayed_for_another_key_revokes_nothing_more(host, operator):
    operator.mint(host), operator.revoke(host)
    replay = {"agent_sub": OTHER, "thumbprint": operator.mint(host, OTHER), "statement_id": "replay"}
    host.put(REVOCATION, **entities(host, REVOCATION)[0].snapshot | replay)
    assert decided(host.gate(OTHER)) == "permissive"
    assert "is not what was signed" in failures(host)[0]


def test_swapping_the_public_key_of_a_binding_admits_nobody(host, new_host, operator, stranger):
    operator.mint(host), stranger.mint(new_host)
    theirs = entities(new_host, KEY)[0].snapshot
    edit(host, entities(host, KEY)[0], public_key=theirs["public_key"], thumbprint=theirs["thumbprint"])
    assert decided(with_token(host, run_token(new_host))) == "bad_token"
    assert decided(host.gate()) == "key_unverified"


@pytest.mark.parametrize("statement", [7, ["x"], "[" * 10_000, "x" * 100_000, '{"statement": "other"}'])
def test_a_malformed_revocation_is_shown_and_harms_nobody(host, operator, statement):
    thumbprint = operator.mint(host)
    host.put(REVOCATION, statement_id="x", agent_sub=AGENT, thumbprint=thumbprint, statement=statement, signature="x")
    assert decided(host.gate()) == "permissive"
    assert "grantgate key discard" in failures(host)[0]


@pytest.fixture
def gpg_runs(host, tmp_path, monkeypatch):
    """Counts the runs of gpg by this process and by the worker, from the moment that it is called."""

    def watch():
        (folder := tmp_path / "bin").mkdir()
        (log := folder / "runs").touch()
        (folder / "gpg").write_text(f'#!/bin/sh\necho "$*" >> {log}\nexec {need("gpg")} "$@"\n')
        (folder / "gpg").chmod(0o700)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        host.env["PATH"] = os.environ["PATH"]
        return lambda: log.read_text().splitlines()

    return watch


def test_no_call_runs_gpg_and_no_statement_is_checked_twice(host, operator, gpg_runs):
    operator.mint(host), operator.mint(host, OTHER)
    revocations = operator.sign_revocations(host, OTHER)
    runs = gpg_runs()
    gates = [host.gate(), with_token(host, run_token(host))]
    host.grant("tool:*")
    assert [decided(gate) for gate in gates] == ["granted", "granted"]
    assert runs() == []
    with host.store() as store:
        registry.publish(store, revocations)
    assert sum("--verify" in run for run in runs()) == 1


def test_a_revocation_that_is_not_checked_yet_already_denies(host, operator):
    operator.mint(host)
    [revocation] = operator.sign_revocations(host)
    with host.store() as store:
        store.write([Change(REVOCATION, revocation.fields())])
    decider = host.checker().decider()
    assert decider.blocked.code == "key_pending"
    assert "grantgate sync" in decider.blocked.reason


def test_a_call_waits_for_a_verdict_that_is_on_its_way(host, operator, stranger, new_host):
    operator.mint(host)
    stranger.trust(new_host), copy_store(host, new_host)
    [forged] = stranger.sign_revocations(new_host)
    codes = []
    caller = threading.Thread(target=lambda: codes.append(host.checker().is_active()))
    with host.store() as store, host.home.locked("keys"):
        store.write([Change(REVOCATION, forged.fields())])
        caller.start()
        time.sleep(1.2)
    registry.local_keys(host.location)
    caller.join()
    assert codes == [True]


def test_without_gpg_a_revocation_denies_and_is_kept_until_it_can_be_checked(host, operator, monkeypatch):
    operator.mint(host), operator.mint(host, OTHER)
    revocations = operator.sign_revocations(host)
    with monkeypatch.context() as without_gpg, host.store() as store:
        without_gpg.setenv("PATH", "")
        registry.publish(store, revocations)
        delete(host, REVOCATION)
        assert "apt install gnupg" in host.checker().decider().blocked.reason
        assert host.checker(OTHER).is_active()
        # Trying again must not look like a change of policy, which would wake the worker to try again.
        before = store.policy_stamp()
        refresh(store)
        assert store.policy_stamp() == before
        assert "apt install gnupg" in failures(host)[0]
    with host.store() as store:
        refresh(store)
    assert decided(host.gate()) == "key_revoked"


def test_a_gpg_that_hangs_is_stopped_and_gives_no_verdict(host, operator, tmp_path, monkeypatch):
    operator.mint(host)
    revocations = operator.sign_revocations(host)
    (tmp_path / "gpg").write_text(
        f'#!/bin/sh\ncase "$*" in *--verify*) exec sleep 600;; esac\nexec {need("gpg")} "$@"\n'
    )
    (tmp_path / "gpg").chmod(0o700)
    with host.store() as store:
        with monkeypatch.context() as hanging:
            hanging.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
            hanging.setattr("daemon_runtime.identity.openpgp._PATIENCE_SECONDS", 1)
            registry.publish(store, revocations)
        assert host.checker().decider().blocked.code == "key_unverified"
        refresh(store)
    assert host.checker().is_revoked()
