"""Puts one question to a run's control socket. Run as a script with the socket's path, it is that run's hook.

It starts once for each built-in call, so it imports next to nothing: `socket` alone would double its time.
"""

import _socket
import sys


def ask(path: str, topic: str, body: bytes) -> bytes:
    """The reply, which is empty if there is none. Raises OSError if the dispatcher is gone."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(path)
        connection.sendall(f"{topic} {len(body)}\n".encode() + body)
        return b"".join(iter(lambda: connection.recv(1 << 16), b""))
    finally:
        connection.close()


if __name__ == "__main__":
    try:
        reply = ask(sys.argv[1], "hook", sys.stdin.buffer.read())
    except OSError:
        reply = b""
    # Only a whole reply ends so. The client would read a part of one as "no opinion".
    if not reply.endswith(b"\n"):
        sys.stderr.write("grantgate denied this call: its dispatcher did not answer; dispatch the agent again\n")
        sys.exit(2)
    sys.stdout.buffer.write(reply)
