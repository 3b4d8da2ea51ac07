"""Grants, calls and their verdicts. test_parity.py sends each through every interface."""

from typing import Any, NamedTuple

ALLOW, ASK, DENY = "allow", "ask", "deny"


class Case(NamedTuple):
    name: str
    policy: list[dict[str, Any]]
    """Grants, roles and ACL rows, stored as another program might store them."""
    calls: list[tuple]
    """Each is (tool, arguments, verdict), and then the arguments that the tool must get, if those differ."""
    replayed: bool = True
    """A replay asks what enforcing would break, so it passes over what stops an agent in every mode."""
    subagent: str | None = None
    """The type of the sub-agent that makes the calls."""


def grant(*capabilities, **fields):
    return {"capabilities": list(capabilities), **fields}


def on(tool, constraints=None, **terms):
    op = tool if tool.startswith("builtin:") else f"tool:s:{tool}"
    return {"op": op, **({} if constraints is None else {"param_constraints": constraints}), **terms}


def shell(*rules, **terms):
    return on("builtin:Bash", rules=list(rules), **terms)


def run(command, verdict, tool="Bash"):
    return f"builtin:{tool}", {"command": command}, verdict


def pay(amount, verdict, **more):
    return "pay", {"amount": amount, **more}, verdict


def row(tool, effect="deny"):
    return {"operator": "*", "agent": "*", "tool": tool, "effect": effect}


RATE = [{"calls": 1000, "per": "1h"}]
USED_UP = [{"calls": 0, "per": "1h"}]
CAP = on("pay", {"max_amount": 100})
WIPE = ("wipe", {}, DENY)

