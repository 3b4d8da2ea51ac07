import time
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from daemon_runtime.admin.operators import Operator, Operators
from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.acl import matches


@pytest.fixture
def operators(host):
    with closing(Operators(host.home)) as operators:
        yield operators


def code_of(link):
    return link.partition("#sign-in=")[2].strip()


def test_a_token_is_stored_only_as_a_hash(host):
    token = host.run("operator", "add", "lead").stdout.strip()
    stored = b"".join(path.read_bytes() for path in host.home.path.iterdir())
    assert b"lead" in stored
    assert token[-20:].encode() not in stored


def test_a_token_is_printed_alone_and_revoked_with_all_that_came_of_it(host, operators):
    [token] = host.run("operator", "add", "lead", "--admin-of", "team-*").stdout.splitlines()
    assert operators.authenticate(token).admin_of == ("team-*",)
    assert "--replace" in host.run("operator", "add", "lead", "--admin", status=2).stderr
    session = operators.sign_in(code_of(host.run("operator", "link", "lead").stdout))
    unused_link = code_of(operators.link("lead", ""))
    assert operators.authenticate(session).name == "lead"
    host.run("operator", "revoke", "lead")
    assert operators.authenticate(token) is operators.authenticate(session) is operators.sign_in(unused_link) is None
    assert host.json("operator", "list")[0]["revoked_at"]


def test_replacing_a_token_ends_the_old_one(operators):
    old, new = operators.add("lead", ["*"]), operators.add("lead", replace=True)
    assert operators.authenticate(old) is None
    assert operators.authenticate(new).admin_of == ()


def test_links_and_sessions_expire_and_cannot_renew_themselves(operators, monkeypatch):
    token = operators.add("lead")
    session, code = operators.sign_in(token), code_of(operators.link("lead", ""))
    assert operators.sign_in(session) is None
    assert operators.authenticate(code) is None
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 16 * 60)
    assert operators.sign_in(code) is None
    assert operators.authenticate(session)
    monkeypatch.setattr(time, "time", lambda: now + 13 * 3600)
    assert operators.authenticate(session) is None
    assert operators.authenticate(token)


def test_serving_does_not_promote_or_revive_a_known_name(operators):
    operators.add("ops")
    assert operators.enrol_owner("ops").admin_of == ()
    operators.revoke("ops")
    assert operators.enrol_owner("ops").revoked_at
    with pytest.raises(InputError, match="revoked"):
        operators.link("ops", "")


@pytest.mark.parametrize(
    ("admin_of", "pattern", "within"),
    [
        ("*", "[a]?*", True),
        ("team-*", "team-a-*", True),
        ("*@example.org", "h?ron@example.org", True),
        ("team-?", "team-?", True),
        ("team-?", "team-*", False),
        ("team-*", "team*", False),
        ("team-*", "*", False),
        ("*a*", "[ab]", False),
    ],
)
def test_an_admin_owns_a_glob_only_within_its_own(admin_of, pattern, within):
    assert Operator("lead", (admin_of,), "", None).administers_all(pattern) is within


globs = st.lists(st.sampled_from([*"ab*?[]!", "[ab]", "[!a]"]), min_size=1, max_size=4).map("".join)


@given(globs, globs)
def test_no_glob_that_an_admin_owns_reaches_another_admins_agent(admin_of, pattern):
    operator = Operator("lead", (admin_of,), "", None)
    letters = ["", *"abc[]"]
    agents = {a + b + c for a in letters for b in letters for c in letters}
    reaches_others = any(matches(agent, pattern) and not operator.administers(agent) for agent in agents)
    assert not (operator.administers_all(pattern) and reaches_others)
