import pytest

from tests.support.keys import Operator


@pytest.fixture(scope="session")
def operator():
    with Operator() as operator:
        yield operator
