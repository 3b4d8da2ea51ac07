import json

import pytest

from daemon_runtime.admin.grants.declared import read_declared
from daemon_runtime.base.errors import InputError
from tests.support.host import AGENT

YAML = f"""\
match_sub: {AGENT}
expires_at: 2099-01-01
capabilities:
  - op: tool:bank:send
    param_constraints:
      max_amount_sats: 500_000
      allowed_country: [NO, 010, 12:30, 🙂]
"""
CONSTRAINTS = {"max_amount_sats": 500000, "allowed_country": ["NO", "010", "12:30", "🙂"]}
GRANT = {
    "match_sub": AGENT,
    "expires_at": "2099-01-01T00:00:00Z",
    "capabilities": [{"op": "tool:bank:send", "param_constraints": CONSTRAINTS}],
}


def read(tmp_path, content):
    (path := tmp_path / "grants").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_declared(path)


@pytest.mark.parametrize(
    "content",
    [
        YAML,
        "\ufeff" + YAML.replace("\n", "\r\n"),
        f"---\n# a comment\n{YAML}\n---\n",
        YAML.replace("match_sub", "aauth_sub").replace("tool:bank:send", "' Tool: bank :send'"),
        json.dumps(GRANT),
        json.dumps([GRANT], separators=(",", ":"), ensure_ascii=False),
        "\ufeff" + json.dumps(GRANT, indent="\t").replace("\n", "\r\n"),
        json.dumps(GRANT).replace("500000", "5e5")[:-1] + ",}",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == [GRANT]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            YAML.replace("max_amount", "mx_amount"),
            r"grants:6: .*unknown constraint `mx_amount_sats`; write `max_amount_sats`",
        ),
        (YAML.replace("max_amount_sats", "geo_fence"), r"grants:6: .*unknown constraint `geo_fence`"),
        (YAML.replace("param_constraints", "param_constraint"), r"grants:5: .*write `param_constraints`"),
        (YAML.replace("500_000", "500,000"), r"grants:6: .*must be a number"),
        (YAML.replace("500_000", "1e999"), r"grants:6: the number is too large"),
        (YAML.replace("capabilities", "capabilites"), r"grants:3: .*did you mean `capabilities`"),
        (YAML.replace("2099-01-01", "01/02/2099"), r"grants:2: .*is not a time"),
        (YAML.replace("tool:bank:send", "tool:bank"), r"grants:4: .*tool:<server>:<tool>"),
        (YAML.replace("tool:bank:send", "tool:bank:se*"), r"grants:4: .*is not a capability"),
        (YAML.replace("tool:bank:send", "mcp__bank__send"), r"grants:4: .*unknown op"),
        (YAML.replace("      ", "    "), r"grants:6: .*put it inside `param_constraints`"),
        (YAML + "      max_amount_sats: 9\n", r"grants:8: `max_amount_sats` is given twice"),
        (YAML + "status: paused\n", r"grants:8: .*active, suspended or revoked"),
        (YAML + "---\n" + YAML, r"grants:9: an earlier grant has the same identity"),
        (YAML.replace("  - op", "\t- op"), r"grants:4: .*not tabs"),
        ("match_sub: a\ncapabilities:\n", r"grants:2: `capabilities` has no value"),
        ('{"match_sub": "a",\n "capabilities": [}', r"grants:2: "),
        (f"```yaml\n{YAML}```", "remove the Markdown fence"),
        (YAML.replace("match_sub: ", "match_sub:\u00a0"), "no-break spaces"),
        (YAML.replace("heron", "heron\u200b"), r"grants:1: `heron\\u200b@example.org` holds an invisible"),
        (YAML.replace("bank:send", "bank:send\u200b"), r"grants:4: .*invisible character"),
        ("{match_sub: a, capabilities: [Read]}", "write `builtin:Read`"),
        ("{match_sub: a, capabilities: [{op: 'tool:*', limits: [{calls: 1.5, per: run}]}]}", "whole for calls"),
        ("label: x", "names nobody"),
        ("[5]", "must be an object"),
        ("", "holds no grant"),
        (YAML.encode("utf-16"), "save it as UTF-8"),
        ("[" * 100_000, "nesting depth"),
        ("a: &a [*a]", "aliases expand too far"),
        ("a: &a0 [x, x]\n" + "".join(f"b{n}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50)), "aliases expand too far"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_gets_one_message_with_the_place_and_the_remedy(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def apply(host, grants, **options):
    return host.run("grant", "apply", "-", input=json.dumps(grants), **options)


def test_apply_is_all_or_nothing(host):
    done = apply(host, [GRANT, {"match_sub": "egret", "Tables": 1}], status=2)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert host.json("grant", "list") == []


def test_apply_upserts_and_prints_the_mode(host):
    grants = [GRANT, {"match_sub": "egret"}, {"match_sub": "stork", "capabilities": []}]
    rows = [line.split()[:4] for line in apply(host, grants).stdout.splitlines()[1:4]]
    assert rows == [
        ["created", sub, "active", mode]
        for sub, mode in [(AGENT, "enforced"), ("egret", "permissive"), ("stork", "enforced")]
    ]
    assert apply(host, GRANT | {"enforcement": "Shadow"}).stdout.splitlines()[1].split()[:4] == [
        "updated",
        AGENT,
        "active",
        "shadow",
    ]
    assert [it["match_sub"] for it in host.json("grant", "list")] == ["egret", AGENT, "stork"]
    assert "max_amount_sats" in host.run("grant", "show", AGENT).stdout


def test_apply_leaves_a_suspension_and_never_revives_a_revoked_grant(host):
    grant_id = host.grant("tool:*")
    assert host.json("grant", "suspend", grant_id, "--reason", "audit")[0]["status_reason"] == "audit"
    assert "suspended" in apply(host, GRANT).stdout
    assert host.json("grant", "restore", AGENT)[0]["state"] == "active"
    host.run("grant", "revoke", AGENT)
    assert "is revoked" in apply(host, [{"match_sub": "egret"}, GRANT | {"status": "active"}], status=2).stderr
    assert "is revoked" in host.run("grant", "restore", AGENT, status=2).stderr
    assert [it["state"] for it in host.json("grant", "list")] == ["revoked"]


def test_a_slip_in_a_name_gets_the_nearest(host):
    host.grant("tool:*")
    assert f"did you mean `{AGENT}`" in host.run("grant", "revoke", "Heron@example.org", status=2).stderr
    assert f"did you mean `{AGENT}`" in host.run("grant", "show", "heron", status=2).stderr
    assert "did you mean `grant`" in host.run("grnat", status=2).stderr


def test_a_dispatched_agent_cannot_change_a_grant(host):
    assert "dispatched agent" in apply(host, GRANT, status=2, GRANTGATE_DISPATCHED="1").stderr


def test_doctor_names_what_is_wrong(host):
    host.grant("tool:*")
    assert {finding["level"] for finding in host.json("doctor")} == {"ok"}
    host.put("agent_grant", match_sub="egret", capabilities=[{"op": "tool:a:b", "param_constraints": {"Tables": []}}])
    assert (
        "egret is denied tool:a:b: unknown constraint `Tables`; write `tables`" in host.run("doctor", status=1).stdout
    )
    assert "GRANTGATE_CONSENT_TIMEOUT" in host.run("doctor", status=1, GRANTGATE_CONSENT_TIMEOUT="soon").stdout


def test_text_is_utf8_whatever_the_locale(host):
    host.grant("tool:*", sub="héron")
    assert "héron" in host.run("grant", "list", LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0").stdout
    assert "not UTF-8" in host.run("grant", "show", "h\udce9ron", status=2).stderr


def test_a_folder_whose_links_lead_in_a_circle_is_read_once(host):
    (policy := host.folder / "policy").mkdir()
    (policy / "heron.yaml").write_text("{match_sub: heron, capabilities: [builtin:Read]}")
    for name in ("current", "latest"):
        (policy / name).symlink_to(".")
    assert [it["name"] for it in host.json("grant", "apply", "policy")] == ["heron"]
