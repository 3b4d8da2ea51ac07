"""One host with a working folder, an MCP config and the real `claude` on a scripted API."""

import contextlib
import datetime
import json
import os
import re
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from daemon_runtime import run_agent
from daemon_runtime.consent.broker import Broker
from tests.support.host import AGENT, SCRIPTED_SERVER
from tests.support.scripted_api import Loopback, ScriptedApi, claude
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

    def shell(self, script, *options, status=0, **env):
        """Runs it with `grantgate run`."""
        arguments = ["run", AGENT, "--mcp-config", self.config, "--cwd", self.work, *options, "--", "sh", "-c", script]
        return self.host.run(*arguments, status=status, **self.env | env)

    def stand_in(self, program):
        """A Python program in place of `claude`."""
        path = self.write("stand-in", f"#!{sys.executable}\nimport json, os, sys\n{program}\n")
        path.chmod(0o700)
        return path


def git(folder, *arguments):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull}
    command = ["git", "-c", "user.name=Ops", "-c", "user.email=ops@example.org", *arguments]
    return subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True, text=True).stdout


def write_certificate(path, names):
    """Signed by itself, with its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName(map(x509.DNSName, names)), critical=False)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + secret)
    return str(path)


def decisions(records):
    return [(f"{it['mcp_server']}:{it['tool_name']}", it["decision"]) for it in records]


def prompts(host):
    with contextlib.closing(Broker.open(host.location)) as broker:
        return broker.pending()


def decide_next(host, choice):
    host.run("consent", "decide", eventually(lambda: prompts(host))[0].consent_id, choice)


def read_pid(path):
    """Of the process that wrote its own there while working in that folder. In a sandbox it knows another number."""
    inner = eventually(lambda: path.exists() and path.read_text().strip())
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            numbers = re.search("NSpid:(.*)", Path(f"/proc/{process.pid}/status").read_text())[1].split()
            if numbers[-1] == inner and process.cwd() == str(path.parent):
                return process.pid
    raise AssertionError(f"the process in {path} is gone")


def processes_in(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.cwd() == str(folder))
    return found


def calls(records):
    """Without the connections to the model's API."""
    return [it for it in records if it["kind"] != "network" or '"for":"model"' not in it["args_summary"]]


class _Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.api.paths.append(self.path)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"the page")

    def log_message(self, *arguments):
        pass


class Site(Loopback):
    """A web server that stands for another host. Programs skip a proxy for 127.0.0.1, so it is beside that."""

    def __init__(self, address="127.0.0.2"):
        self.paths = []
        super().__init__(_Site, address)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
