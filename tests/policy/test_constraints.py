import os
from decimal import Decimal

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from daemon_runtime import check_param_constraints
from daemon_runtime.policy.constraints import parse_constraints

CAP = {"max_amount_sats": 100}
PAYEES = {"to_allowlist": ["alice"]}
TABLES = {"tables": ["accounts"]}
ITEMS = {"max_items[*].amount": 5}


@pytest.mark.parametrize(
    ("constraints", "arguments"),
    [
        ({}, {"anything": 1}),
        (None, None),
        (CAP, {"amount_sats": 100}),
        (CAP, {"amount": 0}),
        (CAP, {"amount": 99.5, "amount_sats": 1}),
        (PAYEES, {"to_address": "alice"}),
        (PAYEES, {"to": ["alice", "alice"]}),
        (TABLES, {"data_type": "accounts", "name": "unrelated"}),
        (TABLES, {"name": "accounts"}),
        ({"max_price": 0.1}, {"price": 0.1}),
        ({"max_price": 0.1}, {"price": Decimal("0.1")}),
        ({"max_n": 5, "min_n": -3}, {"n": -3}),
        ({"min_n": 2}, {"n": 10**30}),
        ({"allowed_n": [1, "a", False]}, {"n": [1.0, "a", False]}),
        ({"pattern_repo": "org/[a-z]+"}, {"repo": "org/tools"}),
        ({"forbidden_force": True}, {"other": 1}),
        ({"forbidden_force": False}, {"force": 1}),
        ({"forbidden_options.force": True}, {"options": {"dry": 1}}),
        (ITEMS, {"items": [{"amount": 5}, {"amount": 0}]}),
        ({"allowed_items[0]": ["a"]}, {"items": ["a", "b"]}),
        ({"some_future_rule": 1}, {}),
    ],
)
def test_holds(constraints, arguments):
    assert check_param_constraints(constraints, arguments) == (True, "")


@pytest.mark.parametrize(
    ("constraints", "arguments", "advice"),
    [
        (CAP, {"amount_sats": 101}, "send at most 100"),
        (CAP, {"amount_sats": 1, "amount": 101}, "`amount` exceeds"),
        (CAP, {"amount": Decimal("100.00000000000000000001")}, "send at most 100"),
        (CAP, {"amount": -1}, "send at least 0"),
        (CAP | {"min_amount_sats": -5}, {"amount_sats": -1}, "send at least 0"),
        *[(CAP, {"amount": bad}, "send `amount` as a number") for bad in ("50", True, None, [1], {}, float("nan"))],
        (CAP, {}, "send `amount_sats` as a number"),
        (CAP, {"amount": 1, "Amount": 10**9}, "exactly that spelling"),
        (CAP, {"amount": 1, "AMOUNT_SATS": 10**9}, "exactly that spelling"),
        (PAYEES, {"to": "mallory"}, 'one of "alice"'),
        (PAYEES, {"to": "alice", "to_address": "mallory"}, "`to_address` is not in"),
        (PAYEES, {"to": "Alice"}, "is not in"),
        (PAYEES, {"to": []}, "empty list"),
        (ITEMS, {"items": []}, "is missing"),
        (PAYEES, {"to": {"alice": 1}}, "is not in"),
        ({"to_allowlist": True}, {"to": "alice"}, "once the operator has listed one"),
        (TABLES, {"table": "accounts", "table_name": "keys"}, "`table_name` is not in"),
        (TABLES, {"table": None, "name": "accounts"}, "`table` is not in"),
        (TABLES, {}, "`table` is missing"),
        ({"allowed_n": [1]}, {"n": True}, "is not in"),
        ({"allowed_n": [1]}, {"n": "1"}, "is not in"),
        ({"allowed_n": [True]}, {"n": 1}, "is not in"),
        ({"allowed_n": [1]}, {"n": [[1]]}, "is not in"),
        ({"max_n": 5}, {"n": -1}, "at least 0"),
        ({"max_n": 5, "min_n": -3}, {"n": -4}, "at least -3"),
        ({"pattern_repo": "org/[a-z]+"}, {"repo": "org/tools\n"}, "does not match"),
        ({"pattern_repo": "a|b"}, {"repo": "ab"}, "does not match"),
        ({"pattern_repo": ".*"}, {"repo": 5}, "as a string"),
        ({"pattern_text": "(a+)+"}, {"text": "a" * 200_000 + "!"}, "does not match"),
        *[({"forbidden_dry_run": True}, {key: None}, "leave it out") for key in ("dry_run", "dryRun", "DRY-RUN")],
        ({"forbidden_options.force": True}, {"options": '{"force": true}'}, "leave it out"),
        ({"forbidden_items[*].admin": True}, {"items": [{}, {"admin": 1}]}, "leave it out"),
        (ITEMS, {"items": [{"amount": 1}, {"amount": 6}]}, "at most 5"),
        (ITEMS, {"items": [{"amount": 1}, {}]}, "is missing"),
        (ITEMS, {"items": {"amount": 1}}, "is missing"),
        (ITEMS, {"items": [{"amount": 1, "AMOUNT": 9}]}, "exactly that spelling"),
        ({"max_a.b": 5}, {"a.b": 1, "a": {"b": 9}}, "at most 5"),
        (CAP, "amount=1", "as an object"),
    ],
)
def test_denies_and_says_how_to_mend_the_call(constraints, arguments, advice):
    holds, reason = check_param_constraints(constraints, arguments)
    assert not holds
    assert advice in reason


