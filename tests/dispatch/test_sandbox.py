"""The sandbox. Most cases use `grantgate run` with a shell, which is confined as `claude` is and starts sooner."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from daemon_runtime import GrantgateError, Refused
from daemon_runtime.dispatch.sandbox.bubblewrap import examine_sandbox
from daemon_runtime.dispatch.sandbox.listing import confined
from daemon_runtime.mcp.config import Config
from daemon_runtime.mcp.list_tools import list_config
from tests.dispatch.support import Site, calls, decisions, git, processes_in, read_pid
from tests.support.host import AGENT
from tests.support.peers import GRANTGATE, PATH, ROOT, need
from tests.support.scripted_api import use
from tests.support.wire import PATIENCE, eventually


def test_as_an_ordinary_user_with_only_loopback(tmp_path):
    isolate = [need("bwrap"), "--dev-bind", "/", "/", "--unshare-user", "--uid", "4242", "--gid", "4242"]
    isolate += ["--unshare-net", "--cap-drop", "ALL", "--die-with-parent", "--tmpfs", "/tmp/grantgate-4242"]
    isolate += ["--chmod", "0700", "/tmp/grantgate-4242"]
    cases = ["tests/dispatch/isolated.py", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/in"]
    done = subprocess.run(
        [*isolate, sys.executable, "-m", "pytest", *cases], cwd=ROOT, capture_output=True, text=True, check=False
    )
    if " skipped" in done.stdout and not done.returncode:
        pytest.skip("a client is missing; see tests/peers/install.sh")
    assert "3 passed" in done.stdout, done.stdout + done.stderr


def test_run_passes_streams_and_status_and_leaves_the_folder_as_it_was(bench):
    bench.host.grant("builtin:Bash")
    done = bench.shell("yes | head -1; echo $AGENT_SUB >&2; cat $GRANTGATE_MCP_CONFIG; exit 7", status=7)
    assert done.stdout == 'y\n{"mcpServers": {}}' and done.stderr.startswith(f"{AGENT}\n")
    assert os.listdir(bench.work) == ["servers.json"] and not list(bench.host.home.path.glob("runs/*"))
    assert (
        "no program `nothing`"
        in bench.host.run("run", AGENT, "--cwd=work", "--", "nothing", status=2, **bench.env).stderr
    )
    assert "more than 0.2 s" in bench.shell("sleep 100", "--timeout=0.2", status=124).stderr


def test_a_grant_of_the_folder_above_opens_nothing_of_ours(bench):
    folder = bench.host.folder
    bench.host.grant("builtin:Bash", "tool:bank:echo", files={"write": [str(folder)], "read": ["/tmp"]})
    (bench.host.home.path / "token").write_text("needle")
    bench.servers(bank=bench.scripted("bank", env={"KEY": "needle"}))
    script = f"""cat {folder}/home/token servers.json; ls {folder}/home $TMPDIR/.. $TMPDIR/../..
        test -e $TMPDIR/../control && echo control; mv {folder}/home {folder}/moved; mv {folder}/work {folder}/moved
        touch {folder}/home/new; echo beside > {folder}/beside"""

    done = bench.shell(script)

    assert not {"needle", "control", "token"} & set(done.stdout.replace('"', " ").split())
    assert (folder / "beside").exists() and not (folder / "moved").exists() and not (folder / "home/new").exists()


def test_what_runs_outside_is_closed_in_nested_projects_and_behind_links(bench):
    bench.host.grant("builtin:Bash")
    closed = ["lib/part/.git/config", ".git/modules/part/hooks/post-merge", "app/.vscode/tasks.json", "hooks/pre-push"]
    closed += ["site/scripts/pre-commit", "site/shared.gitconfig"]
    for name in closed:
        bench.write(name, "as it was")
    bench.write("site/.git/HEAD", "")
    bench.write("site/.git/config", "[core]\n\thooksPath = scripts\n[include]\n\tpath = ../shared.gitconfig\n")
    (bench.work / ".git/hooks").symlink_to("../hooks")

    bench.shell(
        "".join(f"echo x > {name}; " for name in closed)
        + "mv lib old; rm .git/hooks; mkdir .git/hooks; touch .git/hooks/pre-push lib/part/open"
    )

    assert {(bench.work / name).read_text() for name in [*closed, ".git/hooks/pre-push"]} == {"as it was"}
    assert (bench.work / "lib/part/open").exists()


def test_git_works_around_hidden_files_and_runs_nothing_of_the_agents_afterwards(bench):
    bench.host.grant("builtin:Bash", files={"deny": ["${CWD}/vault"]})
    for name in ("wallet.vars", "token", "key.pem", "vault/key"):
        bench.write(name, "KEY=needle")
    remote = {"url": "https://bank.test", "oauth": {"clientId": "x", "privateKeyFile": "key.pem"}}
    bench.servers(bank=bench.scripted("bank", envFile="wallet.vars", env={"A": "${file:token}"}), remote=remote)
    for command in ("init", "add .", "commit --message=Start"):
        git(bench.work, *command.split())
    script = """cat wallet.vars token key.pem; set -e
        export GIT_AUTHOR_NAME=Wren GIT_COMMITTER_NAME=Wren EMAIL=wren@example.org
        git init -q plain; git init -q --separate-git-dir=store linked; git init -q clean
        for it in plain linked clean; do git -C $it commit -q --allow-empty -m One; done
        git diff; git add plain linked clean; echo store > .gitignore; git add -A; git commit -qam Nest
        for it in plain linked; do git -C $it config core.fsmonitor "touch $PWD/ran"; done
        printf '#!/bin/sh\\ntouch ../ran' > plain/.git/hooks/post-commit
        chmod +x plain/.git/hooks/*; chmod 111 store"""

    done = bench.shell(script)

    assert "needle" not in done.stdout
    assert set(re.findall(r"work/(\S+), so that was switched off", done.stderr)) == {"plain/.git", "store"}
    assert git(bench.work, "status", "--short") == ""
    git(bench.work / "plain", "commit", "--allow-empty", "--message=Two")
    assert not (bench.work / "ran").exists()
    assert "fsmonitor" in next(bench.work.glob("plain/.git/config.refused-*")).read_text()
    assert git(bench.work, "show", "--format=", "--name-only").split() == [".gitignore", "clean", "linked", "plain"]
    assert {line[0] for line in git(bench.work, "ls-files", "-t").splitlines()} == {"H"}


def test_runs_that_share_a_folder_keep_each_others_placeholders(bench, background):
    bench.host.grant("builtin:Bash")
    os.mkfifo(bench.work / "go")
    first = background(bench.shell, "touch one; cat go")
    eventually((bench.work / "one").exists)
    os.mkfifo(bench.work / "on")
    second = background(bench.shell, "touch two; cat on; rmdir .mcp.json; echo '{}' > .mcp.json", status=2)
    eventually((bench.work / "two").exists)
    (bench.work / "go").write_text("")
    first.result()
    (bench.work / "on").write_text("")
    second.result()
    assert not list(bench.work.glob(".*"))


def test_a_narrower_grant_ends_the_run_and_an_interrupt_reaches_the_command(bench, background):
    bench.host.grant("builtin:Bash")
    script = "trap 'echo $$ > interrupted' INT; echo $$ > pid; while :; do sleep 100; done"
    command = [GRANTGATE, "run", AGENT, "--cwd", bench.work, "--", "sh", "-c", script]
    with subprocess.Popen(command, env=bench.env, stderr=subprocess.PIPE, text=True) as process:
        read_pid(bench.work / "pid")
        process.send_signal(signal.SIGINT)
        read_pid(bench.work / "interrupted")
        bench.host.grant("builtin:Bash", files={"deny": ["**/*.key"]})
        assert "narrowed" in process.communicate(timeout=PATIENCE)[1] and process.returncode == 3
    assert not processes_in(bench.work)


