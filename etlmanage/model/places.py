"""Telling another database from the same one at another address."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from etlmanage.model.encoding import digest

_MOST_ADDRESSES = 20


class Place(NamedTuple):
    """Where a database is, and which one it is. It is a tuple because it is stored as JSON."""

    address: str
    """A digest of its address."""
    description: str | None
    """A digest of what the server says of itself. None if it cannot."""
    storage: str | None = None
    """Where its data lies, if that is known: a file's path, or a digest of a server's folder."""

    @classmethod
    def of_file(cls, address: str, inode: int | None, path: str) -> Place:
        return cls(
            address=_short_digest(address), description=_short_digest(str(inode)), storage=path
        )

    @classmethod
    def of_server(cls, address: str, description: str | None, folder: str | None) -> Place:
        return cls(
            address=_short_digest(address),
            description=_short_digest(description) if description else description,
            storage=_short_digest(folder) if folder else folder,
        )

    def __str__(self) -> str:
        """The text that findings store."""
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
        """Whether that is known to be another database: nothing about it is the same.

        A failover keeps the address, a tunnel the description, and a new port the storage.
        """
        if place.address in self.addresses:
            return False
        if place.storage and place.storage == self.storage:
            return False
        if not self.description or not place.description:
            return False
        return self.description != place.description

    def may_have_moved_to(self, place: Place) -> bool:
        """Whether both are files, and nothing is at the old path any more."""
        if not (_is_path(self.storage) and _is_path(place.storage)):
            return False
        try:
            os.stat(str(self.storage))
        except (FileNotFoundError, NotADirectoryError):
            return True
        except OSError:  # a folder that may not be read could still hold it
            return False
        return False

    def with_place(self, place: Place) -> Places:
        """Add a place, as the last one.

        Another database starts a list of its own, so that going back is a change too.
        """
        addresses = () if self.is_other(place) else self.addresses
        if place.address not in addresses:
            addresses = (*addresses, place.address)
        return Places(
            addresses=addresses[-_MOST_ADDRESSES:],
            description=place.description or self.description,
            storage=place.storage,
        )


def _short_digest(text: str) -> str:
    return digest(text)[:16]


def _is_path(storage: str | None) -> bool:
    return storage is not None and os.path.isabs(storage)
