from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from daemon_runtime.admin.migration.definitions import parse_definitions, read_mapping, read_paths
from daemon_runtime.admin.migration.tool_lists import ToolNames, split_list
from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.capability import parse_capability

SERVERS = {
    "ledger": ["store", "ledger_read", "a.b", "a_b", "x.y", "search"],
    "Web in Browser": ["find", "search"],
    "deep__name": ["go__on"],
}


def bash(rule):
    return {"op": "builtin:Bash", "rules": [rule]}


@pytest.mark.parametrize(
    "written",
    [
        ["Read", "Bash(gh pr view:*)", "mcp__a__b"],
        "Read, Bash(gh pr view:*), mcp__a__b",
        "Read Bash(gh pr view:*)  mcp__a__b",
        " Read,Bash (gh pr view:*),\n\tmcp__a__b, Read,",
        '["Read", "Bash(gh pr view:*)", "mcp__a__b"]',
        ["Read, Bash(gh pr view:*)", None, " mcp__a__b "],
    ],
)
def test_every_form_of_a_list_gives_the_same_entries(written):
    assert split_list(written) == ["Read", "Bash(gh pr view:*)", "mcp__a__b"]


def test_rules_keep_their_spaces_and_commas():
    assert split_list("Bash(cut -d, -f1:*), bash:gh pr create, Read") == [
        "Bash(cut -d, -f1:*)", "bash:gh pr create", "Read",
    ]  # fmt: skip
    assert split_list([{"bash": "git log"}, "bash:echo a, b"]) == ["bash: git log", "bash:echo a, b"]


@pytest.mark.parametrize("written", ['["Read"', 7, {"Read": True}, [["Read"]], "[" * 100_000], ids=range(5))
def test_what_is_no_list_is_refused(written):
    with pytest.raises(InputError):
        split_list(written)


@pytest.mark.parametrize(
    ("entry", "meaning"),
    [
        ("mcp__ledger__store", {"op": "tool:ledger:store"}),
        ("mcp__computer-use__screenshot", {"op": "tool:computer-use:screenshot"}),
        ("mcp__Web_in_Browser__find", {"op": "tool:Web_in_Browser:find"}),
        ("mcp__ledger__*", {"op": "tool:ledger:*"}),
        ("mcp__ledger", {"op": "tool:ledger:*"}),
        ("WebFetch", {"op": "builtin:WebFetch"}),
        ("Bash(gh pr view:*)", bash("gh pr view:*")),
        ("Bash(npm run eval:tier1:*)", bash("npm run eval:tier1:*")),
        ("bash:gh pr create", bash("gh pr create")),
        ("Bash(git\u00a0push:*)", bash("git push:*")),
        ("Bash(*)", {"op": "builtin:Bash"}),
        ("tool:ledger:store", {"op": "tool:ledger:store"}),
    ],
)
def test_entries_that_need_no_config(entry, meaning):
    assert ToolNames().resolve(entry) == [meaning]


@pytest.mark.parametrize(
    ("entry", "ops"),
    [
        ("mcp__Web_in_Browser__find", ["tool:Web in Browser:find"]),
        ("mcp__Web_in_Browser", ["tool:Web in Browser:*"]),
        ("mcp__ledger__x_y", ["tool:ledger:x.y"]),
        ("mcp__deep__name__go__on", ["tool:deep__name:go__on"]),
        ("mcp__deep__name", ["tool:deep__name:*"]),
        ("mcp__ledger__s*", ["tool:ledger:store", "tool:ledger:search"]),
        ("ledger_read", ["tool:ledger:ledger_read"]),
    ],
)
def test_lossy_and_bare_names_are_looked_up(entry, ops):
    assert [it["op"] for it in ToolNames(SERVERS).resolve(entry)] == ops


def test_a_server_behind_another_name_is_granted_by_its_own():
    assert ToolNames({"bank": ["send"]}, {"bank": "money"}).resolve("mcp__money__send") == [{"op": "tool:bank:send"}]


@pytest.mark.parametrize(
    ("servers", "entry", "why"),
    [
        (None, "*", "migrate learn"),
        (None, "git", "names no server"),
        (None, "read", "did you mean `Read`"),
        (None, "mcp__a__b__c", "where the server's name ends"),
        (None, "mcp__*", "no one server"),
        (None, "mcp__a__b*", "--mcp-config"),
        (None, "Read(./src/**)", "no such rule"),
        (None, "Bash(git status", "parentheses"),
        (None, "Bash(git\u200b push)", "invisible"),
        (None, "Bash()", "rules"),
        (None, "bash:git log Read", "where the command ends"),
        (SERVERS, "search", "tool:ledger:search or tool:Web in Browser:search"),
        (SERVERS, "mcp__ledger__a_b", "tool:ledger:a.b or tool:ledger:a_b"),
        (SERVERS, "mcp__ledger__stroe", "did you mean `mcp__ledger__store`"),
        (SERVERS, "mcp__other", "no configured server"),
        (SERVERS, "mcp__*", "no configured server"),
        (SERVERS, "git", "no configured server"),
        (SERVERS | {"down": None}, "ledger_read", "may belong to `down`"),
        (SERVERS | {"down": None}, "mcp__down__x", "did not list"),
    ],
)
def test_what_is_not_certain_is_never_guessed(servers, entry, why):
    with pytest.raises(InputError) as raised:
        ToolNames(servers).resolve(entry)
    assert why in str(raised.value)


PIECES = st.sampled_from(["mcp__", "__", "ledger", "store", "Bash", "bash:", "Read", "tool:", *"*(),: \n[]\"'_-é"])
TEXT = st.lists(PIECES, max_size=12).map("".join)


