"""One host with a working folder, an MCP config and the real `claude` on a scripted API."""

import contextlib
import json
import sys

import psutil

from daemon_runtime import run_agent
from daemon_runtime.consent.broker import Broker
from tests.support.host import AGENT, SCRIPTED_SERVER
from tests.support.scripted_api import ScriptedApi, claude
from tests.support.wire import eventually


class Bench:
    def __init__(self, host):
        self.host, self.api = host, ScriptedApi()
        self.work = host.folder / "work"
        self.work.mkdir()
        self.config = self.work / "servers.json"
        self.env = host.env | self.api.env(host.folder)
        self.servers(bank=self.scripted("bank"))

    def scripted(self, name, **more):
        return {"command": sys.executable, "args": ["-S", SCRIPTED_SERVER, str(self._log(name))], **more}

    def _log(self, name):
        return self.host.folder / f"{name}.log"

    def servers(self, **entries):
        self.config.write_text(json.dumps({"mcpServers": entries}))

    def write(self, name, content):
        (path := self.work / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def was_started(self, name):
        return self._log(name).exists()

    def calls_run(self, name="bank"):
        messages = map(json.loads, self._log(name).read_bytes().splitlines())
        return [it["params"]["name"] for it in messages if it.get("method") == "tools/call"]

    def options(self, **options):
        return {"mcp_config": self.config, "claude": claude(), "cwd": self.work, "environ": self.env} | options

    def run(self, *turns, prompt="go", sub=AGENT, **options):
        self.api.turns[:] = turns
        return run_agent(sub, prompt, **self.options(**options))

    def arguments(self, *more, sub=AGENT):
        return ["dispatch", sub, "--mcp-config", self.config, "--claude", claude(), "--cwd", self.work, *more]

    def stand_in(self, program):
        """A Python program in place of `claude`."""
        path = self.write("stand-in", f"#!{sys.executable}\nimport json, os, sys\n{program}\n")
        path.chmod(0o700)
        return path


def decisions(records):
    return [(f"{it['mcp_server']}:{it['tool_name']}", it["decision"]) for it in records]


def prompts(host):
    with contextlib.closing(Broker.open(host.location)) as broker:
        return broker.pending()


def decide_next(host, choice):
    host.run("consent", "decide", eventually(lambda: prompts(host))[0].consent_id, choice)


def read_pid(path):
    return int(eventually(lambda: path.exists() and path.read_text().strip()))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
