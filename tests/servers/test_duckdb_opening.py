import pytest
import sqlalchemy as sa

from etlmanage.db import Role, open_database
from tests.support import engine
from tests.support.rows import numbers


@pytest.mark.servers("duckdb")
def test_a_file_that_another_process_wrote_while_it_was_opened_is_opened_again(target, script):
    """DuckDB may have read the old header, and would then undo that commit."""
    own, opened = engine(target, poolclass=sa.NullPool), []
    write = (
        "import duckdb, sys; duckdb.connect(sys.argv[1]).sql('INSERT INTO loaded VALUES (1, 1)')"
    )

    @sa.event.listens_for(own, "do_connect")
    def write_meanwhile(*_):
        opened.append(opened or script.run(write, own.url.database))

    with open_database(own, Role.TARGET).connection():
        assert len(opened) == 2
    assert numbers(target) == [1]
