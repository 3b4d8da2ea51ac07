"""Stands in for `python`, and has a fork server run the program: `launcher.py SOCKET ARGUMENT...`

It passes on signals, and ends as the program does. The modules with an underscore load in a fraction of the time.
"""

import _signal
import _socket
import marshal
import os
import sys


def request_fork(address, arguments, env, cwd, streams):
    """`streams` maps the fork's descriptors to ours."""
    link = _socket.socket(_socket.AF_UNIX)
    link.connect(address)
    descriptors = b"".join(stream.to_bytes(4, sys.byteorder) for stream in streams.values())
    link.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
    link.sendall(marshal.dumps((list(streams), arguments, env, cwd)))
    return link


def stand_in(address, arguments, *more_descriptors):
    streams = {descriptor: descriptor for descriptor in (0, 1, 2, *more_descriptors)}
    link = request_fork(address, arguments, dict(os.environ), os.getcwd(), streams)

    def pass_on(number, _):
        try:  # noqa: SIM105
            link.send(bytes([number]))
        except OSError:
            pass  # It has just ended.

    with open(link.fileno(), "rb", closefd=False) as replies:
        replies.readline()
        for number in (_signal.SIGTERM, _signal.SIGINT, _signal.SIGHUP):
            _signal.signal(number, pass_on)
        status = int(replies.readline())
    if status < 0:
        if status != -_signal.SIGKILL:
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    stand_in(sys.argv[1], sys.argv[2:])
