import pickle
from dataclasses import FrozenInstanceError, replace

import pytest

from etlmanage.model.records import Link, Piece, Progress


def test_a_record_behaves_as_a_frozen_keyword_only_dataclass():
    piece = Piece(start=1, end=2)
    assert piece == replace(piece, stem=(3, 4)) == pickle.loads(pickle.dumps(piece))
    assert len({piece, replace(piece), replace(piece, end=3)}) == 2
    assert repr(piece).startswith("Piece(start=1, end=2, item_key=None")
    assert Progress().counts == {} and Progress().counts is not Progress().counts
    with pytest.raises(FrozenInstanceError):
        piece.start = 0
    for wrong in (lambda: Piece(1), lambda: Piece(begin=1), lambda: Link(id=1)):
        with pytest.raises(TypeError):
            wrong()
