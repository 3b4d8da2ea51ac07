import itertools
import shutil

import pytest

from tests.support.host import Host
from tests.support.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def url(postgres):
    return postgres.database()


@pytest.fixture
def host_on(tmp_path):
    """Makes a home of its own for each call."""
    hosts, numbers = [], itertools.count()

    def make(url):
        hosts.append(Host(tmp_path / f"host-{next(numbers)}", GRANTGATE_STORE=url))
        return hosts[-1]

    yield make
    for host in hosts:
        host.close()
        # A worker ends when its home is gone, and would otherwise wait for this server to come back.
        shutil.rmtree(host.home.path, ignore_errors=True)


@pytest.fixture
def operator(host_on, url):
    return host_on(url)


@pytest.fixture
def agent_host(host_on, postgres, url):
    """Makes a home with an agent-host role of its own for each call."""
    return lambda: host_on(postgres.agent_url(url))
