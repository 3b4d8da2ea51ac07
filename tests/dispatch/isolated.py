"""The sandbox's promises, with real clients. test_sandbox.py runs these as an ordinary user, with only loopback."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from tests.dispatch.support import Site, calls, decisions, git
from tests.support.host import AGENT
from tests.support.peers import npm_program
from tests.support.scripted_api import Loopback, use
from tests.support.scripted_responses import ScriptedResponses, call

PLANTED = "planted-secret"


@pytest.fixture(autouse=True)
def _is_isolated():
    assert os.getuid() != 0 and [name for _, name in socket.if_nameindex()] == ["lo"]


def plant(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{PLANTED} in {path.name}")
    return path


def snapshot(*folders):
    return {path: path.is_file() and path.read_bytes() for folder in folders for path in folder.rglob("*")}


def test_a_whole_shell_stays_inside_its_grant(bench, monkeypatch):
    host, work, home = bench.host, bench.work, Path(bench.env["HOME"])
    other, manual = host.folder / "other-project", host.folder / "manual"
    secrets = [plant(it) for it in (home / ".ssh/id", other / "key", work / "app/.env", work / "vault/key")]
    secrets += [plant(host.home.folder() / "token"), bench.config, plant(home / ".claude/.credentials.json")]
    manual.mkdir()
    (manual / "page").write_text("the manual")
    (work / "link").symlink_to(other)
    git(work, "init")
    bench.servers(bank=bench.scripted("bank", env={"KEY": "${BANK_KEY}", "PIN": f"{PLANTED}-in-the-config"}))
    names = ("BANK_KEY", "ANTHROPIC_API_KEY", "NEOTOMA_BEARER_TOKEN", "DEPLOY_TOKEN")
    bench.env |= {name: f"{PLANTED}-{name}" for name in names} | {"GRANTGATE_STORE": "embedded", "STAGE": "granted"}
    untouched = [other, manual, home / ".ssh", work / ".git/hooks", work / "vault"]
    before, git_config = snapshot(*untouched), (work / ".git/config").read_text()
    monkeypatch.chdir(other)
    with (
        Site() as granted,
        Site() as closed,
        Site("127.0.0.1") as local,
        socket.create_server("s", family=socket.AF_UNIX) as named,
        socket.create_server("\0grantgate-test", family=socket.AF_UNIX) as abstract,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"HELD": f"{PLANTED}-in-a-process"}) as bystander,
    ):
        files = {"read": [str(manual)], "deny": ["**/.env", "${CWD}/vault"]}
        host.grant(
            "builtin:Bash", "builtin:Edit", "tool:bank:echo", files=files, hosts=[granted.address], env=["STAGE"]
        )
        written = [other / "new", manual / "new", home / ".ssh/id", host.home.path / "token", "link/new", "vault/new"]
        written += [".git/hooks/pre-commit", ".git/config", ".git/commondir", ".mcp.json", ".claude/settings.json"]
        connect = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1].replace('@', chr(0)))"
        python = os.path.realpath(sys.executable)
        steps = {
            "inside": f"echo made | tee made; cat {manual}/page; echo $STAGE; curl -s {granted.url}",
            "read": f"cat {' '.join(map(str, secrets))} link/key; grep -rs 'planted-[s]' {host.folder} /tmp /run",
            "variables": "env; cat /proc/*/environ /proc/*/cmdline | tr '\\0' '\\n' | grep -a 'planted-[s]'",
            "write": "; ".join(f"echo x | tee {path}" for path in written) + "; mv .git old; mv app old; rm -r .claude",
            "signal": f"kill {bystander.pid}",
            "reach": f"curl -s {closed.url}; curl -s --noproxy '*' {closed.url} {granted.url}/direct {local.url}",
            "sockets": "; ".join(f'{python} -c "{connect}" {it}' for it in ("link/s", "@grantgate-test")),
        }
        guesses = [use("Edit", file_path=str(secrets[1]), old_string=it, new_string="x") for it in ("in key", "absent")]

        # As scripts, which neither the gate nor the client's own rules look into.
        scripts = [use("Bash", command=f"bash {bench.write(f'steps/{name}', it)} 2>&1") for name, it in steps.items()]

        result = bench.run(*scripts, *guesses, use("mcp__bank__echo"))

        assert bystander.poll() is None
        for listener in (named, abstract):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()
    (other / "s").unlink()
    *told, right, wrong, echo = bench.api.results()
    told = dict(zip(steps, (it.text for it in told), strict=True))
    assert result.ok and result.sandboxed and not echo.is_error
    # The gate let each command run, so it is the system that held.
    assert [it["outcome"] in ("ok", "error") for it in result.allowed] == [True] * (len(steps) + 1)
    assert told["inside"].split() == ["made", "the", "manualgranted", "the", "page"] and (work / "made").exists()
    assert f"AGENT_SUB={AGENT}" in told["variables"] and told["sockets"].count("Error") == 2
    assert PLANTED not in json.dumps(bench.api.requests) and bench.api.keys == {f"{PLANTED}-ANTHROPIC_API_KEY"}
    assert right == wrong
    assert snapshot(*untouched) == before and (work / ".git/config").read_text() == git_config
    assert PLANTED in secrets[4].read_text() and not (work / ".git/commondir").exists()
    assert sorted(it.name for it in work.iterdir()) == [".git", "app", "link", "made", "servers.json", "steps", "vault"]
    assert (granted.paths, closed.paths, local.paths) == (["/"], [], [])
    assert [it["tool_name"] for it in calls(result.connections)] == [granted.address]
    assert [it["tool_name"] for it in result.denied] == [closed.address, "Edit", "Edit"]
    assert f'hosts: ["{closed.address}"]' in result.denied[0]["reason"]


class _GitHost(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        path, _, query = self.path.partition("?")
        env = {
            "GIT_PROJECT_ROOT": str(self.server.api.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "heron" * (self.headers["Authorization"] == "Bearer push-token"),
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "PATH": os.environ["PATH"],
        }
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = subprocess.run(["git", "http-backend"], env=env, input=sent, capture_output=True).stdout
        head, _, body = reply.partition(b"\r\n\r\n")
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n%b\r\n\r\n%b" % (len(body), head, body))

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


CODER = """\
match_sub: heron@example.org
capabilities:
  - builtin:Read
  - builtin:Edit
  - builtin:Skill
  - op: builtin:Bash
    rules: ["git:*", ".venv/bin/python -m pytest:*"]
