"""The laws, over generated grants and calls. The fifth, one verdict, is across interfaces in gate/test_parity.py."""

from random import Random

import pytest

from daemon_runtime.base.exact_json import encode
from daemon_runtime.policy.acl import AclRow
from daemon_runtime.policy.calls import Call, ToolInfo, Workspace
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.role import Role
from daemon_runtime.policy.subject import Identity, SubjectPolicy

NOW = 1_800_000_000
ROUNDS = 600
WORKSPACE = Workspace("/work", "/home/heron")
TOOL = ToolInfo.from_definition({"inputSchema": {"properties": {"amount": {}, "to": {}}}})
RULES = ["git:*", "git push:*", "git status", "rm:*"]
COMMANDS = ["git status", "git push", "git push origin main", "rm a", "git status && git push", "git log | head -1"]
LIMITS = [[{"calls": 3, "per": "1h"}], [{"calls": 7, "per": "run"}]]
ENDINGS = [{"status": "suspended"}, {"status": "revoked"}, {"expires_at": "2020-01-01"}]


def shell(command, name="Bash", **more):
    return Call("builtin", name, {"command": command}, kind="builtin", workspace=WORKSPACE, **more)


class Maker(Random):
    def some(self, chance=0.4, **choices):
        return {key: self.choice(values) for key, values in choices.items() if self.random() < chance}

    def constraints(self):
        return (
            self.some(max_amount=[10, 100], min_amount=[5, 50], allowed_to=[["ann"], ["ann", "bob"]])
            or self.constraints()
        )

    def entry(self, drops=True):
        consents = ["always", "mutating", {"unless": {"max_amount": 7}}, {"after": ["read"]}]
        terms = self.some(0.3, consent=[*consents, *["never"] * drops], limits=[*LIMITS, *[[]] * drops])
        if self.random() < 0.25:
            return {"op": "builtin:Bash", **self.some(0.7, rules=[[rule] for rule in RULES]), **terms}
        constraints = self.some(0.6, param_constraints=[*(self.constraints() for _ in range(4)), *[{}] * drops])
        return {"op": self.choice(["tool:s:pay", "tool:s:*", "tool:*"]), **terms, **constraints}

    def entries(self, drops=True):
        return [self.entry(drops) for _ in range(self.randint(1, 3))]

    def denial(self):
        kinds = [
            {"op": "tool:s:pay", "param_constraints": self.constraints()},
            {"op": "builtin:Bash", "rules": [self.choice(RULES)]},
        ]
        return self.choice(kinds) | self.some(after=[["read"]])

    def permissions(self):
        return {
            "capabilities": self.entries(),
            **self.some(0.1, deny=[[self.denial()]], subagents=[{"helper": self.entries()}]),
        }

    def grants(self):
        modes = {"enforcement": ["enforced", "shadow", "permissive"], "status": ["suspended"], "roles": [["team"]]}
        return [self.permissions() | self.some(0.25, **modes) for _ in range(self.randint(1, 4))]

    def facts(self):
        return self.some(0.3, marks=[{"read": "a call"}], subagents=[("helper",)])

    def payment(self):
        arguments = {"amount": self.choice([1, 7, 20, 70, 500]), "to": self.choice(["ann", "bob", "eve"])}
        return Call("s", "pay", arguments, TOOL, **self.facts())

    def call(self):
        return self.payment() if self.random() < 0.75 else shell(self.choice(COMMANDS), **self.facts())


@pytest.fixture
def rounds():
    """Each round has a seed of its own. A law that most rounds skip would show little, so those that count say so."""
    counted = []
    yield ((Maker(seed), counted.append) for seed in range(ROUNDS))
    assert sum(counted) >= ROUNDS / 20


def decider(grants, role=None, only=None, **policy):
    parsed = [AgentGrant.from_entity({"entity_id": f"g{at}", "snapshot": it}) for at, it in enumerate(grants)]
    assert not any(grant.problem or any(it.problem for it in grant.capabilities) for grant in parsed)
    roles = {"team": Role.from_fields("r", {"role": "team", **role})} if role else {}
    identity = Identity(subject="heron", only=only and encode(only).decode())
    return Decider(SubjectPolicy(identity=identity, grants=parsed, roles=roles, **policy), NOW, str)


def charged(decision):
    real = decision.bill.charges if decision.bill and decision.mode == "enforced" else ()
    return {(it.limit.op, str(it.limit), it.limit.condition) for it in real}


def restricts(decision):
    return not decision.allowed or decision.asks or bool(charged(decision))


def assert_no_looser(after, before, *case):
    if after.allowed:
        assert before.allowed, (before.reason, case)
        assert after.asks >= before.asks, case
        assert charged(after) >= charged(before), case


def test_ending_a_grant_never_loosens(rounds):
    for make, count in rounds:
        grants, role, call, flagged = make.grants(), make.permissions(), make.call(), make.random() < 0.5
        before = decider(grants, role, was_enforced=flagged).decide(call)
        count(restricts(before))
        for grant in make.sample(grants, len(grants)):
            grant |= make.choice(ENDINGS)
            after = decider(grants, role, was_enforced=flagged).decide(call)
            assert_no_looser(after, before, grants, role, call)
            before = after


