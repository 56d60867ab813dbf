"""A `Lake` for the calling thread, whose errors are etlmanage's, also in a forked process."""

from __future__ import annotations

import os
import re
import threading
from functools import partial
from typing import Any, cast
from uuid import uuid4

from etlmanage.errors import DatabaseError, EtlManageError, RowsRefused
from etlmanage.secrets.error_text import safe_text
from etlmanage.targets.delta import helper
from etlmanage.targets.delta.lake import Lake

_deltalake_pid: int | None = None
"""The process that has started deltalake's threads. deltalake refuses to work in a fork of it."""

_DECORATIONS = re.compile(r"\x1b\[\d+m|↳")
"""The colours and arrows in deltalake's messages."""


class Access:
    """The way to a `Lake`, in this process or its helper. A pickled copy has nothing open."""

    def __init__(self, root: str, identity: str | None = None) -> None:
        self._root = root
        self._identity = identity or uuid4().hex
        """The helper keeps its tables open while this stays the same."""
        self._per_thread = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Access, (self._root, self._identity)

    def forget(self) -> None:
        """Have every thread, and the helper, open the tables anew."""
        self._identity = uuid4().hex
        self._per_thread = threading.local()

    def lake(self) -> Lake:
        return cast(Lake, _LakeProxy(self))

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call that method of the `Lake`: here if deltalake works here, or else in the helper."""
        global _deltalake_pid
        if _deltalake_pid is None:
            _deltalake_pid = os.getpid()
        if _deltalake_pid == os.getpid():
            try:
                return self._call_here(method, args, kwargs)
            except BaseException as error:  # the script itself has used deltalake before a fork
                if "Forked process detected" not in str(error):
                    raise
                _deltalake_pid = os.getppid()
        return helper.call(self, method, *args, **kwargs)

    def is_same(self, other: object) -> bool:
        if not isinstance(other, Access):
            return False
        return self.__reduce__() == other.__reduce__()

    def _call_here(self, method: str, args: Any, kwargs: Any) -> Any:
        try:
            if not hasattr(self._per_thread, "lake"):
                self._per_thread.lake = Lake(self._root)
            return getattr(self._per_thread.lake, method)(*args, **kwargs)
        except EtlManageError:
            raise
        except Exception as error:  # deltalake raises plain ones too
            words = _DECORATIONS.sub("", str(error)).split()
            message = safe_text(" ".join(words))
            if "failed validation check" in message:
                raise RowsRefused(
                    f"A table in {self._root} has refused rows, so nothing was committed. Mend "
                    f"them, or drop the constraint. {message}"
                ) from None
            raise DatabaseError(
                f"Cannot use the Delta tables in {self._root}: {message}. Check the URL, the table "
                "and the storage's settings, then run again."
            ) from error


class _LakeProxy:
    """Stands in for a `Lake`: each method goes through `Access.call`."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def __getattr__(self, method: str) -> Any:
        return partial(self._access.call, method)
