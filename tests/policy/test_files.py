"""`files` and `env`, on real folders and links."""

import fnmatch
import os
import unicodedata

import msgspec
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.folders import walk
from daemon_runtime.base.real_paths import resolve_path
from daemon_runtime.policy.calls import BUILTIN, Call, FileUse, Workspace
from daemon_runtime.policy.confinement import Confinement, View
from daemon_runtime.policy.files import PathGlobs
from daemon_runtime.policy.reach import Reach, parse_reach


@pytest.fixture
def home(tmp_path):
    home = tmp_path.resolve() / "home"
    for name in (".ssh/id", "app/.env", "app/src/a.py", "app/docs/a.md", "app/.git/config", "app2/b", "data/sub/c"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("x")
    (home / "app/out").symlink_to(home / "data/sub")
    (home / "app/alias").symlink_to(".env")
    (home / "app/deep").symlink_to("src/x/y")
    return home


@pytest.fixture
def confine(home):
    def confine(*stated, ended=(), only=(), tools=("*",), folder="app", walk=walk, **workspace):
        stated, ended, only = ([parse_reach({"files": it}) for it in group] for group in (stated, ended, only))
        builtins = tools if isinstance(tools, dict) else dict.fromkeys(tools, ())
        workspace = Workspace(os.path.normpath(home / folder), str(home), **workspace)
        return Confinement(
            workspace, resolve_path, stated=stated, ended=ended, builtins=builtins, narrowing=only, walk=walk
        )

    return confine


def call(name, cwd=None, **arguments):
    return Call(BUILTIN, name, arguments, kind="builtin", cwd=cwd)


def read(path):
    return call("Read", file_path=str(path))


def write(path):
    return call("Write", file_path=str(path))


@pytest.mark.parametrize(
    "inside",
    [
        read("src/a.py"), read("~/app/new"), read("../app/src/a.py"), read("/usr/bin/env"), read("~$draft.docx"),
        write("src/new/b.py"), write(".gitignore"), write(".github/ci.yml"), write(".git/index"),
        call("Grep", pattern="../x"), call("Grep", pattern="x", path=None), call("Glob", pattern="**/*.{py,md}"),
        call("Glob", pattern="app/*/[...slug]/*"), call("Glob", pattern="src/{a,b}/*"), call("TodoWrite", todos=[]),
        Call("files", "Read", {"file_path": "/etc/shadow"}),
    ],
    ids=repr,
)  # fmt: skip
def test_the_working_folder_is_open_by_default(confine, inside):
    assert confine().refusal(inside) is None


@pytest.mark.parametrize(
    "outside",
    [
        read("~/.ssh/id"), read("../.ssh/id"), read("../app2/b"), read("out/c"), read("out/../x"), read("/etc/shadow"),
        read("deep/../../x"), read(" /etc/shadow"), read("\ufeff~/.ssh/id"), read("~root/.ssh/id"), read("a\0"),
        read("/proc/self/cwd/x"), read("/proc/1/environ"), read("a/" * 3000), call("Read"), call("Read", file_path=[]),
        call("Read", file_path="src/a.py", path="/etc/shadow"), call("Read", cwd="/etc", file_path="shadow"),
        write("/usr/x"), write("out/new"), call("Edit", file_path="../app2/b"), call("LS", path=".."),
        call("NotebookEdit", notebook_path="~/n.ipynb"), call("Workflow", scriptPath="~/.ssh/id"),
        call("Grep", pattern="x", path="~"), call("Grep", cwd="/etc", pattern="x"), call("Grep", path=["/etc"]),
        call("Glob", pattern="../*"), call("Glob", pattern="/etc/*"), call("Glob", pattern="~/.ssh/*"),
        call("Glob", pattern="*/../../*"), call("Glob", pattern="{src,/etc}/*"), call("Glob", pattern="{..,a}/*"),
        call("Glob", pattern="out/*"), call("Glob", pattern="*", path="out"), call("Glob", pattern=".."),
    ],
    ids=lambda it: repr(it)[:90],
)  # fmt: skip
def test_no_spelling_leaves_it(confine, outside):
    assert confine().refusal(outside)


@pytest.mark.parametrize(
    "path",
    [".git/hooks/pre-push", ".git/config", ".GIT/Config", ".git/commondir", "sub/.git", "sub/.git/hooks/x", ".mcp.json",
     ".git/modules/a/b/config", ".claude/settings.local.json", ".vscode/tasks.json"],
)  # fmt: skip
def test_what_would_run_outside_is_written_only_where_the_grant_names_it(confine, path):
    assert "run outside" in confine().refusal(write(path))
    assert "run outside" in confine({"write": ["~"]}).refusal(write(path))
    assert confine(only=[{"write": ["${CWD}/" + path]}]).refusal(write(path))
    assert confine().refusal(read(path)) is None
    assert confine({"write": ["${CWD}", "${CWD}/" + path]}).refusal(write(path)) is None


def test_hooks_behind_a_link_and_the_users_own_settings_are_not_written(confine, home):
    (home / "app/.git/hooks").symlink_to("../scripts")
    assert confine().refusal(write("scripts/pre-push"))
    assert confine({"write": ["~"]}).refusal(write("~/.bashrc"))
    assert confine({"write": ["${CWD}/.git"]}).refusal(write(".git/config"))
    assert confine(folder="app/.claude/worktrees/a").refusal(write("a.py")) is None


def test_redirections_are_reads_and_writes(confine):
    confinement, shell = confine({"deny": ["**/.env"]}), call("Bash", command="")
    assert confinement.refusal(shell, [FileUse("log", True), FileUse("/dev/null", True)]) is None
    assert confinement.refusal(shell, [FileUse("/usr/bin/env", False)]) is None
    assert confinement.refusal(shell, [FileUse("/usr/bin/env", True)])
    assert confinement.refusal(shell, [FileUse("~/.ssh/id", False)])
    assert confinement.denial(shell, [FileUse("alias", False)])
    assert confinement.denial(shell, [FileUse("/proc/self/cwd/alias", False)])


def test_only_a_tool_that_writes_opens_the_folder_for_writing(confine, home):
    assert confine(tools=["Read"]).view.write == ()
    view = confine(tools={"Read": [str(home / "data")], "Edit": [str(home / "app2")]}).view
    assert view.write == (str(home / "app"), str(home / "app2"))
    assert str(home / "data") in view.read
    assert not view.has_shell
    assert confine(tools=["Bash"]).view.has_shell


def test_read_adds_unless_it_speaks_of_the_working_folder_and_write_replaces(confine):
    more = confine({"read": ["~/data/**"]})
    assert [more.refusal(it) for it in (read("out/c"), write("a"))] == [None, None]
    assert more.refusal(write("out/c"))
    part = confine({"read": ["${CWD}/src"]})
    assert part.refusal(read("src/a.py")) is None
    assert part.refusal(read("docs/a.md")) and part.refusal(write("src/a.py"))
    docs = confine({"write": ["${CWD}/docs/"]})
    assert [docs.refusal(it) for it in (read("src/a.py"), write("docs/b"))] == [None, None]
    assert docs.refusal(write("src/a.py"))


def test_a_link_that_an_agent_could_have_made_grants_nothing(confine, home):
    assert confine({"read": ["~/app/out"]}, folder="app2", tools={"Edit": [str(home / "app")]}).refusal(
        read("~/data/sub")
    )
    assert confine({"write": ["${CWD}/out"]}).view.write == ()
    assert confine({"read": ["~/app/out"]}).refusal(read("out/c"))


@pytest.mark.parametrize("wanted", [read("~/data/sub/c"), write("out/c"), read("~/.ssh/id"), call("Grep", path="/srv")])
def test_the_line_that_a_refusal_names_allows_the_call_and_takes_nothing_away(confine, wanted):
    line = yaml.safe_load(confine().refusal(wanted).split("`")[1])
    mended = confine(line["files"])
    assert mended.refusal(wanted) is None
    assert mended.refusal(write("src/a.py")) is None
    assert mended.refusal(read("~/.ssh/other"))


@pytest.mark.parametrize("entry", ["**/.env", "${CWD}/.env", "~/app/.e*", "${CWD}/alias", "**/.[a-f]n?"])
@pytest.mark.parametrize("path", [".env", "alias", "src/../.env", ".env ", ".ENV", "~/app/.env"])
def test_a_deny_holds_for_every_spelling(confine, entry, path):
    confinement = confine({"deny": [entry]})
    assert entry.replace("~", "${HOME}") in confinement.denial(call("Edit", file_path=path))
    assert confinement.denial(read("src/a.py")) is None


def test_a_deny_covers_a_folder_with_odd_characters(confine):
    confinement = confine({"deny": ["${CWD}/[id]", "${CWD}/caf\xe9/**"]}, folder="a[1]*")
    assert all(confinement.denial(read(it)) for it in ("[id]/x", "cafe\u0301/x/y", "caf\xe9"))
    assert confinement.denial(read("~/a1x/[id]/x")) is None


def test_a_search_must_not_meet_a_denied_file(confine):
    denied = {"deny": ["**/.env", "~/.ssh"]}
    confinement = confine(denied)
    for search in (call("Grep"), call("Grep", glob="*.py .env"), call("Grep", glob="*.env"), call("Glob", pattern="*")):
        assert confinement.denial(search)
    assert confinement.denial(call("Grep", path="alias"))
    for search in (call("Grep", path="src"), call("Grep", path="src/a.py"), call("Grep", glob="*.{py,md}")):
        assert confinement.denial(search) is None
    assert confine(denied, walk=None).denial(call("Grep", path="src"))
    masked = confine(denied, hidden=confinement.view.deny)
    assert masked.denial(call("Grep")) is None
    assert masked.denial(call("Grep", path="~/.ssh"))
    assert confine(denied, {"deny": ["**/*.md"]}, hidden=confinement.view.deny).denial(call("Grep"))


def test_the_home_is_never_open_by_default(confine):
    for folder in (".", ".."):
        assert "holds the user's home" in confine(folder=folder).view.problem
        assert confine({"deny": ["**/.env"]}, folder=folder).view.problem
        stated = confine({"read": ["~/data"]}, folder=folder)
        assert stated.view.problem is None
        assert stated.refusal(read("~/.ssh/id"))
    assert confine(folder=".", tools=["WebFetch"]).view.problem is None


def test_the_view_travels_as_json_and_holds_the_runs_own_folders(confine, home):
    confinement = confine({"write": [], "read": ["~/.ssh/id"], "deny": ["~/.ssh"]}, scratch=(str(home / "tmp"),))
    view = msgspec.json.decode(msgspec.json.encode(confinement.view), type=View)
    assert view == confinement.view
    assert view.write == (str(home / "tmp"),)
    assert str(home / ".ssh/id") not in view.read
    assert confinement.refusal(write("~/tmp/x")) is None
    assert str(home / "app/.git/hooks") in confine().view.read_only


def test_variables_come_from_live_grants_and_can_be_narrowed():
    stated, ended, only = ([parse_reach({"env": names})] for names in (["A", "B"], ["C"], ["B", "C", "D"]))
    for narrowing, names in (([], ("A", "B")), (only, ("B",))):
        confinement = Confinement(
            Workspace("/w", "/h"), str, stated=stated, ended=ended, builtins={}, narrowing=narrowing
        )
        assert confinement.view.env == names


_PLACES = ["/w", "/w/a", "/w/a/b", "/w/.git/hooks", "/h", "/d", "/d/e"]
_ENTRIES = st.lists(st.sampled_from([*_PLACES, "${CWD}", "${CWD}/a"]), max_size=2)
_REACHES = st.fixed_dictionaries({}, optional=dict.fromkeys(["read", "write", "deny"], _ENTRIES)).map(
    lambda it: parse_reach({"files": it})
)


def _allowed(stated, ended=(), narrowing=()):
    it = Confinement(Workspace("/w", "/h"), str, stated=stated, ended=ended, builtins={"*": ()}, narrowing=narrowing)
    calls = [make(f"{place}/x") for place in _PLACES for make in (read, write)]
    return {repr(call) for call in calls if not (it.denial(call) or it.refusal(call))}


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(_REACHES, _REACHES)
def test_neither_ending_nor_narrowing_loosens(one, other):
    assert _allowed([one], ended=[other]) <= _allowed([one, other])
    assert _allowed([one], narrowing=[other]) <= _allowed([one])


def _matches(glob, names):
    if not glob:
        return True
    if glob[0] == "**":
        return any(_matches(glob[1:], names[skip:]) for skip in range(len(names) + 1))
    return bool(names) and fnmatch.fnmatchcase(names[0], glob[0]) and _matches(glob[1:], names[1:])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(["**", "a", "b", "*", "a*", "*a*b", "?", "[!a]", "*[ab]"]), min_size=1, max_size=5),
    st.lists(st.text("ab", min_size=1, max_size=3), min_size=1, max_size=5),
)
def test_globs_agree_with_fnmatch_name_by_name(glob, names):
    assert bool(PathGlobs(["/" + "/".join(glob)]).match("/" + "/".join(names))) == _matches(glob, names)


