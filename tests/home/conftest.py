import pytest


@pytest.fixture
def host(host):
    """No worker starts in this home, so only the test moves its files."""
    with host.home.locked("worker"):
        yield host
