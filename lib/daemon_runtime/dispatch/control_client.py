"""Puts one question to a run's control socket. As a script it is all of ours that runs inside a sandbox:

    SOCKET hook                         the PreToolUse hook of a run that has no sandbox
    SOCKET attach NAME                  lends its standard streams to a server's proxy, which runs outside
    SOCKET client ARGUMENT...           the same for `claude`, where an SDK starts this in its place
    SOCKET listen TOKEN PORTS COMMAND...  hands over its mount table and loopback listeners, and becomes COMMAND

It may start once for each built-in call, so it imports next to nothing: `socket` alone would double its time.
"""

import _socket
import sys


def _send(connection: _socket.socket, path: str, topic: str, body: bytes, descriptors: tuple[int, ...]) -> None:
    rights = b"".join(number.to_bytes(4, sys.byteorder) for number in descriptors)
    connection.connect(path)
    header = f"{topic} {len(body)}\n".encode()
    connection.sendmsg([header], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] if rights else [])
    connection.sendall(body)


def ask(path: str, topic: str, body: bytes, descriptors: tuple[int, ...] = ()) -> bytes:
    """The reply, which is empty if there is none. Raises OSError if the dispatcher is gone."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        _send(connection, path, topic, body, descriptors)
        return b"".join(iter(lambda: connection.recv(1 << 16), b""))
    finally:
        connection.close()


def _answer(path: str, topic: str, body: bytes, descriptors: tuple[int, ...] = ()) -> bytes:
    try:
        reply = ask(path, topic, body, descriptors)
    except OSError:
        reply = b""
    # Only a whole reply ends so. The client would read a part of one as "no opinion".
    if not reply.endswith(b"\n"):
        sys.stderr.write("grantgate denied this: its dispatcher did not answer; dispatch the agent again\n")
        sys.exit(2)
    return reply


def _listen(path: str, token: str, ports: str, *command: str) -> None:
    import _signal  # type: ignore[import-not-found]
    import posix

    listeners = []
    for port in filter(None, ports.split(",")):
        listeners.append(_socket.socket())
        listeners[-1].bind(("127.0.0.1", int(port)))
        listeners[-1].listen(512)
    mounts = posix.open("/proc/self/mountinfo", posix.O_RDONLY)
    _answer(path, "listen", token.encode(), (mounts, *(it.fileno() for it in listeners)))
    # Python ignores these, and so would the command.
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_DFL)
    try:
        posix.execv(command[0], command)
    except OSError as error:
        sys.stderr.write(f"grantgate: cannot start {command[0]} ({error.strerror}); grant it in `files.read`\n")
        sys.exit(126)


def _attach(path: str, name: str) -> None:
    import posix

    connection, session = _socket.socket(_socket.AF_UNIX), posix.environ.get(b"CLAUDE_CODE_SESSION_ID", b"")
    _send(connection, path, "attach", name.encode() + b"\0" + session, (0, 1))
    posix.dup2(connection.fileno(), 0)
    # A shell waits in far less memory.
    posix.execv("/bin/sh", ["sh", "-c", 'read status; exit "${status:-2}"', f"grantgate-attach={name}"])


def _main(path: str, topic: str, *words: str) -> None:
    if topic == "hook":
        sys.stdout.buffer.write(_answer(path, topic, sys.stdin.buffer.read()))
    elif topic == "attach":
        _attach(path, *words)
    elif topic == "client":
        import json
        import os

        sys.exit(int(_answer(path, topic, json.dumps([words, dict(os.environ)]).encode(), (0, 1, 2))))
    else:
        _listen(path, *words)


if __name__ == "__main__":
    try:
        _main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