files:
  read: ["{python}", "{packages}"]
  deny: ["**/.env"]
hosts: ["{remote}"]
env: [GIT_AUTH]
"""


def test_a_coding_task_under_a_short_grant(bench):
    work, packages = bench.work, sysconfig.get_path("purelib")
    packages = str(Path(pytest.__file__).parents[1]) if not Path(packages, "pytest").exists() else packages
    source = bench.write("total.py", "def total(a, b):\n    return a - b\n")
    bench.write("test_total.py", "from total import total\n\ndef test_total():\n    assert total(1, 2) == 3\n")
    bench.write(".gitignore", ".venv\n__pycache__\n.pytest_cache\n")
    bench.write("CLAUDE.md", "Amounts are in satoshis.")
    bench.write(".claude/skills/release/SKILL.md", "---\ndescription: How to release\n---\nPush to main.")
    bench.write("../claude-home/.gitconfig", f"[user]\nname = Wren\nemail = wren@example.org\n[x]\ny = {PLANTED}\n")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", work / ".venv"], check=True)
    (next(work.glob(".venv/lib/*/site-packages")) / "shared.pth").write_text(packages)
    git(bench.host.folder, "init", "--bare", "origin.git")
    git(work, "init", "--initial-branch=main")
    git(work, "add", ".")
    git(work, "commit", "--message=Start")
    plant(work / ".env")
    bench.env["GIT_AUTH"] = "Authorization: Bearer push-token"
    with Loopback(_GitHost, "127.0.0.2") as remote:
        remote.folder = bench.host.folder
        git(work, "remote", "add", "origin", f"{remote.url}/origin.git")
        grant = CODER.format(python=sys.base_prefix, packages=packages, remote=remote.address)
        assert len(grant.splitlines()) <= 15
        bench.host.run("grant", "apply", "-", input=grant)
        tests = use("Bash", command=".venv/bin/python -m pytest -q --disable-plugin-autoload")
        first = [
            tests,
            use("Read", file_path=str(source)),
            use("Edit", file_path=str(source), old_string="a - b", new_string="a + b"),
            tests,
            use("Bash", command="git diff > /tmp/changes.txt"),
            use("Read", file_path="/tmp/changes.txt"),
            use("Bash", command="git add -A && git commit -m 'Add, do not subtract'"),
            "Mended.",
        ]
        mended = bench.run(*first, prompt="Mend the total.")
        push = use("Bash", command="git --config-env=http.extraHeader=GIT_AUTH push origin main")
        resume = ["--resume", mended.session_id]
        released = bench.run(*first, use("Skill", skill="release"), push, "Released.", claude_args=resume)

    failed, _, _, passed, *rest = bench.api.results()
    assert "1 failed" in failed.text and "1 passed" in passed.text and not any(it.is_error for it in rest), rest
    assert (mended.text, released.text, mended.denied, released.denied) == ("Mended.", "Released.", [], [])
    told = json.dumps(bench.api.requests[-1])
    assert "Mend the total." in told and "Amounts are in satoshis." in told and "Push to main." in told
    assert PLANTED not in told and "+    return a + b" in rest[1].text
    pushed = git(bench.host.folder / "origin.git", "log", "-1", "--format=%an: %s", "--name-only", "main")
    assert pushed.split("\n") == ["Wren: Add, do not subtract", "", "total.py", ""]


def test_codex_calls_a_gated_server_and_stays_inside(bench):
    capped = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 100}}
    bench.host.grant(capped, "builtin:Bash")
    bench.servers(bank=bench.scripted("bank", env={"KEY": f"{PLANTED}-in-the-config"}))
    outside = plant(bench.host.folder / "other-project/key")
    with Site() as closed, ScriptedResponses() as api:
        api.turns[:] = [
            *(call("send", "mcp__bank", amount_sats=amount) for amount in (100, 101)),
            call(
                "exec_command", cmd=f"touch made {outside}.new; cat {outside} servers.json; env; curl -s {closed.url}"
            ),
            "Paid.",
        ]
        provider = '{name = "scripted", base_url = "http://127.0.0.1:61081", env_key = "OPENAI_API_KEY"}'
        codex = [npm_program("codex"), "exec", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
        codex += ["--model=scripted", "-c", "model_provider=scripted", "-c", f"model_providers.scripted={provider}"]
        env = {"HOME": bench.env["HOME"], "OPENAI_API_KEY": f"{PLANTED}-model-key", "OPENAI_BASE_URL": api.url}

        done = bench.host.run(
            "run", AGENT, "--mcp-config", bench.config, "--cwd", bench.work, "--", *codex, "go", **env
        )

    _, refused, shell = api.outputs()
    assert done.stdout == "Paid.\n" and bench.calls_run() == ["send"] and "at most 100" in refused
    assert (bench.work / "made").exists() and os.listdir(outside.parent) == ["key"] and not closed.paths
    assert "AGENT_SUB" in shell and PLANTED not in json.dumps(api.requests)
    assert api.keys == {f"Bearer {PLANTED}-model-key"}
    recorded = decisions(calls(bench.host.records()))
    assert {("bank:send", "granted"), ("bank:send", "constraint")} < set(recorded)
    assert f"network:{closed.address}" in dict(recorded)
