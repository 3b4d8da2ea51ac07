"""A raw JSON-RPC client on a process's pipes, for saying what no SDK would."""

import contextlib
import itertools
import json
import queue
import subprocess
import tempfile
import threading
import time

PATIENCE = 30


def eventually(check, seconds=PATIENCE):
    """Waits for `check` to return something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return result


def call_message(id, tool, arguments=None, **params):
    params = {"name": tool, "arguments": arguments or {}, **params}
    return {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}


def text_of(answer):
    return answer["result"]["content"][0]["text"]


def denial_of(answer):
    """The gate's code for a denied call, or None for any other answer."""
    return answer.get("result", {}).get("_meta", {}).get("grantgate/decision", {}).get("code")


class Wire:
    def __init__(self, command, env, server_log=None, start=subprocess.Popen):
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._server_log = server_log
        pipe = subprocess.PIPE
        self.process = start(command, env=env, stdin=pipe, stdout=pipe, stderr=self._stderr)
        self._lines = queue.Queue()
        self._ids = itertools.count(1000)
        self.skipped = []
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout:
            for line in self.process.stdout:
                self._lines.put(line)
        self._lines.put(b"")

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def send(self, message):
        self.write(json.dumps(message).encode() + b"\n")

    def read_line(self):
        line = self._lines.get(timeout=PATIENCE)
        assert line, f"the process ended: {self.stderr}"
        return line

    def read(self):
        return json.loads(self.read_line())

    def wait_for(self, wanted):
        """The first message that `wanted` accepts. Others are kept in `skipped`."""
        while not (found := [message for message in self.skipped if wanted(message)]):
            self.skipped.append(self.read())
        self.skipped.remove(found[0])
        return found[0]

    def answer_to(self, id):
        return self.wait_for(lambda it: "method" not in it and it["id"] == id and type(it["id"]) is type(id))

    def request(self, method, params=None):
        id = next(self._ids)
        self.send({"jsonrpc": "2.0", "id": id, "method": method, **({} if params is None else {"params": params})})
        return self.answer_to(id)

    def start_call(self, tool, arguments=None, **params):
        id = next(self._ids)
        self.send(call_message(id, tool, arguments, **params))
        return id

    def call(self, tool, arguments=None, **params):
        return self.answer_to(self.start_call(tool, arguments, **params))

    def initialize(self, version="2025-11-25", **capabilities):
        info = {"name": "wire", "version": "1"}
        params = {"protocolVersion": version, "capabilities": capabilities, "clientInfo": info}
        answer = self.request("initialize", params)
        self.send({"jsonrpc": "2.0", "method": "notifications/initialized"})
        return answer

    def reached_server(self):
        """Every message that the scripted server has got."""
        lines = self._server_log.read_bytes().split(b"\n")[:-1] if self._server_log.exists() else []
        return [json.loads(line) for line in lines]

    def calls_run(self):
        return [it["params"]["name"] for it in self.reached_server() if it.get("method") == "tools/call"]

    @property
    def stderr(self):
        self._stderr.seek(0)
        return self._stderr.read().decode(errors="replace")

    def close(self):
        """Ends the input, as a client does, and returns the exit status."""
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        return self.process.wait(PATIENCE)

    def stop(self):
        self.process.terminate()
        self.close()
        self._stderr.close()
