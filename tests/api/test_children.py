"""Parents and roots: by nesting, across threads, and through fork and subprocesses."""

import asyncio
import contextvars
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from etlmanage import ControlDb, job_instance, log_filter
from tests.support import engine, wait_until
from tests.support.runs import endings, paused, runs

on_sqlite = pytest.mark.servers("sqlite")  # for what no server has a part in
CHILD = "import etlmanage\nwith etlmanage.job_instance('child'): pass"


def parents(url):
    """Each job's parent and root, by name. Checks the GUIDs against the ids."""
    by_id = {run.id: run for run in runs(url)}
    found = {}
    for run in by_id.values():
        parent, root = by_id.get(run.parent_id), by_id[run.root_id]
        assert (run.parent_guid, run.root_guid) == (parent and parent.guid, root.guid)
        found[run.job] = (parent and parent.job, root.job)
    return found


def run(name):
    with job_instance(name):
        pass


def test_nested_instances_are_children_and_fail_on_their_own(control_url):
    with job_instance("top") as top:
        with pytest.raises(KeyError), job_instance("middle") as middle:
            with job_instance("low") as low:
                assert (low.parent_id, low.root_id) == (middle.id, top.id)
            raise KeyError
        run("sibling")
    run("later")
    assert parents(control_url) == {
        "top": (None, "top"),
        "middle": ("top", "top"),
        "low": ("middle", "top"),
        "sibling": ("top", "top"),
        "later": (None, "later"),
    }
    assert [one.job for one in runs(control_url) if one.status == "failed"] == ["middle"]
    assert [name for name in os.environ if name.startswith("ETLMANAGE_")] == ["ETLMANAGE_URL"]


def test_threads_and_subprocesses_find_their_parent_and_its_database(new_database):
    url = new_database()
    with job_instance("top", url=engine(url)), job_instance("middle") as job:
        with ThreadPoolExecutor() as pool:
            pool.submit(run, "thread").result()
        subprocess.run([sys.executable, "-c", CHILD], check=True, env=os.environ | job.environ)
    assert parents(url)["thread"] == parents(url)["child"] == ("middle", "top")


def test_a_forked_child_starts_children_and_leaves_its_parent_alone(control_url, script):
    source = """
        import multiprocessing, os, sys, threading
        from etlmanage import job_instance

        def child(name):
            with job_instance(name):
                pass

        def fork_from_a_thread():
            with job_instance("thread"):
                process = multiprocessing.get_context("fork").Process(target=child, args=["its"])
                process.start()
                process.join()

        with job_instance("top") as job:
            if not (pid := os.fork()):
                child("forked")
                sys.exit(3)  # through the parent's block
            os.waitpid(pid, 0)
            thread = threading.Thread(target=fork_from_a_thread)
            thread.start()
            thread.join()
    """
    script.run(source)
    assert parents(control_url) == {
        "top": (None, "top"),
        "forked": ("top", "top"),
        "thread": ("top", "top"),
        "its": ("thread", "top"),
    }
    assert endings(control_url) == [("succeeded", 0)] * 4


@on_sqlite
def test_an_instance_off_the_main_thread_passes_itself_on_only_when_asked(control_url):
    def work():
        with job_instance("worker") as job:
            elsewhere.submit(run, "unrelated").result()
            elsewhere.submit(contextvars.copy_context().run, run, "helper").result()
            subprocess.run([sys.executable, "-c", CHILD], env=os.environ | job.environ, check=True)

    with ThreadPoolExecutor() as pool, ThreadPoolExecutor() as elsewhere:
        pool.submit(work).result()
    found = parents(control_url)
    assert found["unrelated"] == (None, "unrelated")
    assert found["helper"] == found["child"] == ("worker", "worker")


@on_sqlite
def test_asyncio_tasks_that_overlap_are_not_each_others_children(control_url):
    async def work(name):
        with job_instance(name):
            await asyncio.sleep(0)
            run(f"below {name}")

    async def both(*names):
        await asyncio.gather(*map(work, names))

    asyncio.run(both("a", "b"))
    assert "ETLMANAGE_PARENT" not in os.environ
    with job_instance("top"):
        asyncio.run(both("c", "d"))
    found = parents(control_url)
    assert [found[name][0] for name in "abcd"] == [None, None, "top", "top"]
    assert [found[f"below {name}"][0] for name in "abcd"] == list("abcd")


@on_sqlite
def test_a_parent_that_this_database_does_not_know_is_ignored(control_url):
    run("first")
    for stale in ("1:another-guid", "9" * 30 + ":x", "nonsense", "²:x"):
        os.environ["ETLMANAGE_PARENT"] = stale
        with job_instance("a") as job:
            assert job.parent_id is None
        assert os.environ["ETLMANAGE_PARENT"] == stale


@on_sqlite
def test_sigterm_stops_the_instances_of_every_thread(control_url, script):
    source = """
        import threading, time
        from etlmanage import job_instance

        def work():
            with job_instance("thread"):
                print("paused")
                threading.main_thread().join()

        with job_instance("top"), job_instance("nested"):
            threading.Thread(target=work).start()
            while True:  # a long sleep would miss a signal that comes just before it
                time.sleep(0.1)
    """
    process = paused(script, source)
    process.signal(signal.SIGTERM)
    assert process.wait() == 143
    assert endings(control_url) == [("stopped", 143)] * 3


def test_stop_reaches_children_in_other_processes(control_url, script):
    source = """
        import subprocess, sys, time
        from etlmanage import job_instance

        with job_instance(sys.argv[1]):
            if sys.argv[1] == "top":
                subprocess.Popen([sys.executable, __file__, "child"])
            else:
                print("paused")
            time.sleep(100)
    """
    process = paused(script, source, "top", env={"ETLMANAGE_LEASE": 1})
    ControlDb().stop(runs(control_url)[0].id)
    assert process.wait() == 143
    wait_until(lambda: endings(control_url) == [("stopped", 143)] * 2)


@on_sqlite
def test_a_parent_may_outlive_the_stop_of_its_child(control_url, script):
    source = """
        import time
        from etlmanage import Stopped, job_instance

        with job_instance("top"):
            try:
                with job_instance("child"):
                    print("paused")
                    time.sleep(100)
            except Stopped:
                pass
    """
    process = paused(script, source, env={"ETLMANAGE_LEASE": 1})
    ControlDb().stop(runs(control_url, "child")[0].id)
    assert process.wait() == 0
    assert endings(control_url) == [("succeeded", 0), ("stopped", 143)]


@on_sqlite
def test_log_records_name_the_innermost_instance(control_url, caplog):
    caplog.handler.addFilter(log_filter)
    log = logging.getLogger("script")
    with job_instance("top"), job_instance("inner") as inner:
        log.warning("inside")
    log.warning("outside")
    caplog.handler.removeFilter(log_filter)
    found = [(record.job_id, record.job_name) for record in caplog.records]
    assert found == [(inner.id, "inner"), (None, None)]
