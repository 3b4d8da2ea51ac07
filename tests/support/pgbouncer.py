"""A PgBouncer of the tests' own, on loopback, in front of their PostgreSQL."""

import contextlib
import socket
import subprocess
from urllib.parse import urlsplit

from tests.support import peers
from tests.support.postgres import free_port
from tests.support.wire import eventually

SETTINGS = """
[databases]
* = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users-{port}.txt
; Each transaction gets another connection, and finds nothing left on it.
server_round_robin = 1
server_reset_query_always = {reset}
"""


@contextlib.contextmanager
def pgbouncer(postgres, *urls, reset=True, **settings):
    """Yields each of those URLs as it is through the pooler."""
    program = peers.need("pgbouncer", "/usr/sbin/pgbouncer")
    port = free_port()
    text = SETTINGS.format(server_port=postgres.port, port=port, reset=int(reset))
    files = {
        f"pgbouncer-{port}.ini": text + "".join(f"{name} = {value}\n" for name, value in settings.items()),
        f"users-{port}.txt": "".join(f'"{url.username}" "{url.password}"\n' for url in map(urlsplit, urls)),
    }
    for name, content in files.items():
        (postgres.folder / name).write_text(content)
        (postgres.folder / name).chmod(0o644)

    def is_up():
        assert process.poll() is None, postgres.log.read_text()
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with postgres.log.open("ab") as log:
        process = subprocess.Popen([program, f"pgbouncer-{port}.ini"], stdout=log, stderr=log, **postgres.options)
    try:
        eventually(is_up)
        yield [url.replace(f":{postgres.port}/", f":{port}/") for url in urls]
    finally:
        process.kill()
        process.wait()
