"""One scratch home, with the ways in which users reach it. The `host` fixture gives one; benchmarks make their own."""

import contextlib
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

from daemon_runtime import Gate, GrantChecker, open_store
from daemon_runtime.admin.grants.registry import apply_grants
from daemon_runtime.audit.trail import read_trail
from daemon_runtime.home import Home, try_lock
from daemon_runtime.store.location import locate
from daemon_runtime.store.protocol import Change, RecordQuery
from daemon_runtime.sync.keep_alive import WORKER_LOCK
from tests.support import forked
from tests.support.peers import GRANTGATE, PATH
from tests.support.unchecked import commit
from tests.support.wire import Wire

AGENT = "heron@example.org"
OPERATOR = "ops"
SCRIPTED_SERVER = str(Path(__file__).with_name("scripted_server.py"))
SDK_SERVER = str(Path(__file__).with_name("sdk_server.py"))


class Host:
    forks = False
    """Whether commands and workers are forked. Tests set it; a benchmark must count each one's start."""

    def __init__(self, folder, **env):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.home = Home(self.folder / "home")
        self.env = {"PATH": PATH, "HOME": str(folder), "GRANTGATE_HOME": str(self.home.path), "OPERATOR_ID": OPERATOR}
        self.env |= (forked.forking_workers() if self.forks else {}) | env
        self._cleanup = contextlib.ExitStack()
        self._numbers = itertools.count()

    def stop_forking(self):
        """For a test of how the programs start, or of their processes."""
        self.forks = False
        self.env.pop("PYTHONPATH", None)

    @property
    def location(self):
        return locate(self.env)

    def store(self):
        return contextlib.closing(open_store(self.env))

    def apply(self, *grants_and_roles):
        with self.store() as store:
            return apply_grants(store, grants_and_roles)

    def grant(self, *capabilities, sub=AGENT, **fields):
        """Applies a grant as an operator would, and returns its id."""
        return self.apply({"match_sub": sub, "capabilities": list(capabilities), **fields})[0].stored.grant.grant_id

    def put(self, entity_type, **fields):
        """Writes an entity unchecked, as another program might, and returns its id."""
        with self.store() as store:
            return commit(store, [Change(entity_type, fields)])[0].entity_id

    def records(self, **query):
        with self.store() as store:
            return list(read_trail(store, RecordQuery(**query)))

    def gate(self, sub=AGENT, **env):
        return self._cleanup.enter_context(Gate(sub, environ=self.env | env))

    def checker(self, sub=AGENT, **env):
        return self._cleanup.enter_context(contextlib.closing(GrantChecker(sub, environ=self.env | env).load()))

    def run(self, *arguments, status=0, input=None, **env):
        """Runs `grantgate`, and checks its exit status unless that is None."""
        command = [GRANTGATE, *map(str, arguments)]
        options = {"env": self.env | env, "cwd": self.folder, "input": input or "", "timeout": 100}
        if self.forks and forked.can_fork(command, options["env"]):
            done = forked.run_forked(command, **options)
        else:
            done = subprocess.run(command, capture_output=True, text=True, **options)
        assert status in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, *arguments, **options):
        return [json.loads(line) for line in self.run(*arguments, "--json", **options).stdout.splitlines()]

    def proxy_command(self, *server, name="bank"):
        return [GRANTGATE, "proxy", "--server-name", name, "--", *server]

    def proxy(self, *server, name="bank", sub=AGENT, **env):
        """A proxy in front of `server`, or of the scripted server."""
        log = self.folder / f"server-{next(self._numbers)}.log"
        command = self.proxy_command(*(server or [sys.executable, "-S", SCRIPTED_SERVER, str(log)]), name=name)
        return self.wire(command, log, **({"AGENT_SUB": sub} if sub else {}), **env)

    def wire(self, command, server_log=None, **env):
        env = self.env | env
        start = forked.ForkedCommand if self.forks and forked.can_fork(command, env) else subprocess.Popen
        wire = Wire(command, env, server_log, start)
        self._cleanup.callback(wire.stop)
        return wire

    def close(self):
        with contextlib.ExitStack() as held:
            # Each gate that closes would start a worker, for a home that is about to go.
            with contextlib.suppress(OSError):
                try_lock(held.enter_context(self.home.lock_path(WORKER_LOCK).open("a")).fileno())
            self._cleanup.close()
        # A worker lingers for a while, unless its home is gone.
        shutil.rmtree(self.home.path, ignore_errors=True)
