"""The network between a browser and the server: a relay on loopback that can fall silent, and can end TLS."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class Link:
    def __init__(self, url, tls=None):
        self._target, self._tls = ("127.0.0.1", urlsplit(url).port), tls
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._drops = ()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, browser):
        with suppress(OSError), browser, socket.create_connection(self._target) as server:
            for end in (browser, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._tls.wrap_socket(browser, server_side=True) if self._tls else browser as near:
                self._sockets += [near, server]
                self._relay(near, server)

    def _relay(self, browser, server):
        while True:
            for source in select.select([browser, server], [], [])[0]:
                # More than a TLS record holds, so that none is left half read.
                if not (data := source.recv(1 << 16)):
                    return
                if ("replies" if source is server else "requests") not in self._drops:
                    (browser if source is server else server).sendall(data)

    @contextmanager
    def silent(self, *drops):
        """Loses `requests`, `replies` or both, without a word to either side. Afterwards new connections work."""
        self._drops = drops or ("requests", "replies")
        try:
            yield
        finally:
            self._cut()
            self._drops = ()

    def _cut(self):
        while self._sockets:
            with suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._cut()