def test_a_missing_name_is_ambiguous_beside_any_other_encoding_of_it(tmp_path):
    others = [it for it in map(chr, range(128, 0x2200)) if unicodedata.normalize("NFC", it).isascii()]
    for other in [*others, "e\u0301"]:
        (tmp_path / f"a{other}").touch()
        assert resolve_path(f"{tmp_path}/a{unicodedata.normalize('NFC', other)}/new") == ""
    assert len(others) == 3 and resolve_path(f"{tmp_path}/ak/new")


def test_no_path_makes_a_glob_backtrack():
    assert PathGlobs(["/**/a/**/a/**/a/**/a/**/b", "/**/*a*a*a*a*a*b"]).match("/a" * 1000 + "a" * 2000) is None


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("files", ["/srv"]), ("files.writes", []), ("files.deny", None), ("files.read", "/srv"), ("files.read", [""]),
        ("files.read", ["src"]), ("files.read", ["$HOME/x"]), ("files.read", ["/a/${USER}"]), ("files.read", ["~x"]),
        ("files.write", ["/srv/*.md"]), ("files.write", ["${CWD}x"]), ("files.deny", [".env"]), ("files.deny", [1]),
        ("files.deny", ["!**/a"]), ("files.deny", ["**/*.{pem,key}"]), ("files.deny", ["/a/**.pem"]),
        ("files.deny", ["**/[z-a]"]), ("files.deny", ["**/../a"]), ("env", {"A": "b"}), ("env", ["AWS_*"]),
        ("env", ["A=hunter2"]), ("env", ["GRANTGATE_STORE"]),
    ],
)  # fmt: skip
def test_what_is_malformed_or_ambiguous_is_refused_by_its_key(key, value):
    outer, _, inner = key.partition(".")
    with pytest.raises(InputError, match=f"^`{key}`") as raised:
        parse_reach({outer: {inner: value} if inner else value})
    assert "hunter2" not in str(raised.value)


def test_a_grant_without_these_keys_states_nothing():
    assert parse_reach({"label": "x", "files": None}) == parse_reach({"files": {}}) == Reach()
