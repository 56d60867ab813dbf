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

_LIST_BATCH = 500
"""How many keys of a list are looked up in the ledger at a time."""
_PAGE = 2000
"""How many known keys are fetched from the ledger at a time, ahead of a stream."""


def key_fields(text: str, key: Any) -> dict[str, Any]:
    """The fields of a piece that is known by `text`, and gives `key` back with its type."""
    # Storing it masks what the text shows to be a secret. A tuple's fields may show more.
    masked = masking.shown(text, key) if isinstance(key, tuple) else text
    shown = storable(masked)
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
        # A stream of messages is read only as far as it is asked for; a list is checked at once.
        self._is_stream = not isinstance(keys, Sized)
        pieces = map(self._piece, keys)
        self._pieces: Iterator[Piece] = pieces if self._is_stream else iter(list(pieces))

    def _piece(self, key: Any) -> Piece:
        text = encoding.key_text(key, f"A key of {self.name!r}")
        if not encoding.can_encode(key):
            key = encoding.plain(key)
        return Piece(**key_fields(text, key))

    def _all_pieces(self) -> Iterator[Piece]:
        """Go through the pieces from the first, without using them up."""
        self._pieces, pieces = tee(self._pieces)
        return pieces

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        ledger = run.ledger
        not_new: set[str | None] = set()
        page_epoch = MAX_INTEGER  # the next page of known keys lies below it; 0 after the last
        batch_size = 1 if self._is_stream else _LIST_BATCH
        for batch in batches(self._all_pieces(), batch_size):
            hashes = [str(piece.key_hash) for piece in batch if piece.key_hash not in not_new]
            known = ledger.read(increments.known_keys, self.record.id, hashes) if hashes else set()
            not_new |= known
            if known and self._is_stream and page_epoch:
                # A stream cannot be read ahead, so the ledger is: more known keys tend to follow.
                epochs = ledger.read(increments.keys_before, self.record, page_epoch, _PAGE)
                not_new.update(epochs.keys())
                page_epoch = min(epochs.values(), default=0)
            for piece in batch:
                if piece.key_hash not in not_new:
                    not_new.add(piece.key_hash)
                    yield piece

    def same_input(self, run: Run, other: SourceRecord) -> list[int]:
        """Find the other source's increments with these keys. Of a stream, only the first key."""
        if other.name != self.name:
            return []
        pieces = self._all_pieces()
        if self._is_stream:
            pieces = islice(pieces, 1)
        ids: list[int] = []
        for batch in batches(pieces):
            has_key = increments.c.key_hash.in_([piece.key_hash for piece in batch])
            ids += run.ledger.read(increments.ids_of, other, has_key)
        return ids

    def describe(self, piece: Piece) -> dict[str, Any]:
        return {"key": piece.key}

    def for_worker(self) -> Items:
        return Items(self.name, ())
