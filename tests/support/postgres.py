"""A PostgreSQL server of the tests' own, on loopback, with passwords."""

import contextlib
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from daemon_runtime.home import Home
from daemon_runtime.store.location import location_of
from daemon_runtime.store.postgres import open_store
from daemon_runtime.store.postgres.setup import admit_agent_host
from tests.support import peers
from tests.support.wire import eventually

PASSWORD = "test-password-1234"


def free_port():
    """Below those that the system hands out, one of which another test could be given while our server is down."""
    while True:
        port = 20000 + secrets.randbelow(12000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Postgres:
    """Use it in a `with`. Without `durable` it never waits for the disk, which a killed process cannot tell."""

    def __init__(self, durable=False):
        self._bin = Path(peers.need("initdb")).resolve().parent
        self._durable = durable
        # Not in pytest's folder, which only its owner may enter.
        self.folder = Path(tempfile.mkdtemp(prefix="grantgate-pg-"))
        self.options = {"cwd": self.folder, "env": {"PATH": peers.PATH}}
        self._process = None
        self.log = self.folder / "log"
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self.options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self.port = free_port()

    def __enter__(self):
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        options = ["--username=admin", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync"]
        subprocess.run([self._bin / "initdb", *options, "data"], check=True, capture_output=True, **self.options)
        self.start()
        self.sql(self.url("admin"), f"CREATE ROLE owner LOGIN CREATEROLE PASSWORD '{PASSWORD}'")
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        settings = ["listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories="]
        settings += [] if self._durable else ["fsync=off"]
        command = [self._bin / "postgres", "-D", "data", *(f"--{setting}" for setting in settings)]
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self.options)
        eventually(self._is_up)

    def _is_up(self):
        assert self._process.poll() is None, self.log.read_text()
        with contextlib.suppress(psycopg.OperationalError):
            return self.sql(self.url("admin"), "SELECT 1")
        return False

    def stop(self):
        """As a crash would: no checkpoint, and no word to the clients."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(60)

    @contextlib.contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        """Its sockets stay open, and nothing answers."""
        server = psutil.Process(self._process.pid)
        server.suspend()
        processes = [server, *server.children()]
        try:
            for process in processes:
                process.suspend()
            yield
        finally:
            for process in processes:
                process.resume()

    def url(self, role, database="postgres"):
        return f"postgresql://{role}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    @staticmethod
    def sql(url, statement, parameters=None):
        with psycopg.connect(url, autocommit=True, options="-c search_path=grantgate") as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else cursor.rowcount

    def empty_database(self, options=""):
        """Its owner's URL. The owner is no superuser, as with a managed server."""
        name = f"gate_{os.urandom(4).hex()}"
        self.sql(self.url("admin"), f"CREATE DATABASE {name} OWNER owner {options}")
        return self.url("owner", name)

    def database(self):
        """The owner's URL of a database that is set up."""
        url = self.empty_database()
        with self._store(url) as store:
            store.set_up()
        return url

    def agent_url(self, url):
        """The URL of a new agent-host role in that database."""
        with self._store(url) as store:
            return admit_agent_host(store.connection, f"host_{os.urandom(4).hex()}")

    def _store(self, url):
        return contextlib.closing(open_store(location_of(url, {}, Home(self.folder / "home"))))
