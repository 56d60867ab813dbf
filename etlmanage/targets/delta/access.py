"""A `Lake` for the calling thread, whose errors are etlmanage's, also in a forked process."""

from __future__ import annotations

import os
import re
import threading
from typing import Any, cast
from uuid import uuid4

from etlmanage.errors import DatabaseError, EtlManageError, RowsRefused
from etlmanage.secrets.error_text import safe_text
from etlmanage.targets.delta import helper
from etlmanage.targets.delta.lake import Lake

_runs_in: int | None = None
"""The process that has started deltalake's threads. It refuses to work in any fork of that."""


class Access:
    """The way to a `Lake`, in this process or its helper. A pickled copy has nothing open."""

    def __init__(self, root: str, key: str | None = None) -> None:
        self._root, self._key = root, key or uuid4().hex
        self._local = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Access, (self._root, self._key)

    def forget(self) -> None:
        """Have every thread, and the helper, open the tables anew."""
        self._key, self._local = uuid4().hex, threading.local()

    def lake(self) -> Lake:
        return cast(Lake, _Calls(self))

    def call(self, method: str, *args: Any, **options: Any) -> Any:
        global _runs_in
        _runs_in = _runs_in or os.getpid()
        if _runs_in == os.getpid():
            try:
                return self._call_here(method, args, options)
            except BaseException as error:  # the script itself has used deltalake before a fork
                if "Forked process detected" not in str(error):
                    raise
                _runs_in = os.getppid()
        return helper.call(self, method, args, options)

    def is_same(self, other: Access) -> bool:
        return self.__reduce__() == other.__reduce__()

    def _call_here(self, method: str, args: Any, options: Any) -> Any:
        try:
            if not hasattr(self._local, "lake"):
                self._local.lake = Lake(self._root)
            return getattr(self._local.lake, method)(*args, **options)
        except EtlManageError:
            raise
        except Exception as error:  # deltalake raises plain ones too
            said = safe_text(" ".join(re.sub(r"\x1b\[\d+m|↳", "", str(error)).split()))
            if "failed validation check" in said:
                raise RowsRefused(
                    f"A table in {self._root} has refused rows, so nothing was committed. Mend "
                    f"them, or drop the constraint. {said}"
                ) from None
            raise DatabaseError(
                f"Cannot use the Delta tables in {self._root}: {said}. Check the URL, the table "
                "and the storage's settings, then run again."
            ) from error


class _Calls:
    """Stands in for a `Lake`: each method goes through `Access.call`."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def __getattr__(self, method: str) -> Any:
        return lambda *args, **options: self._access.call(method, *args, **options)
