import gc
import os
from functools import cache
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

# The tests build many objects and few cycles.
gc.set_threshold(50_000)

pytest.register_assert_rewrite("tests.support", "tests.store.grant_commands", "daemon_runtime.store.contract")

from tests.support.host import Host  # noqa: E402

Host.forks = True

SLOWEST = {
    "tests/console/test_browser.py",
    "tests/dispatch/test_sandbox.py",
    "tests/gateway/test_backlog.py",
    "tests/gateway/test_conformance.py",
    "tests/test_docs.py",
    "tests/test_packaging.py",
}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis mixes in the constants of whichever of our modules are loaded, so that a seed's examples would depend on
# which tests ran before. It has no setting for that.
mock.patch.object(providers, "_get_local_constants", cache(providers.Constants)).start()


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no core idles while the last of them ends."""
    items.sort(key=lambda item: item.nodeid.partition("::")[0] not in SLOWEST)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_real_home(monkeypatch, tmp_path):
    """No test can reach the developer's own home, store or identity."""
    for name in list(os.environ):
        ours = name.startswith(("GRANTGATE_", "NEOTOMA_", "ATELES_")) and not name.startswith("NEOTOMA_TEST_")
        if ours or name in ("AGENT_SUB", "GRANT_ID", "OPERATOR_ID"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GRANTGATE_HOME", str(tmp_path / "home"))


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    yield host
    host.close()


@pytest.fixture
def anyio_backend():
    return "asyncio"
