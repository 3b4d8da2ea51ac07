"""The comparison of two policies, by cases and against the decider."""

from collections import Counter
from copy import deepcopy
from itertools import product

import pytest

from daemon_runtime.policy.calls import Call, ToolInfo
from daemon_runtime.policy.comparison import compare, effect_of
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.role import Role
from daemon_runtime.policy.subject import Identity, SubjectPolicy
from tests.policy.test_laws import COMMANDS, ENDINGS, NOW, TOOL, WORKSPACE, Maker, shell

ROUNDS = 250
SOON, LATER = "2027-06-01", NOW + 365 * 86400


def policy(grants, role=None, grant_id=None):
    """A grant that is None has been deleted."""
    grants = grants if isinstance(grants, list) else [grants]
    parsed = [AgentGrant.from_entity({"entity_id": f"g{at}", "snapshot": it}) for at, it in enumerate(grants) if it]
    roles = {"team": Role.from_fields("r", {"role": "team", **role})} if role else {}
    return SubjectPolicy(identity=Identity(subject="heron", grant_id=grant_id), grants=parsed, roles=roles)


def has(*capabilities, **fields):
    return {"capabilities": list(capabilities), **fields}


def pay(op="tool:s:pay", **terms):
    constraints = {
        key: terms.pop(key) for key in list(terms) if key not in ("consent", "limits", "marks", "expires_at")
    }
    return {"op": op, **terms, **({"param_constraints": constraints} if constraints else {})}


def bash(*rules, **terms):
    return {"op": "builtin:Bash", "rules": list(rules), **terms}


def rate(calls, per="1h", **more):
    return [{"calls": calls, "per": per, **more}]


READ = "builtin:Read"
ASKING = pay("tool:s:*", consent="always")


@pytest.mark.parametrize(
    ("narrow", "wide", "text"),
    [
        (has("tool:s:pay"), has("tool:*"), "tool:*: may now be called"),
        (has(pay(max_amount=10)), has(pay(max_amount=99)), "`max_amount` rises from 10 to 99"),
        (has(pay(max_amount=10)), has(pay()), "`max_amount` is gone"),
        (has(pay(max_amount=10)), has(pay(max_amount=10, min_amount=-5)), "admits down to -5"),
        (has(pay(max_amount=10)), has(pay(max_amount=10, optional=["amount"])), "`amount` becomes optional"),
        (
            has(pay(to_allowlist=True), recipients=["a"]),
            has(pay(to_allowlist=True), recipients=["a", "b"]),
            'gains "b"',
        ),
        (has(pay("tool:s:*", max_amount=10)), has(pay("tool:s:*", max_amount=10), pay(max_amount=99)), "rises"),
        (has(ASKING), has(ASKING, pay(consent="never")), "tool:s:pay: consent is gone"),
        (has(pay(consent={"quorum": 2})), has(pay(consent="always")), "needs fewer approvers"),
        (has(pay(consent={"session": False})), has(pay(consent="always")), "a whole session"),
        (has(pay(limits=rate(5))), has(pay(limits=rate(5, "1m"))), "becomes 5 calls per 1m"),
        (has(pay(limits=rate(5))), has(pay(limits=rate(5, then="ask"))), "now asks"),
        (has(pay(marks=["private"])), has(pay()), "no longer sets the mark `private`"),
        (has("tool:*", deny=["tool:s:pay"]), has("tool:*"), "the deny of tool:s:pay is gone"),
        (has("tool:*"), has("tool:*", enforcement="shadow"), "from enforced to shadow"),
        (has("tool:*", expires_at=SOON), has("tool:*"), "still live after 2027-06-01"),
        (has(pay(expires_at=SOON)), has(pay()), "may now be called after 2027-06-01"),
        (has(pay(), status="suspended"), has("tool:*", status="suspended"), "once it is restored"),
        ([has("tool:s:*"), has(pay(max_amount=10), status="revoked")], [has("tool:s:*")], "`max_amount` is gone"),
        ([has(pay()), has("tool:s:list")], [has(pay(), "tool:s:list"), has("tool:s:list")], "with GRANT_ID g0"),
        (has(bash("git status")), has(bash("git:*")), "`git:*` may now run"),
        (has(bash("git:*"), bash("git push:*", consent="always")), has(bash("git:*")), "`git push:*` is gone"),
        (has("resource:s:docs/a*"), has("resource:s:docs/*"), "resource:s:docs/*: may now be called"),
        (has(READ, subagents={"a": [READ]}), has(READ), "`subagents` is gone"),
        (has(READ, subagents={"a": [READ]}), has(READ, subagents={"a": [READ], "b": [READ]}), "b may now start"),
        (has("builtin:*", subagents={"a": [READ]}), has("builtin:*", subagents={"a": ["builtin:*"]}), "sub-agent a"),
        (has(READ), has(READ, files={"read": ["/opt"]}), "`files.read` gains /opt"),
        (has(READ, files={"write": []}), has(READ), "written again"),
        (has(READ, files={"deny": ["**/.env"]}), has(READ), "no longer closes **/.env"),
        (has(READ, hosts=["a.example"]), has(READ, hosts=["a.example", "b.example"]), "`hosts` gains b.example"),
        (has(READ, hosts=[]), has(READ), "no longer bounds WebFetch"),
        (has(READ), has(READ, env=["GH_TOKEN"]), "`env` gains GH_TOKEN"),
        (has(READ), has(READ, {"op": "store", "entity_types": ["note"]}), "rights in Neotoma"),
    ],
)
def test_a_widening_is_named_and_its_reverse_narrows(narrow, wide, text):
    found = compare(policy(narrow), policy(wide), NOW)
    assert effect_of(found) in ("widens", "may widen")
    assert any(text in it.text for it in found), found
    assert effect_of(compare(policy(wide), policy(narrow), NOW)) == "narrows"


