"""Which files the home gets, who owns them, and how they reach the disk."""

import fcntl
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing

import pytest

from daemon_runtime.database import LocalDatabase
from daemon_runtime.home import write_atomically
from tests.home.support import TWO_PAYMENTS, call, listing, run_once
from tests.support.host import AGENT, Host
from tests.support.keys import Operator

READERS = [["doctor"], ["audit"], ["audit", "verify"], ["grant", "list"], ["grant", "show", AGENT], ["consent", "list"]]
READERS += [["check", AGENT, "bank:pay"], ["key", "list"], ["acl", "list"], ["operator", "list"]]

# Python itself may lie where the second user cannot read, so all is loaded before the user changes.
CALLS_AS_USER = """
import encodings.utf_8_sig, os, subprocess, sys
from daemon_runtime import Gate
from daemon_runtime.budget import ledger
from daemon_runtime.consent import broker, question
from daemon_runtime.policy.calls import Call

os.setgroups([]), os.setgid(int(sys.argv[2])), os.setuid(int(sys.argv[1]))
with Gate(sys.argv[3]) as gate:
    print(gate.authorize("bank", "pay").decision.code, bool(gate.begin(Call("bank", "wipe", {})).question))
"""


def test_commands_that_only_read_make_no_home(tmp_path):
    host = Host(tmp_path)
    for command in READERS:
        host.run(*command, status=None)
        assert listing(tmp_path) == [], command


def test_commands_that_only_read_add_nothing_to_a_home(host):
    host.grant(TWO_PAYMENTS, "tool:bank:echo")
    run_once(host, "echo")
    before = listing(host.folder)
    for command in READERS:
        host.run(*command)
        assert listing(host.folder) == before, command


@pytest.fixture
def service():
    """A host whose home belongs to `nobody`, in a folder that only root can write, as under /var/lib."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as a second user")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        host, user = Host(folder), pwd.getpwnam("nobody")
        os.chown(host.home.folder(), user.pw_uid, user.pw_gid)
        yield host, user
        host.close()


def test_root_never_leaves_a_service_users_home_unusable(service):
    host, user = service

    def calls_as_user():
        owners = {path.lstat().st_uid for path in [host.home.path, *host.home.path.rglob("*")]}
        assert owners == {user.pw_uid}, subprocess.check_output(["ls", "-lAR", host.home.path], text=True)
        command = [sys.executable, "-c", CALLS_AS_USER, str(user.pw_uid), str(user.pw_gid), AGENT]
        return subprocess.run(command, env=host.env, cwd="/", stdout=subprocess.PIPE, text=True, check=True).stdout

    with host.home.locked("worker"):
        host.grant(TWO_PAYMENTS, {"op": "tool:bank:wipe", "consent": "always"})
        with host.gate() as gate:
            assert call(gate, "pay") == "granted"
        for command in (["doctor"], ["consent", "list"], ["sync"], ["operator", "add", "ops"]):
            host.run(*command)
        with Operator() as operator:
            operator.mint(host, "egret")
        assert calls_as_user() == "granted True\n"
        host.run("home", "backup", "home.zip")
    shutil.rmtree(host.home.path)
    host.run("home", "restore", "home.zip")
    assert calls_as_user().startswith("limit ")
    assert (host.folder / "home.zip").stat().st_uid == 0
    os.chown(host.home.path / "budgets.db", 0, 0)
    assert f"chown -R {user.pw_uid}" in host.run("doctor", status=1).stdout


def test_where_the_system_has_a_full_sync_it_is_used(host, monkeypatch):
    """macOS is played by a system call that notes the files."""
    synced = set()
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda file, command: command == 51 and synced.add(os.fstat(file).st_ino))
    host.grant(TWO_PAYMENTS)
    synced.clear()
    write_atomically(host.home.path / "note", b"text")
    assert synced == {path.stat().st_ino for path in (host.home.path, host.home.path / "note")}
    assert host.gate().authorize("bank", "pay")
    assert {path.stat().st_ino for path in [host.home.path / "journal", *host.home.path.glob("journal/*")]} <= synced
    with closing(LocalDatabase(host.home, "budgets.db", "")) as database:
        assert database.query("PRAGMA fullfsync") == [(1,)]
