"""format_1/ is a home that the first release wrote, with each database as SQL. Never make it anew."""

import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from daemon_runtime.admin.operators import Operators
from daemon_runtime.audit.progress import Progress
from daemon_runtime.consent.broker import Broker
from daemon_runtime.identity.trust_database import TrustDatabase
from daemon_runtime.policy.calls import Call
from daemon_runtime.store.protocol import RecordQuery
from tests.home.support import backup_of, problems, run_once, stored_tools

FIXTURE = Path(__file__).with_name("format_1")


@pytest.fixture
def host(host):
    shutil.copytree(FIXTURE, host.home.path, ignore=shutil.ignore_patterns("*.sql"), dirs_exist_ok=True)
    for script in FIXTURE.glob("*.sql"):
        with closing(sqlite3.connect(host.home.path / f"{script.stem}.db", isolation_level=None)) as database:
            database.executescript(script.read_text())
            if script.stem == "budgets":
                database.execute("UPDATE spending SET spent_at = ?", (time.time(),))
    return host


def test_its_policy_budgets_prompts_and_operators_hold(host):
    assert run_once(host, "echo", "other", "pay", "pay") == ["granted", "not_granted", "granted", "limit"]
    assert host.gate().begin(Call("bank", "wipe", {})).question
    with closing(Broker.open(host.location)) as broker:
        assert [prompt.tool_name for prompt in broker.pending()] == ["wipe"]
    with closing(Operators(host.home)) as operators, closing(TrustDatabase(host.home)) as trust:
        assert (operators.find("ops").admin_of, trust.roots()) == (("*",), {})
    assert backup_of(host).exists()


def test_its_journals_ship_whole_with_the_outcomes_that_it_wrote_unescaped(host):
    assert stored_tools(host) == ["pay", "echo", "echo", "wipe", "other", "echo", "echo"]
    with host.store() as store, closing(Progress(host.home)) as progress:
        outcomes = [record.get("outcome") for record in store.records(RecordQuery())]
        assert outcomes == ["ok", "error", "error", "cancelled", None, "error", "ok"]
        assert (progress.set_aside(), problems(host)) == ([], [])


def test_after_one_call_the_loss_of_any_of_its_databases_is_noticed(host):
    run_once(host, "echo")
    (host.home.path / "budgets.db").unlink()
    assert run_once(host, "pay") == ["limit_unavailable"]