def test_shadow_is_a_stricter_mode_that_lifts_the_denies_of_a_permissive_agent():
    shadow, denying = {"enforcement": "shadow"}, {"deny": ["tool:s:pay"]}
    assert effect_of(compare(policy(denying), policy(denying | shadow), NOW)) == "widens"
    assert effect_of(compare(policy({"label": "a"}), policy(shadow), NOW)) == "narrows"


def test_what_it_cannot_tell_may_widen_and_a_rewording_is_nothing():
    assert (
        effect_of(compare(policy(has(pay(pattern_to="a.*"))), policy(has(pay(pattern_to="ab.*"))), NOW)) == "may widen"
    )
    moved = policy({"roles": ["team"], "label": "new"}, has(READ, pay(max_amount=10.0)))
    assert compare(policy(has(pay(max_amount=10), READ)), moved, NOW) == []


class Editor(Maker):
    def entry(self, drops=True):
        extras = self.some(0.1, marks=[["read"], []], expires_at=[SOON])
        if self.random() < 0.1:
            return {"op": self.choice(["builtin:*", READ, "tool:s:Pay", "resource:s:a*", "resource:s:*b"]), **extras}
        return super().entry(drops) | extras

    def permissions(self):
        files = [{"read": ["/opt"]}, {"write": []}, {"read": []}, {"deny": ["**/.env"]}]
        return super().permissions() | self.some(0.1, files=files, hosts=[[], ["a.example"]], deny=[[self.denial()]])

    def edit(self, grants, role):
        target = self.choice([*filter(None, grants), role])
        entries, fresh = target["capabilities"], self.entry()
        entry = self.choice(entries or [{}])
        kind = self.randrange(9)
        if kind == 0:
            entries.append(fresh)
        elif kind == 1 and entries:
            entries.remove(entry)
        elif kind == 2 and (keys := sorted(entry.keys() - {"op"})):
            del entry[self.choice(keys)]
        elif kind == 3:
            entry |= {key: fresh[key] for key in ("consent", "limits", "marks", "expires_at") if key in fresh}
        elif kind == 4 and entry.get("op", "").startswith("tool"):
            entry["param_constraints"] = entry.get("param_constraints", {}) | self.constraints()
        elif kind == 5 and (keys := sorted(target.keys() - {"capabilities"})):
            del target[self.choice(keys)]
        elif kind == 6:
            target |= {key: value for key, value in self.permissions().items() if key != "capabilities"}
        elif kind == 7 and target is not role:
            target |= self.choice([*ENDINGS, {"expires_at": SOON}, {"enforcement": "shadow"}, {"roles": ["team"]}])
        elif kind == 8:
            grants.append(self.permissions()) if self.random() < 0.5 else grants.__setitem__(0, None)


def all_calls():
    reading = ToolInfo.from_definition({"inputSchema": {"properties": {}}, "annotations": {"readOnlyHint": True}})
    for facts in ({}, {"marks": {"read": "a call"}}, {"subagents": ("helper",)}):
        for amount, to in product([1, 7, 20, 70, 500], ["ann", "bob", "eve"]):
            yield Call("s", "pay", {"amount": amount, "to": to}, TOOL, **facts)
        for server, name in [("s", "PAY"), ("s", "list"), ("t", "pay")]:
            yield from (Call(server, name, {"amount": it, "to": "bob"}, TOOL, **facts) for it in (7, 70))
        yield from (Call("s", name, {}, reading, **facts) for name in ("pay", "list"))
        yield from (Call("s", name, {}, kind="resource", **facts) for name in ("a", "ab", "c"))
        yield from (shell(command, **facts) for command in [*COMMANDS, "echo a > b", "curl x"])
        yield shell("rm a", "Monitor", **facts)
        uses = [("Read", {"file_path": path}) for path in ("/work/a", "/work/.env", "/opt/a")]
        for name, arguments in [*uses, *(("WebFetch", {"url": f"https://{it}.example/"}) for it in "ab")]:
            yield Call("builtin", name, arguments, kind="builtin", workspace=WORKSPACE, **facts)


def charged(decision):
    return {str(it.limit) for it in decision.bill.charges} if decision.bill and decision.mode == "enforced" else set()


def is_looser(after, before):
    if not after.allowed:
        return False
    loses_marks = before.mode != "shadow" and not set(after.marks) >= set(before.marks)
    return not before.allowed or before.asks > after.asks or not charged(after) >= charged(before) or loses_marks


def test_no_change_that_widens_is_called_narrowing():
    calls, seen = list(all_calls()), Counter()
    for make in map(Editor, range(ROUNDS)):
        before = deepcopy((make.grants()[: make.choice([1, 1, 2, 3])], make.permissions()))
        after = deepcopy(before)
        for _ in range(make.choice([1, 1, 2])):
            make.edit(*after)
        if before == after:
            continue
        seen[effect := effect_of(compare(policy(*before), policy(*after), NOW))] += 1
        if effect in ("narrows", "none"):
            now, grant_id = make.choice([NOW, NOW, LATER]), make.choice([None, None, "g0"])
            old, new = (Decider(policy(*side, grant_id), now, str) for side in (before, after))
            for call in calls:
                assert not is_looser(new.decide(call), old.decide(call)), (before, after, call, now, grant_id)
    # Calling everything "may widen" would pass too.
    assert seen["narrows"] > ROUNDS / 10 and seen["widens"] > 2 * seen["may widen"], seen