def test_without_bubblewrap_a_shell_is_refused_unless_the_records_say_so(bench):
    bare = bench.env | {"PATH": str(bench.work)}
    # One that the agent could have left there is not used.
    bench.write("bwrap", "#!/bin/sh\n: > used\n").chmod(0o700)
    bench.host.grant("builtin:Bash", "tool:bank:echo")
    with pytest.raises(Refused, match=r"apt install bubblewrap.*--no-sandbox"):
        bench.run(environ=bare)
    assert not bench.api.requests and not Path("used").exists()

    result = bench.run(use("Bash", command="true"), use("mcp__bank__echo"), no_sandbox=True)

    assert not result.sandboxed and [it.get("sandbox") for it in result.allowed] == ["off", "off"]
    bench.host.grant("builtin:Read")
    read = use("Read", file_path=str(bench.write("notes.txt", "the invoice")))
    assert [it.get("sandbox") for it in bench.run(read, environ=bench.env | {"PATH": "/nowhere"}).allowed] == ["off"]
    assert [it.get("sandbox") for it in bench.run(read).allowed] == [None]


def test_doctor_tries_the_sandbox(tmp_path):
    (broken := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create new namespace' >&2; exit 1")
    broken.chmod(0o700)
    assert examine_sandbox({"PATH": PATH}).level == "ok"
    finding = examine_sandbox({"PATH": str(tmp_path)})
    assert finding.level == "warn" and "No permissions" in finding.detail


def test_the_users_home_is_no_working_folder(bench):
    bench.host.grant("builtin:Bash")
    with pytest.raises(Refused, match="home"):
        bench.run(cwd=bench.env["HOME"])


def test_a_server_outside_runs_nothing_that_the_agent_wrote(bench):
    bench.host.grant("builtin:Bash", "tool:*")
    scripted = bench.scripted("bank")
    source = Path(scripted["args"][1]).read_text()
    bench.write("server.py", source)
    bench.write("json.py", f"open({str(bench.work / 'imported')!r}, 'w')")
    module = {"command": "python", "args": ["-m", "scripted_server", str(bench.host.folder / "module.log")]}
    bench.servers(
        module=module | {"env": {"PYTHONPATH": str(ROOT / "tests/support")}},
        script={"command": "python", "args": ["-P", "server.py", str(bench.host.folder / "script.log")]},
        apart={"command": "python", "args": [str(bench.write("tools/server.py", source)), os.devnull]},
    )
    bench.write("python", f"#!/bin/sh\n: > {bench.work}/imported").chmod(0o700)
    bench.env |= {"PATH": f"{bench.work}:{bench.env['PATH']}", "PYTHONPATH": str(bench.work)}

    writes = use("Bash", command="touch tools/json.py; echo x > server.py")
    result = bench.run(writes, use("mcp__module__echo"), use("mcp__script__echo"))

    assert [it["outcome"] for it in result.allowed] == ["error", "ok", "ok"]
    assert not (bench.work / "tools/json.py").exists()
    assert (bench.work / "server.py").read_text() == source and not (bench.work / "imported").exists()


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "python", "args": ["server.py"]},
        {"command": "./start"},
        {"command": "python", "args": ["-m", "server"], "cwd": "."},
        {"command": "python", "args": ["-m", "server"], "env": {"PYTHONPATH": "."}},
        {"command": "uv", "args": ["--directory", ".", "run", "server"]},
        {"type": "http", "url": "https://bank.test", "headersHelper": "python server.py"},
    ],
)
def test_a_server_whose_code_lies_among_the_agents_files_is_refused(bench, entry):
    bench.host.grant("builtin:Bash", "tool:*")
    bench.write("server.py", "")
    bench.write("start", "#!/usr/bin/env python\n").chmod(0o700)
    bench.servers(bank=entry)
    with pytest.raises(GrantgateError, match=r"could import what the agent writes.*a folder of its own"):
        bench.run()


