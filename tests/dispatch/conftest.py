from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.dispatch.support import Bench
from tests.support.keys import Operator


@pytest.fixture
def bench(host):
    bench = Bench(host)
    with bench.api:
        yield bench


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


@pytest.fixture(scope="session")
def operator():
    with Operator() as operator:
        yield operator