CASES = [
    Case("a cap", [grant(CAP)], [pay(100, ALLOW), pay(101, DENY), pay("5", DENY), WIPE]),
    Case("a cap inherits consent", [grant(on("*", consent="always", limits=RATE), CAP)], [pay(5, ASK), pay(101, DENY)]),
    Case("a cap inherits a rate", [grant(on("*", limits=USED_UP), CAP)], [pay(5, DENY)]),
    Case("a rate is dropped", [grant(on("*", limits=USED_UP), CAP | {"limits": []})], [pay(5, ALLOW)]),
    Case(
        "consent is dropped",
        [grant(on("*", consent="always"), on("list", consent="never"))],
        [("list", {}, ALLOW), ("echo", {}, ASK)],
    ),
    Case(
        "a rate inherits a folder",
        [grant(on("*", {"paths_path": ["/srv/data"]}), on("write", limits=RATE), on("list"))],
        [("write", {"path": "/srv/other"}, DENY), ("write", {"path": "/srv/data/a"}, ALLOW), ("list", {}, ALLOW)],
    ),
    Case("a constraint is replaced", [grant(on("*", {"max_amount": 10}), CAP)], [pay(50, ALLOW)]),
    Case("a bare entry masks no cap", [grant(on("pay"), CAP)], [pay(9999, DENY), pay(5, ALLOW)]),
    Case(
        "a condition for asking",
        [grant(on("pay"), on("pay", {"min_amount": 100}, consent="always"))],
        [pay(5, ALLOW), pay(9999, ASK), pay("9999", ASK), pay(-9999, ASK)],
    ),
    Case(
        "an entry that asks keeps its cap",
        [grant(on("pay"), on("pay", {"min_amount": 100, "max_amount": 1000}, consent="always"))],
        [pay(5, ALLOW), pay(500, ASK), pay(9999, DENY)],
    ),
    Case(
        "two entries",
        [grant(on("pay", {"allowed_to": ["ann"], "max_amount": 5}), on("pay", {"allowed_to": ["bob"]}))],
        [pay(5, ALLOW, to="ann"), pay(6, DENY, to="ann"), pay(6, ALLOW, to="bob")],
    ),
    Case(
        "a suspended cap",
        [grant(on("*")), grant(on("pay", {"max_amount": 10}), status="suspended")],
        [pay(5, ALLOW), pay(9999, DENY)],
    ),
    Case("a revoked shadow grant", [grant(on("echo")), grant(enforcement="shadow", status="revoked")], [WIPE]),
    Case(
        "an expired permissive grant",
        [grant(on("echo")), grant(enforcement="permissive", expires_at="2020-01-01")],
        [WIPE],
    ),
    Case("an expired entry", [grant(on("*"), CAP | {"expires_at": "2020-01-01"})], [pay(9999, ALLOW)]),
    Case("a suspended agent", [grant(on("*"), status="suspended")], [WIPE], replayed=False),
    Case("a near subject", [grant(on("*"), match_sub="Heron@example.org")], [WIPE], replayed=False),
    Case("a pattern for a subject", [grant(on("*"), match_sub="heron@*")], [WIPE], replayed=False),
    Case(
        "a budget's aliases",
        [grant(on("send", limits=[{"sum": "amount_sats", "max": 100_000, "per": "24h"}]))],
        [("send", {"amount_sats": 0, "amount": 500_000}, DENY), ("send", {"amount_sats": 1}, ALLOW)],
    ),
    Case("a minute or a month", [grant(on("pay", limits=[{"calls": 5, "per": "1M"}]))], [pay(1, DENY)]),
    Case(
        "an empty list",
        [grant(on("order", {"allowed_items[*].to": ["ann"]}))],
        [("order", {"items": []}, DENY), ("order", {"items": [{"to": "ann"}]}, ALLOW)],
    ),
    Case(
        "defaults and optional arguments",
        [grant(on("log", {"max_count": 50, "allowed_branch": ["main"], "optional": ["branch"]}))],
        [
            ("log", {}, ALLOW, {"count": 10}),
            ("log", {"count": 5, "branch": None}, ALLOW),
            ("log", {"branch": "dev"}, DENY),
            ("log", {"Branch": "dev"}, DENY),
        ],
    ),
    Case("a default above the cap", [grant(on("log", {"max_count": 5}))], [("log", {}, DENY)]),
    Case(
        "a schema",
        [grant(on("book", {"json_schema": {"properties": {"passengers": {"maxItems": 2}}}}))],
        [
            ("book", {"passengers": it}, verdict)
            for it, verdict in (([1, 2], ALLOW), ([1, 2, 3], DENY), ("[1,2,3]", DENY))
        ],
    ),
    Case(
        "denies",
        [grant(on("*"), deny=["tool:s:wipe", on("pay", {"allowed_to": ["eve"]})])],
        [WIPE, pay(1, ALLOW, to="ann"), pay(1, DENY, to="ann, Eve"), pay(1, DENY)],
    ),
    Case("a permissive agent's deny", [grant(enforcement="permissive", deny=["tool:s:wipe"])], [WIPE], replayed=False),
    Case(
        "a role",
        [{"role": "payer", "capabilities": [CAP], "deny": ["tool:s:wipe"]}, grant(on("*"), roles=["payer"])],
        [pay(5, ALLOW), pay(9999, DENY), WIPE],
    ),
    Case("a missing role", [grant(on("*"), roles=["gone"])], [WIPE], replayed=False),
    Case("an ACL row in an op's words", [grant(on("*")), row("tool:*")], [WIPE]),
    Case("an ACL row with commas", [grant(on("*")), row("s:pay, s:wipe")], [WIPE, ("echo", {}, ALLOW)]),
    Case(
        "pre-approval",
        [grant(CAP | {"consent": "always"}), row("s:pay", "pre_approve")],
        [pay(5, ALLOW), pay(101, DENY)],
    ),
    Case(
        "no row answers for approvers",
        [
            grant(on("pay", consent={"unless": {"max_amount": 10}, "approvers": ["a", "b"]})),
            row("s:pay", "pre_approve"),
        ],
        [pay(10, ALLOW), pay(11, ASK), pay("1", ASK)],
    ),
    Case("a limit that asks", [grant(on("pay", limits=[{"calls": 0, "per": "1h", "then": "ask"}]))], [pay(1, ASK)]),
    Case("nobody is asked past a limit", [grant(on("pay", consent="always", limits=USED_UP))], [pay(1, DENY)]),
    Case(
        "a shell",
        [
            grant(
                "builtin:Monitor",
                shell("git:*", "python3:*"),
                shell("git push:*", consent="always"),
                deny=[shell("git push --force:*")],
            )
        ],
        [
            *(
                run(it, ALLOW)
                for it in ("git status | head -5", "cd sub && python3 t.py", "NODE_ENV=test python3 t.py")
            ),
            *(run(it, ALLOW) for it in ("timeout 5 git status", "# first\ngit status")),
            *(run(it, ASK) for it in ("git push", "git  push", "git -C . push")),
            *(run(it, DENY) for it in ("git status && rm a.txt", "git log $(rm a)", "$CMD", "git push origin --force")),
            run("git log > /etc/motd", DENY),
            run("git status", ALLOW, "Monitor"),
            run("rm a.txt", DENY, "Monitor"),
        ],
    ),
    Case(
        "an old name",
        [grant("builtin:*", deny=["builtin:Task"])],
        [("builtin:Agent", {}, DENY), ("builtin:Task", {}, DENY)],
    ),
    Case("an ACL row with a rule", [grant("builtin:*"), row("Bash(git status:*)")], [run("git status", DENY)]),
    Case(
        "files and hosts",
        [grant("builtin:Read", "builtin:WebFetch", files={"deny": ["**/.env"]}, hosts=["docs.example.org"])],
        [
            *(
                ("builtin:Read", {"file_path": it}, verdict)
                for it, verdict in (("a", ALLOW), (".env", DENY), ("../a", DENY))
            ),
            ("builtin:WebFetch", {"url": "https://docs.example.org/a"}, ALLOW),
            ("builtin:WebFetch", {"url": "https://docs.example.org@other.example.org/"}, DENY),
        ],
    ),
    Case(
        "a type of sub-agent",
        [grant("builtin:Agent", subagents={"reviewer": ["builtin:Read"]})],
        [("builtin:Agent", {"subagent_type": "reviewer"}, ALLOW), ("builtin:Agent", {}, DENY)],
    ),
    Case(
        "a sub-agent's tools",
        [grant(on("*"), "builtin:*", subagents={"clerk": [CAP, on("list", consent="always"), "builtin:Read"]})],
        [
            *(pay(5, ALLOW), pay(101, DENY), WIPE, ("list", {}, ASK), run("git status", DENY)),
            ("builtin:Read", {"file_path": "a"}, ALLOW),
        ],
        subagent="clerk",
    ),
    Case(
        "a sub-agent never widens",
        [grant(CAP, subagents={"clerk": [on("*")]})],
        [pay(101, DENY), WIPE],
        subagent="clerk",
    ),
    Case("an unnamed sub-agent", [grant(on("*"), subagents={"clerk": [on("*")]})], [WIPE], subagent="other"),
    # Each interface keeps one run, and marks never come off, so each case has marks of its own.
    Case(
        "a deny after two marks",
        [grant(on("*"), on("list", marks=["a"]), on("echo", marks=["b"]), deny=[on("wipe", after=["a", "b"])])],
        [("wipe", {}, ALLOW), ("list", {}, ALLOW), ("wipe", {}, ALLOW), ("echo", {}, ALLOW), WIPE],
    ),
    Case(
        "a denied call sets no mark",
        [grant(CAP | {"marks": ["c"]}, on("echo", consent={"after": ["c"]}))],
        [pay(101, DENY), ("echo", {}, ALLOW), pay(5, ALLOW), ("echo", {}, ASK)],
    ),
    Case(
        "a built-in's mark",
        [grant(on("builtin:Read", marks=["d"]), shell("git:*"), deny=[shell("git push:*", after=["d"])])],
        [
            run("git push", ALLOW),
            ("builtin:Read", {"file_path": "a"}, ALLOW),
            run("git push", DENY),
            run("git log", ALLOW),
        ],
    ),
]
