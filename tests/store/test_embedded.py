import sqlite3
import stat

import pytest

from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.store.contract import StoreContract
from daemon_runtime.store.location import locate
from tests.store.grant_commands import GrantCommands


class TestEmbedded(StoreContract, GrantCommands):
    @pytest.fixture
    def store(self, host):
        with host.store() as store:
            yield store


def test_the_home_and_its_files_are_private(host):
    host.grant("tool:*")
    # Held, since a worker's files would come and go under the listing.
    with host.home.locked("worker"):
        host.gate().authorize("bank", "echo")
        for path in [host.home.path, *host.home.path.rglob("*")]:
            assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_a_newer_format_is_refused(host):
    host.grant("tool:*")
    with sqlite3.connect(host.home.path / "store.db") as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (1,)
        connection.execute("PRAGMA user_version = 2")
    assert "upgrade grantgate" in host.gate().authorize("bank", "echo").reason


def test_a_token_without_a_url_is_an_error(host):
    with pytest.raises(InputError, match="without NEOTOMA_BASE_URL"):
        locate(host.env | {"NEOTOMA_BEARER_TOKEN": "t"})


def test_a_home_keeps_to_its_remote_store(host):
    locate(host.env | {"GRANTGATE_STORE": "postgresql://user:hunter2@db.example/gate?password=hunter2"}).remember()
    assert host.location.url == "postgresql://db.example/gate"
    assert host.gate().authorize("bank", "echo").decision.code == "no_policy"
    with pytest.raises(StoreError, match="no credentials"):
        host.grant("tool:*")


def test_an_unknown_scheme_names_the_remedy(host):
    assert "no back end opens `mysql:`" in host.run("grant", "list", status=2, GRANTGATE_STORE="mysql://x").stderr
