from types import SimpleNamespace

import pytest
import respx

from tests.store.neotoma.fake import TOKEN, FakeNeotoma, serving

URL = "https://neotoma.example.org"


@pytest.fixture
def neotoma(host, monkeypatch):
    """The fake behind respx, as the host's store. No worker starts: it would be beyond respx's reach."""
    fake = FakeNeotoma()
    host.env |= {"NEOTOMA_BASE_URL": URL, "NEOTOMA_BEARER_TOKEN": TOKEN}
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=fake.pauses.append))
    with respx.mock(assert_all_called=False) as router, host.home.locked("worker"):
        # A thread that an earlier test left may still call its own server, which is no request of this test's.
        router.route(host="127.0.0.1").pass_through()
        router.route().side_effect = fake.handle
        yield fake
        fake.cut_streams()
        host.close()


@pytest.fixture
def store(host, neotoma):
    with host.store() as store:
        yield store


@pytest.fixture
def served(host):
    """The same fake on loopback, for commands, proxies and the worker."""
    fake = FakeNeotoma()
    with serving(fake) as url:
        host.env |= {"NEOTOMA_BASE_URL": url, "NEOTOMA_BEARER_TOKEN": TOKEN}
        yield fake
        host.close()
