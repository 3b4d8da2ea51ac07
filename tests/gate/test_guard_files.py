"""The gate's own files, and the rules that keep denied files out of the real client's searches."""

import json
import subprocess

from daemon_runtime.gate.guard_files import ProtectedFiles, deny_rules
from daemon_runtime.policy.files import escape
from tests.support.scripted_api import ScriptedApi, claude, use


def test_a_redirection_cannot_touch_a_protected_file(tmp_path):
    def touches(command):
        event = {"tool_name": "Bash", "tool_input": {"command": command}, "cwd": str(tmp_path)}
        return ProtectedFiles([tmp_path / "gate"]).touched_by(event)

    assert touches("echo > a/../gate/store")
    assert not touches("wc < /proc/cpuinfo > gateway.log 2> /dev/stderr")


def test_the_clients_searches_leave_out_what_the_rules_name(tmp_path):
    work = tmp_path / "work [1]"
    for name in (".env", "sub/.env", "keys/a.txt", "sub/b.pem", "open.txt"):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text("needle")
    rules = deny_rules(["/**/.env", f"{escape(str(work))}/keys", f"{escape(str(work))}/*/*.pem"])
    command = [claude(), "--print", "--tools=Grep,Glob", "--settings", json.dumps({"permissions": {"deny": rules}})]
    searches = [
        use("Grep", pattern="needle"), use("Grep", pattern="needle", glob="*"), use("Glob", pattern="**/*"),
        use("Grep", pattern="needle", path="sub"), use("Grep", pattern="needle", glob=".env"),
    ]  # fmt: skip
    with ScriptedApi(*searches) as api:
        subprocess.run(command, input="go", text=True, env=api.env(tmp_path), cwd=work, capture_output=True, check=True)
        found = [result.text for result in api.results()]
    assert ["open.txt" in text for text in found] == [True, True, True, False, False]
    assert not [text for text in found if any(name in text for name in (".env", "a.txt", "b.pem"))]
