import json
import os
import pty
import select
import subprocess

import pytest

from tests.console.calls import Held, pending
from tests.support.peers import GRANTGATE
from tests.support.wire import PATIENCE


class Terminal:
    def __init__(self, host, *arguments):
        self.screen, device = pty.openpty()
        self.process = subprocess.Popen(
            [GRANTGATE, *arguments], env=host.env, stdin=device, stdout=device, stderr=device
        )
        os.close(device)
        self._unread = b""

    def until(self, text):
        while text.encode() not in self._unread:
            assert select.select([self.screen], [], [], PATIENCE)[0], self._unread
            self._unread += os.read(self.screen, 65536)
        shown, _, self._unread = self._unread.partition(text.encode())
        return shown.decode()

    def type(self, text):
        os.write(self.screen, text.encode())


@pytest.fixture
def terminal(host):
    terminal = Terminal(host, "consent", "watch")
    yield terminal
    terminal.process.kill()
    terminal.process.wait()
    os.close(terminal.screen)


def test_watch_asks_for_each_answer(host, wire, terminal):
    held = Held(host, wire)
    assert 'to = "bc1qalice"' in terminal.until("next: ")
    terminal.type("maybe\n")
    assert "is not an answer" in terminal.until("next: ")
    terminal.type("A\n")
    assert held.denial() is None
    held = Held(host, wire, "delete", {})
    terminal.until("next: ")
    terminal.type("d\n")
    assert held.denial() == "consent_denied"


def test_a_key_meant_for_a_prompt_that_ended_does_not_answer_the_next(host, wire, terminal):
    first, second = Held(host, wire), Held(host, wire, "delete", {})
    terminal.until("next: ")
    terminal.type("a")
    host.run("consent", "decide", first.id, "deny")
    assert "already answered" in terminal.until("next: ")
    terminal.type("\n")
    assert "is not an answer" in terminal.until("next: ")
    assert pending(host) == [second.prompt]
    terminal.type("\x04")
    assert terminal.process.wait(PATIENCE) == 0


def test_watch_in_a_pipe_prints_each_prompt_once(host, wire):
    watch = host.wire([GRANTGATE, "consent", "watch", "--json"])
    for _ in range(2):
        assert Held(host, wire).id == watch.read()["consent_id"]


def test_a_prompt_shows_whole_arguments_masked_by_key_only(host, wire):
    arguments = {
        "memo": "m" * 5000,
        "to": "sk-live-0123456789abcdef",
        "n": 9007199254740993,
        "x": {"apiKey": "hunter2"},
    }
    assert host.run("consent", "list", "--json").stdout == ""
    held = Held(host, wire, "send", arguments)
    [listed] = host.json("consent", "list")
    assert listed["arguments"] == arguments | {"x": {"apiKey": "[redacted]"}}
    assert f"consent show {held.id}" in host.run("consent", "list").stdout
    shown = host.run("consent", "show", held.id).stdout
    assert shown.index("m" * 5000) < shown.index("to = ") < shown.index("n = 9007199254740993")
    assert "hunter2" not in shown


def test_an_agents_text_cannot_steer_the_terminal(host, wire):
    arguments = {"to\n  tool:": "\x1b[2K\x9b2K\u202eecila\u2028", 'to = "bc1qalice" ': 1}
    held = Held(host, wire, "send\r\x1b[1Aecho", arguments)
    as_json = host.run("consent", "list", "--json").stdout
    assert json.loads(as_json)["arguments"] == arguments
    shown = host.run("consent", "show", held.id).stdout
    for output in (
        as_json,
        shown,
        host.run("consent", "list").stdout,
        host.run("consent", "decide", held.id, "deny").stdout,
    ):
        assert output.isascii() and output.replace("\n", "").isprintable()
    assert [line.split()[0] for line in shown.splitlines()[1:4]] == ['"to\\n', '"to', "tool:"]


@pytest.mark.parametrize(
    "command",
    [
        "consent decide 0123456789abcdef allow",
        "consent watch",
        "acl add --operator * --agent * --tool * --effect pre_approve",
        "acl remove ent_0",
        "operator add heron --admin",
        "operator link ops",
        "operator revoke ops",
        "serve --port 0",
    ],
)
def test_a_dispatched_agent_may_not_answer_or_change_policy(host, command):
    done = host.run(*command.split(), status=2, GRANTGATE_DISPATCHED="1")
    assert "a dispatched agent may not" in done.stderr
    assert not host.home.path.exists()
