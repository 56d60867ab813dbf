"""One process: a run of a job, or an operator's command."""

import faulthandler
import os
import signal
import traceback
from contextlib import suppress
from unittest.mock import patch

import sqlalchemy as sa

from etlmanage import ControlDb, EtlManageError, LedgerMismatch, job_instance
from etlmanage.runtime.run import Run
from etlmanage.system import process
from etlmanage.targets.sql import receipts
from tests.chaos import jobs

LEASE = 1.0
"""Seconds, for a worker that looks remote."""


class Fork:
    """A copy of this process that calls `work`, in a process group of its own."""

    def __init__(self, work, log):
        self.pid = os.fork()
        if self.pid == 0:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                os.setpgid(0, 0)
                os.dup2(log.fileno(), 2)
                faulthandler.register(signal.SIGUSR1, log)
                work()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.setpgid(self.pid, self.pid)

    @property
    def has_ended(self):
        """It stays a zombie until `reap`, so that its id cannot come to mean another process."""
        return bool(os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def signal(self, number, *, group=True):
        with suppress(ProcessLookupError):
            (os.killpg if group else os.kill)(self.pid, number)

    def reap(self):
        self.signal(signal.SIGKILL)
        os.waitpid(self.pid, 0)


def run_job(journal, name, end, *, url, target, wait=0, called=None):
    jobs.journal = journal
    script = jobs.SCRIPTS[name]
    options = {"url": url, "target": target, "wait": wait, "version": "chaos", **script.options}
    journal.note("launch", end=end)
    try:
        with job_instance(called or name, **options) as job:
            journal.note("start", id=job.id)
            script.body(job, end)
            journal.note("finish", id=job.id)
    except BaseException as error:
        trace = "".join(traceback.format_exception(error))
        journal.note("exit", errors=kinds_of(error), message=str(error), traceback=trace)
    else:
        journal.note("exit", errors=[])


def kinds_of(error):
    """The error's class, and those of the failures that it stands for."""
    if isinstance(error, sa.exc.DBAPIError) and error.connection_invalidated:
        return ["disconnect"]
    if isinstance(error, LedgerMismatch) and "(emptied)" in str(error):
        return ["emptied"]
    inner = getattr(error, "failures", {}).values()
    return [type(error).__name__, *(kind for one in inner for kind in kinds_of(one))]


def operate(journal, url, command, *args, **options):
    """Call a method of ControlDb."""
    journal.note("ask", command=command, args=args, **options)
    try:
        getattr(ControlDb(url), command)(*args, **options)
    except EtlManageError as error:
        journal.note("refused", message=str(error))
    except Exception as error:
        journal.note("exit", errors=kinds_of(error), traceback=traceback.format_exc())
    else:
        journal.note("granted")


def look_remote():
    """Be the only process of a machine, so that nothing but the lease shows whether it lives."""
    name = f"elsewhere-{os.getpid()}"
    patch.object(process, "machine", lambda: name).start()
    os.environ["ETLMANAGE_LEASE"] = str(LEASE)


def take_out_fencing():
    """Let a process that was declared dead commit to the target all the same."""
    write, check = receipts.write, Run.check_alive

    def write_whatever_the_epoch(connection, new, *, exists):
        row = receipts.c.increment_id == new.increment_id
        connection.execute(sa.delete(receipts.receipt).where(row))
        return write(connection, new, exists=False)

    def check_without_the_news(instance):
        instance.ledger.is_superseded = False
        check(instance)

    patch.object(receipts, "write", write_whatever_the_epoch).start()
    patch.object(Run, "check_alive", check_without_the_news).start()
