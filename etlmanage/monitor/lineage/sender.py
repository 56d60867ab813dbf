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

WAIT_SECONDS = 2.0
"""How long a process waits for deliveries, in all, on behalf of one tree of runs."""
SECONDS_PER_DELIVERY = 0.25
"""What each delivered event gives back of that time, so that a healthy backend gets them all."""
MOST_QUEUED = 10_000

_THREAD_NAME = "etlmanage-lineage"

log = logging.getLogger("etlmanage")


class Sender:
    """The events of one process, sent in order. Its thread lives while there are any."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[RunEvent | None] = deque(maxlen=MOST_QUEUED)
        """None closes the client, since some transports have a queue of their own."""
        self._client: OpenLineageClient | None = None
        self._is_sending = False
        self._wait_left = WAIT_SECONDS
        self._root_guid: str | None = None
        self._has_warned = False

    def begin(self, root_guid: str) -> None:
        """Note that a run starts in that tree. A new tree has the full time to wait."""
        with self._changed:
            if root_guid != self._root_guid:
                self._root_guid = root_guid
                self._wait_left = WAIT_SECONDS

    def send(self, event: RunEvent | None) -> None:
        """Queue an event, or None to close the client, and return at once."""
        with self._changed:
            self._queue.append(event)
            if not self._is_sending:
                threading.Thread(target=self._send_queued, name=_THREAD_NAME, daemon=True).start()
                self._is_sending = True

    def finish(self, root_guid: str, *, is_root: bool) -> None:
        """Wait for the deliveries, now that the last run of a tree has ended in this process."""
        # A run may start any number of processes. The first to give up leaves a file, so that
        # the others do not wait.
        gave_up_file = Path(tempfile.gettempdir(), f"etlmanage-lineage-{root_guid}")
        if not is_root and os.path.exists(gave_up_file):
            self._wait_left = 0
        self.send(None)
        is_sent = self.wait()
        with suppress(OSError):
            if is_root:
                gave_up_file.unlink(missing_ok=True)
            elif not is_sent:
                gave_up_file.touch(exist_ok=False)

    def finish_at_exit(self) -> None:
        """Wait for the events of deaths that a command has found, for which no run waits."""
        if self.wait() and self._client:
            with suppress(RuntimeError):  # Python 3.12 starts no thread at exit
                self.send(None)
                self.wait()

    def wait(self) -> bool:
        """Wait until all is sent. False if the time ran out first."""
        with self._changed:
            had_time = self._wait_left > 0
            while self._is_sending and self._wait_left > 0:
                began = time.monotonic()
                self._changed.wait(self._wait_left)
                self._wait_left -= time.monotonic() - began
            is_sent = not self._is_sending
        if had_time and not is_sent:
            log.warning(
                "The OpenLineage backend is down or too slow, so some events may not arrive. "
                "The run is not affected."
            )
        return is_sent

    def _send_queued(self) -> None:
        while True:
            with self._changed:
                if not self._queue:
                    self._is_sending = False
                    self._changed.notify_all()
                    return
                event = self._queue.popleft()
            try:
                if event is None:
                    self._close_client()
                else:
                    self._deliver(event)
            except Exception as error:
                if not self._has_warned:
                    log.warning("An OpenLineage event was not delivered: %s", describe(error))
                self._has_warned = True

    def _close_client(self) -> None:
        client = self._client
        if client:
            self._client = None
            client.close(10 * WAIT_SECONDS)

    def _deliver(self, event: RunEvent) -> None:
        self._client = self._client or _new_client()
        self._client.emit(event)
        with self._changed:
            self._wait_left = min(max(self._wait_left, 0) + SECONDS_PER_DELIVERY, WAIT_SECONDS)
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
    """A log filter that masks the secrets in the client's records, and drops none."""
    if record.name.startswith("openlineage.") or record.threadName == _THREAD_NAME:
        text = mask(record.getMessage())
        error = record.exc_info[1] if record.exc_info else None
        if error:
            text += f"\n{trace_of(error)}"
        record.msg = text
        record.args = ()
        record.exc_info = None
    return True


_senders: dict[int, Sender] = {}


def of_this_process() -> Sender:
    """This process's sender. A forked child has neither its parent's thread nor its events."""
    return _senders.get(os.getpid()) or _senders.setdefault(os.getpid(), Sender())


atexit.register(lambda: of_this_process().finish_at_exit())
if hasattr(os, "register_at_fork"):  # a child would inherit the locks that the thread holds
    os.register_at_fork(before=lambda: of_this_process().wait())
