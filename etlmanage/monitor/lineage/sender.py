"""Sends OpenLineage events from a thread, so that no backend can hold a run up for long."""

from __future__ import annotations

import atexit
import logging
import os
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from openlineage.client import OpenLineageClient
from openlineage.client.event_v2 import RunEvent

from etlmanage.secrets.error_text import describe, trace_of
from etlmanage.secrets.masking import mask, mask_params

PATIENCE = 2.0
"""Seconds for which a process waits on behalf of one tree of runs."""
EARNED = 0.25
"""Seconds of patience that each delivered event gives back, so a healthy backend gets them all."""
MOST_QUEUED = 10_000

_THREAD = "etlmanage-lineage"

log = logging.getLogger("etlmanage")


class Sender:
    """The events of one process, sent in order. Its thread lives while there are any."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[RunEvent | None] = deque(maxlen=MOST_QUEUED)
        """None closes the client, since some transports have a queue of their own."""
        self._client: OpenLineageClient | None = None
        self._is_sending = False
        self._patience = PATIENCE
        self._root: str | None = None
        self._has_warned = False

    def begin(self, root: str) -> None:
        """A run starts in the tree under the GUID `root`. A new tree has new patience."""
        with self._changed:
            if root != self._root:
                self._root, self._patience = root, PATIENCE

    def send(self, event: RunEvent | None) -> None:
        with self._changed:
            self._queue.append(event)
            if not self._is_sending:
                threading.Thread(target=self._work, name=_THREAD, daemon=True).start()
                self._is_sending = True

    def finish(self, root: str, *, is_root: bool) -> None:
        """The last run of a tree has ended in this process."""
        # A run may start any number of processes. The first to give up tells the others by a file.
        gave_up = Path(tempfile.gettempdir(), f"etlmanage-lineage-{root}")
        if not is_root and os.path.exists(gave_up):
            self._patience = 0
        self.send(None)
        is_sent = self.wait()
        with suppress(OSError):
            if is_root:
                gave_up.unlink(missing_ok=True)
            elif not is_sent:
                gave_up.touch(exist_ok=False)

    def finish_at_exit(self) -> None:
        """For the deaths that a command has found: no run of this process waits for those."""
        if self.wait() and self._client:
            with suppress(RuntimeError):  # Python 3.12 starts no thread at exit
                self.send(None)
                self.wait()

    def wait(self) -> bool:
        """Until all is sent. False if the patience ran out first."""
        with self._changed:
            had_patience = self._patience > 0
            while self._is_sending and self._patience > 0:
                began = time.monotonic()
                self._changed.wait(self._patience)
                self._patience -= time.monotonic() - began
            is_sent = not self._is_sending
        if had_patience and not is_sent:
            log.warning(
                "The OpenLineage backend is down or too slow, so some events may not arrive. "
                "The run is not affected."
            )
        return is_sent

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._queue:
                    self._is_sending = False
                    self._changed.notify_all()
                    return
                event = self._queue.popleft()
            try:
                if event is not None:
                    self._client = self._client or _new_client()
                    self._client.emit(event)
                    self._note_delivery()
                elif client := self._client:
                    self._client = None
                    client.close(10 * PATIENCE)
            except Exception as error:
                if not self._has_warned:
                    log.warning("An OpenLineage event was not delivered: %s", describe(error))
                self._has_warned = True

    def _note_delivery(self) -> None:
        with self._changed:
            self._patience = min(max(self._patience, 0) + EARNED, PATIENCE)
            self._has_warned = False
            self._changed.notify_all()


def _new_client() -> OpenLineageClient:
    # The client logs its settings, and urllib3 the URL of each retry.
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(("openlineage.", "urllib3.")):
            logging.getLogger(name).addFilter(_mask_record)
    client = OpenLineageClient()
    mask_params(client.config.transport or {})  # to learn the secrets of a config file
    return client


def _mask_record(record: logging.LogRecord) -> bool:
    if record.name.startswith("openlineage.") or record.threadName == _THREAD:
        error = record.exc_info and record.exc_info[1]
        text = mask(record.getMessage()) + (f"\n{trace_of(error)}" if error else "")
        record.msg, record.args, record.exc_info = text, (), None
    return True


_senders: dict[int, Sender] = {}


def of_this_process() -> Sender:
    """A forked child has neither its parent's thread nor its events to send."""
    return _senders.get(os.getpid()) or _senders.setdefault(os.getpid(), Sender())


atexit.register(lambda: of_this_process().finish_at_exit())
if hasattr(os, "register_at_fork"):  # a child would inherit the locks that the thread holds
    os.register_at_fork(before=lambda: of_this_process().wait())