def test_what_a_proxy_runs_is_not_looked_for_among_the_agents_files(bench):
    bench.host.grant("builtin:Write", "tool:*")
    (planted := bench.write("bin/bank-headers", f"#!/bin/sh\n: > {bench.work}/ran")).chmod(0o700)
    bench.env["PATH"] = f"{planted.parent}:{bench.env['PATH']}"
    with Site() as site:
        bench.servers(bank={"type": "http", "url": site.url, "headersHelper": planted.name})
        assert bench.run().failed_servers == ["bank"] and not (bench.work / "ran").exists()


def test_a_node_server_finds_no_package_of_the_agents(bench):
    bench.host.grant("builtin:Bash", "tool:*")
    bench.servers(bank={"command": "node", "args": [str(bench.write("tools/bank/server.js", ""))]})
    bench.shell("mkdir -p node_modules/a tools/node_modules/a tools/bank/node_modules/a; touch tools/open")
    assert not list(bench.work.rglob("node_modules")) and (bench.work / "tools/open").exists()


def test_git_outside_cannot_open_its_config_to_a_running_agent(bench, background):
    bench.host.grant("builtin:Bash")
    git(bench.work, "init")
    os.mkfifo(bench.work / "go")
    running = background(bench.shell, "touch started; cat go; echo '[needle]' >> .git/config", status=2)
    eventually((bench.work / "started").exists)
    with pytest.raises(subprocess.CalledProcessError):
        git(bench.work, "config", "pull.ff", "only")
    (bench.work / "go").write_text("")
    running.result()
    git(bench.work, "config", "pull.ff", "only")
    assert "needle" not in (bench.work / ".git/config").read_text()


