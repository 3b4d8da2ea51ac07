"""Against a real Neotoma, where NEOTOMA_TEST_URL and NEOTOMA_TEST_TOKEN name one that may be filled with test data."""

import os

import pytest

from tests.store.contract import StoreContract

URL, TOKEN = os.environ.get("NEOTOMA_TEST_URL"), os.environ.get("NEOTOMA_TEST_TOKEN")

pytestmark = pytest.mark.skipif(not URL, reason="NEOTOMA_TEST_URL is not set")


class TestRealNeotoma(StoreContract):
    @pytest.fixture
    def store(self, host):
        host.env |= {"NEOTOMA_BASE_URL": URL, "NEOTOMA_BEARER_TOKEN": TOKEN}
        with host.store() as store:
            yield store
