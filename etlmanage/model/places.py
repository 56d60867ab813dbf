"""Telling another database from the same one at another address."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from etlmanage.model.encoding import digest

_KEPT = 20


class Place(NamedTuple):
    address: str
    """A digest."""
    description: str | None
    """A digest of what the server says of itself. None if it cannot."""
    storage: str | None = None
    """Where its data lies, if that is known: a file's path, or a digest of a server's folder."""

    @classmethod
    def of_file(cls, address: str, inode: int | None, path: str) -> Place:
        return cls(_short(address), _short(str(inode)), path)

    @classmethod
    def of_server(cls, address: str, description: str | None, folder: str | None) -> Place:
        return cls(_short(address), description and _short(description), folder and _short(folder))

    def __str__(self) -> str:
        """As findings store it."""
        return f"Place(address={self.address!r}, description={self.description!r})"


class Places(NamedTuple):
    """The addresses that a job has used for one database, and the rest of its last `Place`."""

    addresses: tuple[str, ...] = ()
    description: str | None = None
    storage: str | None = None

    @classmethod
    def parse(cls, stored: str | None) -> Places:
        addresses, *rest = json.loads(stored or "[[]]")
        return cls(tuple(addresses), *rest)

    def __str__(self) -> str:
        return json.dumps(self)

    def is_other(self, place: Place) -> bool:
        """A failover keeps the address, a tunnel the description, and a new port the storage."""
        if place.address in self.addresses or (place.storage and place.storage == self.storage):
            return False
        can_tell = self.description and place.description
        return bool(can_tell and self.description != place.description)

    def may_have_moved_to(self, place: Place) -> bool:
        """Whether both are files, and nothing is at the old path any more."""
        if not (_is_path(self.storage) and _is_path(place.storage)):
            return False
        try:
            os.stat(str(self.storage))
        except OSError as error:  # a folder that may not be read could still hold it
            return isinstance(error, (FileNotFoundError, NotADirectoryError))
        return False

    def with_(self, place: Place) -> Places:
        """Another database starts a list of its own, so that going back is a change too."""
        kept = () if self.is_other(place) else self.addresses
        addresses = kept if place.address in kept else (*kept, place.address)
        return Places(addresses[-_KEPT:], place.description or self.description, place.storage)


def _short(text: str) -> str:
    return digest(text)[:16]


def _is_path(storage: str | None) -> bool:
    return storage is not None and os.path.isabs(storage)