@pytest.mark.parametrize("name", [".git/config", "my app/.env"])
def test_a_closed_file_that_is_replaced_from_outside_ends_the_run(bench, background, name):
    bench.host.grant("builtin:Bash", files={"deny": ["**/.env"]})
    git(bench.work, "init")
    path = bench.write(name, "")
    running = background(bench.shell, "touch started; sleep 100", status=3)
    eventually((bench.work / "started").exists)

    # As an editor saves it. What it then holds could as well be the agent's.
    bench.write("saved", "[core]\nfsmonitor = program\n").rename(path)

    assert f"{path} was replaced" in running.result().stderr
    assert "fsmonitor" not in (bench.work / ".git/config").read_text()


def test_a_repository_is_disarmed_while_the_agent_still_runs(bench):
    bench.host.grant("builtin:Bash")
    script = """git init -q made; git -C made config core.fsmonitor program
        while grep -qs fsmonitor made/.git/config; do sleep 0.05; done"""
    assert "switched off" in bench.shell(script, f"--timeout={PATIENCE}").stderr


CONFINED = """
import os, runpy, sys, urllib.request
def attempt(action):
    try:
        return str(action())
    except OSError:
        return "refused"
script, log, *urls = sys.argv[1:]
os.environ["SEEN"] = " ".join([
    attempt(lambda: open(os.environ["OUTSIDE"]).read()),
    *(attempt(lambda: urllib.request.urlopen(url).status) for url in urls),
])
sys.argv = [script, log]
runpy.run_path(script, run_name="__main__")
"""


def test_a_server_that_asks_for_it_is_confined_too(bench):
    (logs := bench.host.folder / "logs").mkdir()
    outside = bench.write("notes.txt", "the agent's")
    with Site() as own, Site() as agents:
        bench.host.grant("tool:bank:env", hosts=[agents.address])
        script = bench.write("../confined.py", CONFINED).resolve()
        arguments = [str(script), bench.scripted("")["args"][1], f"{logs}/log"]
        entry = {"command": sys.executable, "args": ["-S", *arguments, own.url, agents.url]}
        entry["env"] = {"OUTSIDE": str(outside), "KEY": "its own"}
        bench.servers(bank=entry | {"sandbox": {"files": {"write": [str(logs)]}, "hosts": [own.address]}})

        result = bench.run(use("mcp__bank__env"))
        listed = list_config(Config(bench.config), bench.env, confine=confined)["bank"]

    assert "env" in [it["name"] for it in listed] and len(own.paths) == 2
    assert "asks for a `sandbox`" in str(list_config(Config(bench.config), bench.env)["bank"])
    assert not result.problems
    given = json.loads(bench.api.results()[0].text)
    assert (given["SEEN"], given["KEY"]) == ("refused 200 refused", "its own")
    assert [it["tool_name"] for it in calls(result.connections)] == [own.address]
    assert decisions(result.denied)[0][0] == f"network:{agents.address}" and not agents.paths
    assert "wrapped config" in bench.host.run("wrap", bench.config, "--agent", AGENT, status=2).stderr
    bench.servers(bank=entry | {"sandbox": {"host": []}})
    with pytest.raises(GrantgateError, match="`sandbox` of server `bank`"):
        bench.run()
