"""Least-privilege grants, written as an operator would write them, for three servers that people really run."""

import json
import subprocess

from tests.support.forked import sdk_python
from tests.support.peers import need, npm_program
from tests.support.wire import denial_of, text_of


def entry(op, **constraints):
    return {"op": f"tool:{op}", "param_constraints": constraints}


def verdicts(wire, *calls):
    """Every call that is allowed must also work at the server."""
    answers = [wire.call(*call) for call in calls]
    assert [text_of(it) for it in answers if it["result"].get("isError") and not denial_of(it)] == []
    return [denial_of(answer) is None for answer in answers]


def test_git(host):
    repo = str(host.folder / "repo")
    git = [need("git"), "-C", repo, "-c", "user.name=heron", "-c", "user.email=heron@example.org"]
    subprocess.run([need("git"), "init", "--quiet", "--initial-branch=main", repo], check=True)
    subprocess.run([*git, "commit", "--quiet", "--allow-empty", "--message=first"], check=True)
    host.grant(
        {**entry("git:*", paths_repo_path=[repo]), "consent": "always"},
        {"op": "tool:git:git_status", "consent": "never"},
        {**entry("git:git_log", max_max_count=50), "consent": "never"},
        {**entry("git:git_diff_unstaged", max_context_lines=10), "consent": "never"},
        {
            **entry(
                "git:git_create_branch",
                pattern_branch_name="agent/.+",
                allowed_base_branch=["main"],
                optional=["base_branch"],
            ),
            "consent": "never",
        },
        deny=["tool:git:git_reset"],
    )
    wire = host.proxy(*sdk_python("-m", "mcp_server_git"), name="git")
    wire.initialize()
    here = {"repo_path": repo}
    ordinary = [(tool, here) for tool in ("git_status", "git_log", "git_diff_unstaged")]
    ordinary += [("git_create_branch", here | {"branch_name": "agent/a"})]
    ordinary += [("git_create_branch", here | {"branch_name": "agent/b", "base_branch": None})]
    assert verdicts(wire, *ordinary) == [True] * 5
    forbidden = [
        ("git_status", {"repo_path": str(host.folder)}),
        ("git_log", here | {"max_count": 51}),
        ("git_reset", here),
    ]
    forbidden += [("git_create_branch", here | {"branch_name": "agent/c", "base_branch": "agent/a"})]
    assert verdicts(wire, *forbidden) == [False] * 4
    assert json.loads(host.records()[1]["args_summary"])["max_count"] == 10


def test_time(host):
    zones = ["Europe/Madrid", "UTC"]
    host.grant(entry("time:*", allowed_timezone=zones), entry("time:convert_time", allowed_source_timezone=zones))
    wire = host.proxy(*sdk_python("-m", "mcp_server_time"), name="time")
    wire.initialize()
    convert = {"source_timezone": "UTC", "time": "09:30", "target_timezone": "Asia/Tokyo"}
    calls = [
        ("get_current_time", {"timezone": "UTC"}),
        ("convert_time", convert),
        ("get_current_time", {"timezone": "Asia/Tokyo"}),
    ]
    assert verdicts(wire, *calls) == [True, True, False]


def test_memory(host):
    few = {"properties": {"entities": {"maxItems": 2}}}
    host.grant(
        "tool:memory:read_graph",
        "tool:memory:search_nodes",
        entry("memory:create_entities", json_schema=few, **{"allowed_entities[*].entityType": ["note"]}),
        entry("memory:add_observations", **{"pattern_observations[*].entityName": "note-.*"}),
    )
    wire = host.proxy(
        npm_program("mcp-server-memory"), name="memory", MEMORY_FILE_PATH=str(host.folder / "memory.jsonl")
    )
    wire.initialize()
    note = {"name": "note-1", "entityType": "note", "observations": []}
    added = {"observations": [{"entityName": "note-1", "contents": ["seen"]}]}
    ordinary = [
        ("create_entities", {"entities": [note]}),
        ("add_observations", added),
        ("search_nodes", {"query": "seen"}),
    ]
    assert verdicts(wire, *ordinary, ("read_graph",)) == [True] * 4
    forbidden = [{"entities": [note] * 3}, {"entities": [note | {"entityType": "person"}]}]
    assert (
        verdicts(wire, *(("create_entities", it) for it in forbidden), ("delete_entities", {"entityNames": ["note-1"]}))
        == [False] * 3
    )
