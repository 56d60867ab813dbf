"""One file to which all processes append what they did, as lines of JSON."""

import json
import os
import time

now = time.monotonic_ns  # one clock for all processes of a machine


class Journal:
    def __init__(self, path):
        self._out = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC)
        self._in = os.open(path, os.O_RDONLY)
        self._unread = b""
        self.author = {}
        """Goes into each line that this process and its forks write."""
        self.events = []

    def note(self, what, **facts):
        event = {"what": what, "at": now(), **self.author, **facts}
        os.write(self._out, json.dumps(event).encode() + b"\n")

    def read(self):
        """The events that are new since the last call."""
        while more := os.read(self._in, 1 << 16):
            self._unread += more
        *lines, self._unread = self._unread.split(b"\n")
        # A kill can cut a line short, and the next then follows it without a break.
        new = [json.loads(line[line.rindex(b'{"what"') :]) for line in lines]
        self.events += new
        return new