@pytest.mark.parametrize(
    "constraints",
    [
        *({key: ["a"]} for key in ["Tables", "table", "alowed_to", "allow_to", "to_allow_list", "payee_allowlist"]),
        *(
            {key: 5}
            for key in ["MAX_amount", "maxAmount", "mxa_amount", "maximum_amount", "amount_max", " max_n", "max_"]
        ),
        *({"max_n": bad} for bad in ["5", None, True, [5]]),
        {"tables": "accounts"},
        {"to_allowlist": False},
        {"allowed_n": [None]},
        {"max_a..b": 1},
        {"pattern_n": r"(a)\1"},
        {"paths_n": ["relative"]},
        {"forbidden_n": ["x"]},
        {"consent": "always"},
        ["max_n"],
    ],
    ids=str,
)
def test_a_slip_does_not_lift_a_limit(constraints):
    holds, reason = check_param_constraints(constraints, {"n": 1, "to": "a", "table": "a", "amount": 1})
    assert not holds
    assert "malformed" in reason


@pytest.mark.parametrize(
    ("constraints", "properties", "arguments", "advice"),
    [
        (CAP, {"sats"}, {"amount": 1, "sats": 9e9}, "which this tool does not have"),
        (CAP, {"amount"}, {"amount_sats": 1}, "send `amount` as a number"),
        (TABLES, {"name"}, {"table": "accounts", "name": "keys"}, "`name` is not in"),
        ({"forbidden_force": True}, {"path"}, {"force": True}, "leave it out"),
    ],
)
def test_a_decoy_argument_satisfies_nothing(constraints, properties, arguments, advice):
    assert advice in parse_constraints(constraints).failure(arguments, frozenset(properties), os.path.realpath)


def test_paths_stay_within_their_folders(tmp_path):
    for name in ("data/deep/deeper", "data-private", "outside"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "data/out").symlink_to(tmp_path / "outside")
    (tmp_path / "data/in").symlink_to(tmp_path / "data/deep/deeper")
    (tmp_path / "data/dangling").symlink_to(tmp_path / "outside/new")
    (tmp_path / "alias").symlink_to(tmp_path / "data")

    def holds(path):
        return check_param_constraints({"paths_path": [f"{tmp_path}/alias/"]}, {"path": path})[0]

    inside = ["data", "data/new/file", "data/deep/../x", "alias/x", "data/in/x"]
    outside = ["data/../outside", "data-private", "data/out/x", "data/out/../x", "data/dangling", "data/in/../../x"]
    assert [name for name in inside + outside if holds(f"{tmp_path}/{name}")] == inside
    assert not holds([f"{tmp_path}/data", f"{tmp_path}/outside"])
    for path in ("data/x", "~/x", "", f"{tmp_path}/data/\0", None):
        assert "absolute path" in check_param_constraints({"paths_path": [str(tmp_path)]}, {"path": path})[1]


names = st.sampled_from(["amount", "amount_sats", "to", "table", "name", "a", "a.b", "a[*]", "a[*].b"])
scalars = st.integers(-3, 3) | st.sampled_from(["x", "y", "/x", "/x/../y", True, 1.5])
values = st.recursive(
    scalars | st.none(), lambda it: st.lists(it, max_size=2) | st.dictionaries(st.just("b"), it), max_leaves=3
)
constraint = st.one_of(
    st.tuples(st.builds("{}_{}".format, st.sampled_from(["max", "min"]), names), st.integers(-3, 3)),
    st.tuples(
        st.sampled_from(["tables", "to_allowlist"]) | names.map("allowed_{}".format), st.lists(scalars, max_size=4)
    ),
    st.tuples(names.map("pattern_{}".format), st.sampled_from(["x", ".*"])),
    st.tuples(names.map("forbidden_{}".format), st.booleans()),
    st.tuples(names.map("paths_{}".format), st.just(["/x"])),
)


@given(st.lists(constraint, min_size=1, max_size=3).map(dict), constraint, st.dictionaries(names, values))
def test_adding_a_constraint_never_turns_a_denial_into_an_allow(constraints, added, arguments):
    key, value = added
    assume(key not in constraints)
    assume(not (key.startswith("min_") and value < 0 and f"max_{key[4:]}" in constraints))
    if check_param_constraints(constraints | {key: value}, arguments)[0]:
        assert check_param_constraints(constraints, arguments)[0]
    else:
        assert not check_param_constraints({key: value} | constraints, arguments)[0]
