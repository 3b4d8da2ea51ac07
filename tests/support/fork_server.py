"""Loads modules once, and runs a Python program in a fork for each connection: `fork_server.py LISTENER MODULE...`

A client (launcher.py) sends its open streams, then its arguments, variables and folder. It gets the fork's id, and
later its exit status, each on a line. Each byte that it sends meanwhile is a signal for the fork, which is killed if
the client goes. The server ends with its standard input.
"""

import atexit
import fcntl
import gc
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module


def serve(listener):
    """Returns only in a fork, with its request."""
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    clients = {}
    while sys.stdin not in (ready := select.select([sys.stdin, listener, woken, *clients.values()], [], [])[0]):
        for pid, client in list(clients.items()):
            if client in ready and not pass_on_signal(client, pid):
                clients.pop(pid).close()
        if woken in ready:
            woken.recv(4096)
            report_ended(clients)
        if listener in ready:
            client = listener.accept()[0]
            streams, request = read_request(client)
            if request and (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for ours in (listener, woken, wake, client, *clients.values()):
                    ours.close()
                return streams, *request
            for stream in streams:
                os.close(stream)
            if request:
                clients[pid] = client
                tell(client, pid)
    for pid in clients:
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


def read_request(client):
    streams = socket.recv_fds(client, 1, 8)[1]
    with suppress(EOFError, OSError), client.makefile("rb") as file:
        return streams, marshal.load(file)
    return streams, None


def tell(client, number):
    with suppress(OSError):
        client.sendall(b"%d\n" % number)


def pass_on_signal(client, pid):
    """False if the client has gone."""
    sent = b""
    with suppress(OSError):
        sent = client.recv(1)
    os.kill(pid, sent[0] if sent else signal.SIGKILL)
    return bool(sent)


def report_ended(clients):
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if client := clients.pop(ended[0], None):
                tell(client, os.waitstatus_to_exitcode(ended[1]))
                client.close()


def take_over(streams, descriptors, env, cwd):
    # Out of the way first, since one may have arrived under another's number.
    spares = [fcntl.fcntl(stream, fcntl.F_DUPFD, max(descriptors) + 1) for stream in streams]
    for stream in streams:
        os.close(stream)
    for spare, descriptor in zip(spares, descriptors, strict=True):
        os.dup2(spare, descriptor)
        os.close(spare)
    for descriptor, name in enumerate(["stdin", "stdout", "stderr"]):
        options = {"errors": "backslashreplace", "buffering": 1} if name == "stderr" else {"errors": "surrogateescape"}
        setattr(sys, name, open(descriptor, "w" if descriptor else "r", closefd=False, **options))  # noqa: SIM115
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))


def interpret(first, *rest):
    """As `python` does with these arguments."""
    sys.path.insert(0, "" if first in ("-c", "-m") else os.path.dirname(first))
    sys.argv = [first, *rest[first in ("-c", "-m") :]]
    if first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(first, run_name="__main__")


def run_to_the_end(arguments):
    """Ends as an interpreter does, but without taking the modules apart, which is slow."""
    status = 0
    try:
        interpret(*arguments)
    except SystemExit as exit:
        status = exit.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


if __name__ == "__main__":
    gc.disable()
    for module in sys.argv[2:]:
        import_module(module)
    # A collection would write to every object, and each fork would then need its own copy.
    gc.freeze()
    gc.enable()
    streams, descriptors, arguments, env, cwd = serve(socket.socket(fileno=int(sys.argv[1])))
    take_over(streams, descriptors, env, cwd)
    run_to_the_end(arguments)