@given(TEXT | st.lists(TEXT | st.none() | st.integers() | st.dictionaries(TEXT, TEXT, max_size=2), max_size=4))
def test_any_list_gives_sound_capabilities_or_a_reason(value):
    with suppress(InputError):
        for entry in split_list(value):
            for names in (ToolNames(), ToolNames(SERVERS)):
                with suppress(InputError):
                    for capability in map(parse_capability, names.resolve(entry)):
                        assert capability.kind and not capability.problem
                        assert capability.op != "tool:*" or entry.startswith("tool:")


@pytest.mark.parametrize(
    "text",
    [
        "---\nname: wren\ntools: Read, Grep\n---\nBody\n---\ntools: Bash\n",
        "<!-- generated\n---\n-->\n\n---\nname: wren\nallowed-tools:\n  - Read\n  - Grep\n---",
        "\n--- \naauth_sub: ' wren '\nname: other\nallowed_tools: [Read, Grep] # why\n...\n",
        "---\nName: wren\nallowedTools: >\n  Read\n  Grep\n---\n",
        "---\nname: wren\ndescription: Use when: asked\nuser: hello\nuser: again\ntools:\n- Read\n- Grep\n---\n",
        "---\nname: wren\ntool_allowlist:\ntools: Read Grep\n---\n",
        '{"entities": [{"entity_id": "e", "snapshot": {"name": "wren", "tool_allowlist": "[\\"Read\\",\\"Grep\\"]"}}]}',
    ],
)
@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_definitions_as_people_save_them(tmp_path, text, mark, newline):
    path = tmp_path / "wren.md"
    path.write_bytes((mark + text.replace("\n", newline)).encode())
    (definition,) = read_paths([str(path)])
    assert (definition.subject, definition.entries, definition.problems) == ("wren", ["Read", "Grep"], ())


@pytest.mark.parametrize("written", ["*", '"*"', "[*]", "\n  - *"])
def test_a_star_needs_no_quotes(written):
    assert parse_definitions(f"---\nname: wren\ntools: {written}\n---\n", "wren.md")[0].entries == ["*"]


def test_one_definition_on_each_line():
    found = parse_definitions('{"name": "wren", "tools": "Read"}\n\n{"name": "jay", "tools": []}\n', "a.jsonl")
    assert [(it.source, it.entries) for it in found] == [("a.jsonl:1", ["Read"]), ("a.jsonl:3", [])]


def test_the_allowlist_wins_and_what_loses_is_named():
    text = "---\nname: wren\ntools: Bash\ntool_allowlist: [Read, Write]\ndisallowedTools: Write\n---\n"
    (definition,) = parse_definitions(text, "wren.md")
    assert (definition.entries, definition.source) == (["Read", "Write"], "wren.md:4")
    assert [it.reason[:19] for it in definition.problems] == ["`tools` is not read"]
    assert definition.disallowed == ("Write",)


def test_every_file_of_a_folder_is_accounted_for(tmp_path):
    files = {
        "README.md": ("# Agents\n", "no front matter"),
        "a/endless.md": ("---\nname: a\n", "never ends"),
        "a/listless.MD": ("---\nmodel: a\n---\n", "lists no tools"),
        "a/SKILL.md": ("---\nname: a\n---\n", "lists no tools"),
        "package.json": ('{"name": "a", "description": "b"}', "lists no tools"),
        "twice.md": ("---\nname: a\ntools: Read\ntools: Bash\n---\n", "twice.md:4"),
        "blank.json": ("\n", "it is empty"),
        "settings.json": ('{\n// ours\n"permissions": {"deny": []}\n}', "no comments"),
        "zero.md": ("\0", "not UTF-8"),
    }
    (tmp_path / "a").mkdir()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    for name, (text, _) in files.items():
        (tmp_path / name).write_text(text)
    found = {it.source.partition(":")[0]: it for it in read_paths([str(tmp_path), str(tmp_path / "a")])}
    assert len(found) == len(files)
    for name, (_, why) in files.items():
        assert found[str(tmp_path / name)].entries is None
        assert why in found[str(tmp_path / name)].problems[0].reason


def test_a_mapping_file(tmp_path):
    path = tmp_path / "mapping.yaml"
    path.write_text("pay: wallet:send\ngit: Bash(git:*)\nboth: [tool:a:b, mcp__c__d, Web in Browser:find]\nold: []\n")
    assert read_mapping(path, ToolNames()) == {
        "pay": [{"op": "tool:wallet:send"}],
        "git": [bash("git:*")],
        "both": [{"op": "tool:a:b"}, {"op": "tool:c:d"}, {"op": "tool:Web in Browser:find"}],
        "old": [],
    }
    path.write_text("pay: wallet:send\ngit:\n")
    with pytest.raises(InputError, match=r"mapping\.yaml:2: `git`"):
        read_mapping(path, ToolNames())


LINES = ["---\n", "name: a\n", "tools:", "snapshot:", "<!--", "-->", "- ", "Read", "<<: ", *"*&[]{}:,\"' \n1"]


@given(st.lists(st.sampled_from(LINES), max_size=14).map("".join), st.sampled_from([".md", ".yaml", ".jsonl"]))
def test_any_file_gives_definitions_or_a_reason(text, suffix):
    with suppress(InputError):
        for definition in parse_definitions(f"---\n{text}\n---\n" if suffix == ".md" else text, f"a{suffix}"):
            assert definition.problems or definition.entries is not None
