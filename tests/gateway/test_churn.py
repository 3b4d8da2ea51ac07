"""Sessions that open and end side by side. tests/campaigns/faults.py runs far more of them."""

from tests.gateway.support import admit, churn, gateway


def test_sessions_open_and_end_side_by_side(host, operator):
    admit(host, operator)
    with gateway(host) as running:
        churn(running, sessions=120)
