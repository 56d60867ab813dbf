"""A loopback proxy in front of a test's server. It counts round trips, and breaks connections."""

import re
import select
import socket
import threading
import time
from contextlib import suppress

import sqlalchemy as sa

from tests.support.servers import HOST

COMMIT = re.compile(rb"COMMIT\0?$")  # as psycopg and PyMySQL send it
BEGINS_WRITING = b"ISOLATION LEVEL READ COMMITTED"


class Proxy:
    """`url` reaches the same database. While `down`, every connection is closed when it is used."""

    def __init__(self, url):
        url = sa.make_url(url)
        self._port = url.port
        self._listener = socket.create_server((HOST, 0))
        self.url = url.set(port=self._listener.getsockname()[1]).render_as_string(False)
        self.down = False
        self.has_cut = False
        self.round_trips = 0
        self.bytes = 0
        self._commits_left, self._how = 0, None

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.down = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut_at_commit(self, number, how):
        """Break the connection at that COMMIT of a write, counted from now.

        The server gets it "never", "before" the client notices, or "late": while it tries again.
        """
        self._commits_left, self._how, self.has_cut = number, how, False

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        writing, last = False, None
        with suppress(OSError), client, socket.create_connection((HOST, self._port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                sender = select.select([client, server], [], [])[0][0]
                data = sender.recv(65536)
                if self.down or not data:
                    return
                self.round_trips += sender is client and last is not client
                self.bytes += len(data)
                last = sender
                writing = writing or BEGINS_WRITING in data
                if sender is client and writing and COMMIT.search(data):
                    writing = False
                    self._commits_left -= 1
                    if self._commits_left == 0:
                        self._cut(client, server, data)
                        return
                (server if sender is client else client).sendall(data)

    def _cut(self, client, server, commit):
        self.has_cut = True
        if self._how == "late":
            client.shutdown(socket.SHUT_RDWR)
            time.sleep(0.15)
        if self._how != "never":
            server.sendall(commit)
            server.recv(65536)
