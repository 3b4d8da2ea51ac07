from contextlib import closing

import pytest

from tests.consent.support import Office


@pytest.fixture
def office(host):
    # No worker starts while its lock is held, and these tests read the journals.
    with host.home.locked("worker"), closing(Office(host)) as office:
        yield office
