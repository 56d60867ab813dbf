"""The ledger's two pure rules, as tables: how a receipt differs, and what a run resumes."""

from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import pytest

from etlmanage import UnfinishedRun
from etlmanage.ledger.compare import compare
from etlmanage.ledger.runs.resume import Unresolved, choose
from etlmanage.model.identity import Identity
from etlmanage.model.records import (
    Action,
    IncrementRecord,
    IncrementStatus,
    Label,
    Piece,
    Progress,
    Receipt,
)

PIECE = Piece(scope_id=1)
LOADING = IncrementRecord(
    id=1, epoch=2, job_id=1, job="load", source_id=None, piece=PIECE, status=IncrementStatus.FAILED
)
DONE = replace(LOADING, status=IncrementStatus.DONE, generation=1)
REPLAYING = replace(LOADING, action=Action.REPLAY, generation=1)

LABEL = Label(control_guid="", family="load", job="load", work_item=None, source=None)
BLANK = Receipt(increment_id=1, epoch=2, piece=PIECE, label=LABEL)
HALFWAY = replace(BLANK, progress=Progress(position="7"))
FINISHED = replace(BLANK, generation=1, outcome=IncrementStatus.DONE)


@pytest.mark.parametrize(
    ("record", "receipt", "differences"),
    [
        (None, None, ""),
        (None, BLANK, "NOT_IN_LEDGER"),
        (LOADING, None, ""),
        (LOADING, BLANK, ""),
        (LOADING, HALFWAY, "CHECKPOINT_UNRECORDED"),
        (LOADING, FINISHED, "FINISH_UNRECORDED"),
        (replace(LOADING, generation=1), FINISHED, "FINISH_UNRECORDED"),  # reopened by reconcile
        (LOADING, replace(FINISHED, epoch=3), "FINISH_UNRECORDED LATER_ATTEMPT"),
        (DONE, FINISHED, ""),
        (DONE, None, "FINISH_LOST"),
        (DONE, HALFWAY, "FINISH_LOST"),
        (REPLAYING, FINISHED, ""),
        (REPLAYING, replace(FINISHED, generation=2), "FINISH_UNRECORDED"),
        (replace(DONE, generation=2), FINISHED, "FINISH_LOST"),
        (DONE, replace(FINISHED, piece=Piece(start=0, end=2)), "OTHER_WORK"),
        (DONE, replace(FINISHED, label=replace(LABEL, work_item="north")), "OTHER_WORK"),
    ],
)
def test_how_a_receipt_differs_from_the_ledger(record, receipt, differences):
    assert {one.name for one in compare(record, receipt)} == set(differences.split())


STEP = replace(DONE, id=3, job="load/step", progress=Progress(result="null"))
PLAIN, WITH_PARAMS = Identity(work="w"), Identity(work="w", exact="x")


def failed(left, id=1, **facts):
    usual = {"tokens_hash": None, "resume_approved": False, "ended_at": datetime(2025, 1, 1)}
    run = SimpleNamespace(id=id, origin_id=id, job="load", status="failed", **{**usual, **facts})
    return Unresolved(run=run, increments=left)


@pytest.mark.parametrize(
    ("runs", "identity", "resume", "origin", "closed"),
    [
        ([], PLAIN, None, None, []),
        ([failed([])], PLAIN, None, 1, [1]),
        ([failed([LOADING])], PLAIN, None, 1, [1]),
        ([failed([DONE])], PLAIN, None, None, [1]),  # its own increment is closed
        ([failed([], 9), failed([LOADING])], PLAIN, None, 1, [9, 1]),
        ([failed([STEP])], PLAIN, None, UnfinishedRun, None),
        ([failed([STEP])], PLAIN, True, 1, [1]),
        ([failed([STEP], resume_approved=True)], PLAIN, None, 1, [1]),
        ([failed([STEP, REPLAYING])], PLAIN, None, 1, [1]),
        ([failed([STEP], tokens_hash="x")], WITH_PARAMS, None, 1, [1]),
        ([failed([STEP], tokens_hash="y")], WITH_PARAMS, None, UnfinishedRun, None),
        ([failed([], tokens_hash="y")], WITH_PARAMS, None, 1, [1]),
        (
            [failed([STEP], 9, tokens_hash="y"), failed([STEP], tokens_hash="x")],
            *(WITH_PARAMS, None, 1, [1]),
        ),
    ],
)
def test_what_a_run_resumes(runs, identity, resume, origin, closed):
    if origin is UnfinishedRun:
        with pytest.raises(UnfinishedRun):
            choose(runs, identity, resume=resume)
    else:
        choice = choose(runs, identity, resume=resume)
        assert (choice.origin, choice.closed) == (origin, closed)
