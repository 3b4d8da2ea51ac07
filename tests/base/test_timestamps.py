import pytest

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.settings import seconds_setting
from daemon_runtime.base.timestamps import parse_duration, parse_moment
from tests.support.host import AGENT


@pytest.mark.parametrize("text", ["1M", " 12 M ", "1.5M"])
@pytest.mark.parametrize(
    "read", [parse_duration, lambda text: parse_moment(text, 0), lambda text: seconds_setting({"X": text}, "X", 1)]
)
def test_a_capital_m_is_refused_with_both_readings(read, text):
    with pytest.raises(InputError, match="minutes or months"):
        read(text)


def test_a_limit_with_it_is_refused_and_a_stored_one_denies(host):
    capability = {"op": "tool:bank:send", "limits": [{"calls": 5, "per": "1M"}]}
    with pytest.raises(InputError, match="minutes or months"):
        host.grant(capability)
    host.put("agent_grant", match_sub=AGENT, status="active", capabilities=[capability])
    ticket = host.gate().authorize("bank", "send")
    assert not ticket.allowed
    assert "minutes or months" in ticket.reason


@pytest.mark.parametrize(("text", "seconds"), [("1m", 60), ("2 MIN", 120), ("1H", 3600), ("1D", 86400)])
def test_other_units_take_either_case(text, seconds):
    assert parse_duration(text) == seconds
