import pytest

from tests.support.host import Host
from tests.support.keys import Operator


@pytest.fixture(scope="session")
def operator():
    """Shared: no test changes its key."""
    with Operator() as operator:
        yield operator


@pytest.fixture(scope="session")
def stranger():
    with Operator("stranger") as stranger:
        yield stranger


@pytest.fixture
def new_host(tmp_path):
    """Another home, with an embedded store of its own."""
    host = Host(tmp_path / "new")
    yield host
    host.close()
