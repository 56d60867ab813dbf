"""Files on a web server."""

from __future__ import annotations

import re

from etlmanage.sources.files.facts import FileInfo
from etlmanage.sources.files.patterns import Entries
from etlmanage.sources.files.stores.remote import Remote

_MISSING = (404, 410)


class Web(Remote):
    """HTTP, where a folder is a page of links."""

    wildcard = re.compile(r"[*[]")  # "?" begins the query

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries:
        by_name: dict[str, FileInfo | None] = {}
        for link in self._filesystem.ls(folder, detail=False):
            name, slash, _ = link.removeprefix(folder).partition("/")
            if link.startswith(folder) and name not in ("", ".", ".."):
                by_name[name] = self._folder_info(folder + name) if slash else None
        return list(by_name.items())

    def has_folder(self, folder: str) -> bool:
        return True  # a server need not have a page for it

    def stat(self, path: str) -> FileInfo | None:
        try:
            return self._file_info(path, self._filesystem.info(path))
        except FileNotFoundError as error:
            cause = error.__cause__  # fsspec reports every failure as a missing file
            if cause is None or getattr(cause, "status", None) in _MISSING:
                return None
            raise cause from None
