"""Items: increments named by any key, such as a message id or a day."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from itertools import islice, tee
from typing import Any

from etlmanage.errors import UsageError
from etlmanage.ledger import increments
from etlmanage.model import encoding
from etlmanage.model.batches import batches
from etlmanage.model.limits import MAX_INTEGER, MAX_KEY, storable
from etlmanage.model.records import Piece, SourceKind, SourceRecord
from etlmanage.secrets import masking
from etlmanage.sources.base import Run, Source

_PAGE = 2000


def keyed(text: str, key: Any) -> dict[str, Any]:
    """The fields of a piece that is known by `text`, and gives `key` back with its type."""
    # Storing it masks what the text shows to be a secret. A tuple's fields may show more.
    shown = storable(masking.shown(text, key) if isinstance(key, tuple) else text)
    exact = None if key == shown else encoding.encode(key, "A key", 4 * MAX_KEY)
    return {"item_key": shown, "item_json": exact, "key_hash": encoding.digest(text)}


class Items(Source):
    kind = SourceKind.ITEMS

    def __init__(self, name: str, keys: Iterable[Any]) -> None:
        super().__init__(name)
        if not isinstance(keys, Iterable) or isinstance(keys, (str, bytes)):
            raise UsageError(
                f"The keys of {name!r} must be a list or other iterable: try [{keys!r}]."
            )
        pieces = map(self._piece, keys)
        # A stream of messages is read only as far as it is asked for; a list is checked at once.
        self._batch = 500 if isinstance(keys, Sized) else 1
        self._pieces: Iterator[Piece] = iter(list(pieces)) if isinstance(keys, Sized) else pieces

    def _piece(self, key: Any) -> Piece:
        text = encoding.key_text(key, f"A key of {self.name!r}")
        return Piece(**keyed(text, key if encoding.can_encode(key) else encoding.plain(key)))

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        self._pieces, pieces = tee(self._pieces)
        seen: set[str | None] = set()
        me, before = run.ledger, MAX_INTEGER
        for batch in batches(pieces, self._batch):
            hashes = [str(piece.key_hash) for piece in batch if piece.key_hash not in seen]
            known = me.read(increments.known_keys, self.record.id, hashes) if hashes else set()
            seen |= known
            if known and self._batch == 1 and before:
                # A stream cannot be read ahead, so the ledger is: more known keys tend to follow.
                more = me.read(increments.keys_before, self.record, before, _PAGE)
                seen.update(more)
                before = min(more.values(), default=0)
            for piece in batch:
                if piece.key_hash not in seen:
                    seen.add(piece.key_hash)
                    yield piece

    def same_input(self, run: Run, other: SourceRecord) -> list[int]:
        """Of a stream, only by its first key."""
        if other.name != self.name:
            return []
        self._pieces, pieces = tee(self._pieces)
        hashes = (one.key_hash for one in islice(pieces, None if self._batch > 1 else 1))
        found = (increments.c.key_hash.in_(some) for some in batches(hashes))
        return [id for some in found for id in run.ledger.read(increments.ids_of, other, some)]

    def describe(self, piece: Piece) -> dict[str, Any]:
        return {"key": piece.key}

    def for_worker(self) -> Items:
        return Items(self.name, ())
