"""Run jobs under random faults, then check the promises. Exits 1 if one is broken."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from tests.chaos import jobs
from tests.chaos.check import COPIES, Evidence, breaches
from tests.chaos.conductor import WEIGHTS, Conductor
from tests.support import MariaDb, Postgres, Sqlite

SERVERS = {"postgresql": Postgres, "mariadb": MariaDb, "sqlite": Sqlite, "duckdb": Sqlite}
LAKES = ("delta", "delta-s3")
"""Targets whose control database is PostgreSQL."""
MOMENTS = {"launch": "starting", "start": "planning", "done": "planning", "finish": "ending"}
MOST_SHOWN = 10


def parse():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    add = parser.add_argument
    add("--server", choices=[*SERVERS, *LAKES], default="postgresql")
    add("--seed", type=int, default=1)
    add("--faults", type=int, default=1000)
    add("--kinds", nargs="+", choices=WEIGHTS, default=list(WEIGHTS), help="deal only these")
    add(
        "--jobs", nargs="+", choices=jobs.SCRIPTS, default=list(jobs.SCRIPTS), help="hit only these"
    )
    add("--no-fencing", action="store_true", help="show that the check can fail")
    add("--keep", type=Path, metavar="FOLDER", help="keep the journal and the evidence there")
    options = parser.parse_args()
    if options.no_fencing and options.server in LAKES:
        parser.error("--no-fencing is for SQL targets")
    return options


def open_lake(server, folder, stack):
    from tests.support.file_servers import Moto
    from tests.support.lakes import Lake, on_s3

    if server == "delta":
        return Lake(f"delta+file://{folder.resolve()}/lake")
    return stack.enter_context(on_s3(stack.enter_context(Moto())))


def gather(options, folder):
    def progress(count):
        if sys.stderr.isatty():
            print(f"{count} of {options.faults} faults", end="\r", file=sys.stderr)

    with ExitStack() as stack:
        kind = SERVERS.get(options.server, Postgres)
        servers = {"control": (control := stack.enter_context(kind()))}
        url = control.new_database()
        if options.server in LAKES:
            jobs.move_to(open_lake(options.server, folder, stack))
            target = jobs.lake.url
        else:  # a server each, so that one goes on while the other is down
            servers["target"] = warehouse = stack.enter_context(kind())
            target = warehouse.new_database()
        if options.server == "duckdb":
            target = f"duckdb:///{warehouse.folder}/warehouse.duckdb"
        conductor = Conductor(
            url,
            target,
            {} if kind is Sqlite else servers,
            folder,
            seed=options.seed,
            kinds=options.kinds,
            names=[name for name in options.jobs if name in jobs.SCRIPTS],
            fencing=not options.no_fencing,
        )
        with conductor:
            conductor.warm_up()
            conductor.rage(options.faults, progress)
            conductor.calm(control.new_database())
        events = conductor.journal.events
        sizes = {"size": jobs.SIZE, "batch": jobs.BATCH}
        evidence = Evidence.gather(url, target, jobs.TABLES, events, jobs.lake, **sizes)
        if jobs.mirrors():
            evidence.gather_mirrors(jobs.shop, target)
        return evidence


def tally(title, names):
    counts = Counter(names)
    each = ", ".join(f"{name} {count:,}" for name, count in counts.most_common())
    print(f"{title}: {counts.total():,} ({each})")


def moments(evidence):
    """Where in its run each signal met its worker, by the worker's last note before it."""
    last = {}
    for event in evidence.events:
        if event["what"] == "fault" and "worker" in event:
            yield MOMENTS.get(last[event["worker"]], "loading")
        elif "job" in event:
            last[event["worker"]] = event["what"]


def mendings(evidence):
    """How each attempt at one has ended."""
    finished = {(event["worker"], event["id"]) for event in evidence.noted("done", replay=True)}
    for event in evidence.noted("begin", replay=True):
        if event["job"] in COPIES:
            yield "finished" if (event["worker"], event["id"]) in finished else "cut short"


def mirror_loads(evidence):
    """Whether each increment of a mirror was finished by its first attempt."""
    for increment in evidence.increments:
        if evidence.is_of_mirror(increment):
            yield "taken over" if increment["attempts"] > 1 else "at once"


def main():
    options, began = parse(), time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the workers are ended too
    folder = options.keep or Path(tempfile.mkdtemp(prefix="etlmanage-chaos-"))
    folder.mkdir(parents=True, exist_ok=True)
    evidence = gather(options, folder)
    evidence.save(folder / "evidence.json")

    print(f"{options.server}, seed {options.seed}, {time.monotonic() - began:.0f} s")
    tally("Faults", (event["kind"] for event in evidence.noted("fault")))
    tally("Signals met a run", moments(evidence))
    tally("Instances", (run["status"] for run in evidence.instances))
    tally("Errors", (e["errors"][0] for e in evidence.noted("exit") if e["errors"]))
    tally("Mendings", mendings(evidence))
    tally("Loads of mirrors", mirror_loads(evidence))
    tally("Rows", (job for job, rows in evidence.rows.items() for _ in rows))
    found = breaches(evidence)
    for promise, problems in found.items():
        print(f"{promise}: {f'BROKEN {len(problems)} times' if problems else 'holds'}")
        for problem in problems[:MOST_SHOWN]:
            print(f"    {problem}")
    if any(found.values()):
        sys.exit(f"The journal and the evidence are in {folder}.")
    if not options.keep:
        shutil.rmtree(folder)


main()
