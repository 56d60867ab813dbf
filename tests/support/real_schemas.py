"""Mirroring tables of PostgreSQL's that this project did not design."""

from etlmanage import ControlDb
from tests.support import cli
from tests.support.mirrors import increments


def mirror_and_verify(pair, tables, job):
    """Run the job, and require equal counts, no finding and then nothing to do.

    `tables` is a mapping, or None for all.
    """
    results = pair.mirror(tables, job={"name": job})
    quote = "`" if pair.target.startswith(("mysql", "mariadb")) else '"'
    origins = [tables[name] if tables else f'"{name}"' for name in results]
    in_source = (f"(SELECT count(*) FROM {origin})" for origin in origins)
    in_target = (f"(SELECT count(*) FROM {quote}{name}{quote})" for name in results)
    assert pair.in_target(f"SELECT {', '.join(in_target)}") == pair.change(
        f"SELECT {', '.join(in_source)}"
    )
    made = len(increments(job))
    assert cli("verify", job).exit_code == 0
    pair.mirror(tables, job={"name": job})
    assert len(increments(job)) == made
    assert not list(ControlDb().check()), [problem.text for problem in ControlDb().check()]
    return results
