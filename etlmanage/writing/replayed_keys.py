"""The keys that this process's replays and mendings have added to their increments.

`delete_missing` spares rows that may be newer than its list. With these keys it need not spare
all rows of such an increment.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import datetime

from etlmanage.db import Database
from etlmanage.model.frozen import frozen
from etlmanage.model.records import InstanceRecord
from etlmanage.targets.base_write import MOST_NEW_KEYS, Key
from etlmanage.targets.table_names import TableName


@frozen
class Replayed:
    """One attempt that has loaded a finished increment again."""

    family_id: int
    epoch: int
    loaded_at: datetime
    """When the load before it had finished."""
    new_keys: Mapping[TableName, Sequence[Key]]

    @property
    def size(self) -> int:
        return 1 + sum(map(len, self.new_keys.values()))


class Replays:
    """The latest replays under one control database, up to `MOST_NEW_KEYS` keys in all."""

    def __init__(self) -> None:
        self._latest: deque[Replayed] = deque()
        self._size = 0
        self._lock = threading.Lock()

    @staticmethod
    def of(control: Database) -> Replays:
        """The replays of this process, which a job's steps and threads share."""
        # A fork has its own, since the lock may be held.
        replays: Replays = control.facts.setdefault(f"replays of {os.getpid()}", Replays())
        return replays

    def add(self, replayed: Replayed) -> None:
        with self._lock:
            self._latest.append(replayed)
            self._size += replayed.size
            while self._size > MOST_NEW_KEYS:
                self._size -= self._latest.popleft().size

    def during(self, run: InstanceRecord) -> list[Replayed]:
        """The replays since that run began, of its job's increments that were loaded before."""
        with self._lock:
            of_job = [replayed for replayed in self._latest if replayed.family_id == run.job_id]
        # Epochs and the ids of runs come from one counter.
        return [
            replayed
            for replayed in of_job
            if replayed.epoch > run.id and replayed.loaded_at <= run.started_at
        ]
