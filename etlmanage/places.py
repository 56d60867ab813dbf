"""Telling another database from the same one at another address."""

from __future__ import annotations

import json
from typing import NamedTuple

from etlmanage.values import digest

_KEPT = 20


class Place(NamedTuple):
    """Both are digests."""

    address: str
    description: str | None
    """What the server says of itself. None if it cannot."""

    @classmethod
    def of(cls, address: str, description: str | None) -> Place:
        return cls(digest(address)[:16], description and digest(description)[:16])


class Places(NamedTuple):
    """The addresses that a job has used for one database, and how that last described itself."""

    addresses: tuple[str, ...] = ()
    description: str | None = None

    @classmethod
    def parse(cls, stored: str | None) -> Places:
        addresses, description = json.loads(stored or "[[], null]")
        return cls(tuple(addresses), description)

    def __str__(self) -> str:
        return json.dumps(self)

    def is_other(self, place: Place) -> bool:
        """A failover keeps the address, and a tunnel or a pooler the description."""
        can_tell = self.description and place.description
        is_new = place.address not in self.addresses
        return bool(is_new and can_tell and self.description != place.description)

    def with_(self, place: Place) -> Places:
        """Another database starts a list of its own, so that going back is a change too."""
        kept = () if self.is_other(place) else self.addresses
        addresses = kept if place.address in kept else (*kept, place.address)
        return Places(addresses[-_KEPT:], place.description or self.description)
