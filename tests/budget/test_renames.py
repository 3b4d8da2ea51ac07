"""A limit goes on counting when its server or its tool gets a new name."""

import pytest

from tests.store.neotoma.conftest import served  # noqa: F401
from tests.support.host import AGENT

DAILY = [{"sum": "amount", "max": 100, "per": "24h"}]


def entries(*names):
    return [{"op": f"tool:{name}", "limits": DAILY} for name in names]


def pays(host, name, amount):
    return host.gate().authorize(*name.split(":"), {"amount": amount}).allowed


@pytest.mark.parametrize(
    ("before", "after", "spent_as", "counts", "apart"),
    [
        (["bank:send"], ["bank:pay"], "bank:send", "bank:pay", None),
        (["bank:send"], ["till:pay"], "bank:send", "till:pay", None),
        (["bank:*"], ["till:*"], "bank:send", "till:send", None),
        (["bank:send", "bank:swap"], ["till:send", "till:swap"], "bank:send", "till:send", "till:swap"),
        (["bank:send", "bank:swap"], ["bank:swap"], "bank:send", None, "bank:swap"),
        (["bank:send"], ["bank:send", "bank:pay"], "bank:send", "bank:send", "bank:pay"),
        (["bank:send"], ["bank:pay", "bank:swap"], "bank:send", None, "bank:swap"),
        (["bank:send"], ["bank:*"], "bank:send", "bank:pay", None),
    ],
)
def test_spending_follows_a_new_name_and_no_other_entry(host, before, after, spent_as, counts, apart):
    host.grant(*entries(*before))
    assert pays(host, spent_as, 70)
    host.grant(*entries(*after))
    if counts:
        assert [pays(host, counts, amount) for amount in (31, 30)] == [False, True]
    if apart:
        assert pays(host, apart, 100)


def test_it_follows_several_renames_and_one_back_in_a_role(host):
    def rename(name):
        shared = {"op": f"tool:{name}:send", "limits": [DAILY[0] | {"shared": True}]}
        return host.apply({"role": "payer", "capabilities": [shared]}, {"match_sub": AGENT, "roles": ["payer"]})[0]

    for name in ("a", "b", "c", "a"):
        rename(name)
        assert pays(host, f"{name}:send", 20)
    assert rename("a").action == "unchanged"
    assert [pays(host, "a:send", amount) for amount in (21, 20)] == [False, True]


def test_apply_says_so_and_the_export_does_not(host, served):  # noqa: F811
    host.grant(*entries("bank:send"))
    assert pays(host, "bank:send", 70)
    text = f"{{match_sub: {AGENT}, capabilities: {entries('till:send')}}}"
    applied = host.run("grant", "apply", "-", input=text)
    assert "also count what was spent as tool:bank:send" in applied.stdout + applied.stderr
    assert "70" in host.run("grant", "show", AGENT).stdout.replace(host.grant(*entries("till:send")), "")
    assert "bank" not in host.run("grant", "export").stdout
    assert not pays(host, "till:send", 31)
