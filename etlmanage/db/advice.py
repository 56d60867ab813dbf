"""The next move after each kind of fault in a database."""

from __future__ import annotations

from etlmanage.servers.faults import Fault

_CHECK_THE_FILE = (
    "Check that its folder exists and that this user may write to the file and the folder."
)
_MOVES_FOR_A_FILE = {
    Fault.OUTAGE: "Check that its disk works and has room, then run again.",
    Fault.NO_LOGIN: _CHECK_THE_FILE,
    Fault.NO_RIGHT: _CHECK_THE_FILE,
}
_MOVES = {
    Fault.OUTAGE: "Check that the server is up and has room, and that the URL is right.",
    Fault.NO_LOGIN: "Check that the URL has the right user, password and database.",
    Fault.NO_RIGHT: "Check that this user has the rights, and that the server may be written to.",
    Fault.NO_TABLE: "If that table was dropped, restore it or create it again. If the script "
    "changes the search path or the database, it must change that back.",
    Fault.CONFLICT: "Another transaction was in the way. Run again.",
    Fault.ABORTED: "An earlier statement failed, and the script went on. Let that error leave the "
    "block or, to go on after it, run the statement inside connection.begin_nested().",
    Fault.CONSTRAINT: "The rows break a constraint, so none was committed. If the rows are "
    "wrong, mend them. If they are right, drop the constraint, which a copy may be unable to keep "
    "from one increment to the next. Then run again.",
    Fault.POOL: "Other code holds all of the Engine's connections. Close those, raise its "
    "pool_size, or pass the URL in place of the Engine.",
    Fault.OTHER: "Mend what that message names, then run again.",
}


def next_move(
    fault: Fault, *, embedded: bool, is_source: bool, temporary_folder: str | None
) -> str:
    """The sentence that tells a user what to do. An `embedded` database is a file."""
    if fault is Fault.OUTAGE and temporary_folder:  # SQLite does not say which file it was
        return (
            f"Either the temporary folder {temporary_folder} or the database's own disk is full "
            "or failing. Make room, or set TMPDIR (or SQLITE_TMPDIR, which comes first) to a "
            "folder that has room, then run again."
        )
    if embedded and fault in _MOVES_FOR_A_FILE:
        return _MOVES_FOR_A_FILE[fault]
    if is_source and fault is Fault.NO_RIGHT:
        return "Check that this user may read that."
    return _MOVES[fault]