def test_losing_a_role_or_the_policy_never_loosens(rounds):
    for make, count in rounds:
        grants, call = make.grants(), make.call()
        before = decider(grants, make.permissions()).decide(call)
        count(restricts(before) and any("roles" in grant for grant in grants))
        assert_no_looser(decider(grants, None).decide(call), before, grants, call)
        assert not decider(grants, unavailable="the home is gone").decide(call).allowed


def test_an_added_entry_sheds_no_consent_and_no_limit(rounds):
    """An entry with a `consent` of its own replaces the inherited one, and so says it in so many words."""
    for make, count in rounds:
        held, added, call = make.entries(), make.entry(drops=False), make.call()
        before, after = (decider([{"capabilities": it}]).decide(call) for it in (held, [*held, added]))
        if before.allowed and after.allowed:
            count(restricts(before))
            assert after.asks >= before.asks or "consent" in added, (held, added, call)
            assert charged(after) >= charged(before), (held, added, call)


def test_an_added_entry_without_constraints_lifts_no_cap(rounds):
    for make, count in rounds:
        held, call = [{k: v for k, v in it.items() if k != "consent"} for it in make.entries(False)], make.payment()
        added = {
            "op": make.choice(["tool:s:pay", "tool:s:*", "tool:*"]),
            **make.some(limits=LIMITS, consent=["always"]),
        }
        if decider([{"capabilities": held}]).decide(call).code == "constraint":
            count(True)
            assert not decider([{"capabilities": [*held, added]}]).decide(call).allowed, (held, added, call)


def misspellings(call):
    amount, to = call.arguments["amount"], call.arguments["to"]
    facts = {"marks": call.marks, "subagents": call.subagents}
    for name in ("Pay", "pay ", "p\u200bay"):
        yield Call("s", name, call.arguments, ToolInfo(), **facts)
    for odd in (str(amount), [amount], None):
        yield Call("s", "pay", {"amount": odd, "to": to}, TOOL, **facts)
    yield Call("s", "pay", {"Amount": amount, "to": to}, TOOL, **facts)
    yield Call("s", "pay", {"amount": amount, "to": f" {to.upper()}"}, TOOL, **facts)


def test_misspelling_a_call_gains_nothing(rounds):
    for make, count in rounds:
        grants, role, call = make.grants(), make.permissions(), make.payment()
        policy = decider(grants, role)
        count(restricts(plain := policy.decide(call)))
        for misspelt in misspellings(call):
            assert_no_looser(policy.decide(misspelt), plain, grants, role, misspelt)


def respellings(command):
    program, _, rest = command.partition(" ")
    yield from (command.replace(" ", "  "), command.replace("git", "g'i't"), f"# note\n{command}")
    yield from (f"timeout 5 {command}", f"echo $({command})", f"eval '{command}'", f"X={program}; $X {rest}")


def test_respelling_a_command_gains_nothing(rounds):
    for make, count in rounds:
        grants = [
            {"capabilities": ["builtin:*", *(it for _ in range(4) for it in make.entries())], "deny": [make.denial()]}
        ]
        policy, command = decider(grants), make.choice(COMMANDS)
        count(restricts(plain := policy.decide(shell(command))))
        assert_no_looser(policy.decide(shell(command, "Monitor")), plain, grants, command)
        for text in make.sample(list(respellings(command)), 2):
            assert_no_looser(policy.decide(shell(text)), plain, grants, text)


def test_a_deny_beats_everything(rounds):
    approval = AclRow.from_fields("row", {"operator": "*", "agent": "*", "tool": "*", "effect": "pre_approve"})
    for make, count in rounds:
        grants, role, call = make.grants(), make.permissions(), make.call()
        count(decider(grants, role, acl=[approval]).decide(call).allowed)
        if call.kind == "tool":
            denial = {"op": call.op, "param_constraints": {"allowed_to": [call.arguments["to"]]}}
        else:
            denial = {"op": call.op, "rules": [call.arguments["command"].split()[0] + ":*"]}
        make.choice(grants).update(make.choice([{"deny": [denial]}, {"roles": ["team"]}]))
        decision = decider(grants, role | {"deny": [denial]}, acl=[approval]).decide(call)
        assert not decision.allowed or decision.code == "shadow_deny", (grants, call)


def test_narrowing_never_widens(rounds):
    for make, count in rounds:
        grants, role, call, only = make.grants(), make.permissions(), make.call(), {"capabilities": make.entries()}
        call.subagents = ()
        parent, narrowed = decider(grants, role).decide(call), decider(grants, role, only).decide(call)
        count(narrowed.allowed)
        assert_no_looser(narrowed, parent, grants, only, call)
        if parent.mode == "enforced":
            assert_no_looser(narrowed, decider([only]).decide(call), grants, only, call)
        assert narrowed.allowed <= decider([only]).decide(call).allowed
        call.subagents = ("helper",)
        assert_no_looser(decider(grants, role).decide(call), parent, grants, role, call)


def test_the_order_of_grants_and_entries_changes_no_verdict(rounds):
    for make, count in rounds:
        grants, role, call = make.grants(), make.permissions(), make.call()
        shuffled = [it | {"capabilities": make.sample(it["capabilities"], len(it["capabilities"]))} for it in grants]
        one, other = (decider(it, role).decide(call) for it in (grants, make.sample(shuffled, len(shuffled))))
        count(one.allowed)
        assert (one.allowed, one.asks, charged(one)) == (other.allowed, other.asks, charged(other)), (grants, call)
