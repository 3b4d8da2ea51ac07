"""The floors for a proxy in Python. Usage: _least_relay.py bare|recording COMMAND...

The bare relay moves bytes and looks at none. The recording one decides and masks nothing, but makes the library and
system calls that any call needs here: it parses, sees whether the store has changed, and writes two chained lines.
"""

import os
import select
import sqlite3
import subprocess
import sys
from hashlib import sha256

import msgspec

is_recording, server = sys.argv[1] == "recording", subprocess.Popen(sys.argv[2:], stdin=-1, stdout=-1)
ways, poller = {0: server.stdin.fileno(), server.stdout.fileno(): 1}, select.poll()
for source in ways:
    poller.register(source, select.POLLIN)
journal, link = os.open("relay.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), b""
store = sqlite3.connect("relay.db", isolation_level=None).cursor()
store.executescript("PRAGMA journal_mode = WAL; CREATE TABLE IF NOT EXISTS policy (text)")


def record(data):
    global link
    line = msgspec.json.encode({"digest": sha256(data).hexdigest(), "summary": data[:512].decode(errors="replace")})
    link = sha256(link + line).hexdigest().encode()
    os.write(journal, b"%b %b\n" % (link, line))


while chunk := os.read(source := poller.poll()[0][0], 65536):
    # A piece of a large message, or two messages at once, is only moved.
    is_recorded = is_recording and chunk.startswith(b'{"jsonrpc"') and chunk.find(b"\n") == len(chunk) - 1
    if is_recorded and source == 0:
        chunk = msgspec.json.encode(msgspec.json.decode(chunk)) + b"\n"
        store.execute("PRAGMA data_version").fetchone()
        record(chunk)
    os.write(ways[source], chunk)
    if is_recorded and source != 0:
        msgspec.json.decode(chunk)
        record(chunk)
