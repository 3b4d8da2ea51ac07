import pytest

from tests.console.calls import ASKS
from tests.support.serving import serving


@pytest.fixture
def wire(host):
    """A proxy whose agent needs consent for every tool that is not read-only."""
    host.grant(ASKS)
    return host.proxy()


@pytest.fixture
def server(host):
    with serving(host) as server:
        yield server
