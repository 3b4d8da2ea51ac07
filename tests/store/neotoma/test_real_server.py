"""Against a real Neotoma, where NEOTOMA_TEST_URL and NEOTOMA_TEST_TOKEN name one that may be filled with test data."""

import os

import pytest

from daemon_runtime.store.contract import StoreContract
from tests.store.grant_commands import GrantCommands

URL, TOKEN = os.environ.get("NEOTOMA_TEST_URL"), os.environ.get("NEOTOMA_TEST_TOKEN")


class TestRealNeotoma(StoreContract, GrantCommands):
    __test__ = bool(URL)

    @pytest.fixture
    def store(self, host):
        host.env |= {"NEOTOMA_BASE_URL": URL, "NEOTOMA_BEARER_TOKEN": TOKEN}
        with host.store() as store:
            yield store
