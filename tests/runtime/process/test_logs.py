"""The log that an unsuccessful run keeps."""

import copy
import io
import logging
import logging.handlers
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from etlmanage import ControlDb, job_instance
from tests.support import wait_until
from tests.support.history import ok

pytestmark = pytest.mark.usefixtures("control_url")
only_sqlite = pytest.mark.servers("sqlite")
log = logging.getLogger("shop")
COMMAND = os.path.join(os.path.dirname(sys.executable), "etlmanage")


def kept(name="load"):
    text = next(ControlDb().instances(name))["log"]
    return text and [re.sub(r"^[A-Z]+ +shop:\S+ ", "", line) for line in text.split("\n")]


def test_the_last_lines_of_a_failure_are_kept_masked():
    with job_instance("load"):
        log.warning("of a success")
    assert kept() is None
    with suppress(KeyError), job_instance("load") as job:
        for number in range(500):
            log.warning("line %d", number)
        log.error("password=hunter22 \0 %s", "x" * 5000)
        raise KeyError
    *lines, last = kept()
    assert lines == [f"line {number}" for number in range(301, 500)]
    assert last.startswith("password=***") and len(last) < 510
    assert "line 499" in ok("show", job.id) and "line 301" in ok("show", job.id, "--all")


@only_sqlite
def test_each_run_has_its_own_lines_and_those_of_its_parts():
    def step(_):
        log.warning("in the step")
        raise KeyError

    def beside():
        with job_instance("other"):
            log.warning("of another job")

    with suppress(KeyError), job_instance("load") as job:
        for work in (beside, lambda: log.warning("in a helper")):
            (thread := threading.Thread(target=work)).start()
            thread.join()
        job.step("read", step)
    assert kept("load/read") == ["in the step"]
    assert kept()[-2:] == ["in a helper", "in the step"]


@only_sqlite
def test_the_scripts_logging_is_as_it_was_and_its_filters_hold(script):
    source = """
        import logging
        from etlmanage import job_instance

        def redact(record):
            record.msg = record.msg.replace("4111", "****")
            return "private" not in record.msg

        log = logging.getLogger("shop")
        with job_instance("load"):
            log.warning("before")
            logging.basicConfig(level="INFO", format="> %(message)s")
            logging.root.handlers[0].addFilter(redact)
            log.debug("unseen")
            log.info("card 4111")
            log.info("private")
            raise SystemExit(3)
    """
    assert script.run(source, check=False).stderr.startswith("before\n> card ****\n> Instance")
    assert kept() == ["before", "> card ****"]


def test_a_killed_run_has_the_log_of_its_last_heartbeat(script):
    source = """
        import logging
        from etlmanage import job_instance
        with job_instance("load"):
            logging.getLogger("shop").warning("so far")
            print("in")
            input()
    """
    running = script.spawn(source, env={"ETLMANAGE_LEASE": 2})
    running.wait_for("in")
    wait_until(kept)
    running.kill()
    assert (ControlDb().status()[0]["status"], kept()) == ("dead", ["so far"])


@only_sqlite
def test_a_programs_standard_error_is_passed_on_and_kept(script):
    program = r"""
        import os
        os.write(1, b"out\n")
        os.write(2, b"row\n" * 100_000 + b"10%\r99%\ntoken=a1b2c3d4e5 \xff\nno end")
        raise SystemExit(4)
    """
    ran = script.command("etlmanage", "run", "load", "--", sys.executable, script.write(program))
    assert (ran.wait(), ran.stdout, ran.stderr.count("row\n")) == (4, "out\n", 100_000)
    assert kept() == [*["row"] * 197, "99%", "token=*** \ufffd", "no end"]


@only_sqlite
def test_a_process_that_the_program_leaves_behind_can_still_write(script, tmp_path):
    later = "(while [ ! -e go ]; do sleep 0.05; done; echo later >&2) >/dev/null &"
    ran = script.command("etlmanage", "run", "load", "--", "sh", "-c", later)
    assert ran.wait() == 0
    (tmp_path / "go").touch()
    wait_until(lambda: ran.stderr == "later\n")


@only_sqlite
def test_what_a_formatter_redacts_is_not_stored(script):
    source = """
        import logging
        from etlmanage import job_instance

        class Redacting(logging.Formatter):
            def format(self, record):
                return record.getMessage().replace("4111111111111111", "****")

        handler = logging.StreamHandler()
        handler.setFormatter(Redacting())
        logging.basicConfig(handlers=[handler])
        with job_instance("load"):
            logging.getLogger("shop").warning("card 4111111111111111")
            raise KeyError
    """
    assert "4111" not in script.run(source, check=False).stderr
    assert kept() == ["card ****"]


@only_sqlite
def test_a_buffering_handler_leaves_a_log(script):
    source = """
        import logging, logging.handlers
        from etlmanage import job_instance
        logging.root.addHandler(logging.handlers.MemoryHandler(100, target=logging.StreamHandler()))
        with job_instance("load"):
            logging.getLogger("shop").warning("one")
            logging.getLogger("shop").error("two")
            raise KeyError
    """
    assert "one\ntwo" in script.run(source, check=False).stderr
    assert kept() == ["one", "two"]


@only_sqlite
def test_a_program_under_run_keeps_the_order_of_its_output(script, tmp_path):
    line = "for i in 1 2 3 4 5 6 7 8; do echo out$i; echo err$i >&2; done"
    run = [COMMAND, "run", "load", "--", "sh", "-c", line]
    got = subprocess.run(run, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    assert got.split() == [f"{w}{i}" for i in range(1, 9) for w in ("out", "err")]


@only_sqlite
def test_sigterm_ends_a_run_whose_standard_error_nobody_reads():
    run = [COMMAND, "run", "load", "--", "sh", "-c", "echo in; yes >&2"]
    with subprocess.Popen(run, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as ran:
        try:
            ran.stdout.readline()
            time.sleep(0.5)
            ran.send_signal(signal.SIGTERM)
            assert ran.wait(60) == 143
        finally:
            ran.kill()


@only_sqlite
def test_colours_of_a_program_are_not_kept(script):
    script.command(
        "etlmanage", "run", "load", "--", "sh", "-c", r"printf '\033[31mbad\033[0m\n' >&2; exit 1"
    ).wait()
    assert kept() == ["bad"]


@only_sqlite
def test_a_program_whose_reader_has_gone_gets_sigpipe(script):
    assert script.command("sh", "-c", "etlmanage run load -- yes 2>&1 | head -1").wait() == 0
    assert "signal 13" in ControlDb().status()[0]["message"]


# The script's handlers, on a logger where they come before pytest's own.


@pytest.fixture
def shop():
    logger = logging.getLogger("shop.orders")
    yield logger
    logger.propagate = True
    logger.handlers.clear()


def add_handler(logger, *filters, kind=logging.StreamHandler, formatter=None):
    handler = kind(io.StringIO())
    handler.setFormatter(formatter)
    for filter in filters:
        handler.addFilter(filter)
    logger.addHandler(handler)
    return handler


def redact(record):
    record.msg = record.msg.replace("4111", "****")
    return True


@contextmanager
def failing_job():
    with suppress(KeyError), job_instance("load"):
        yield
        raise KeyError


@only_sqlite
def test_no_method_of_logging_is_replaced(script):
    source = """
        import logging, logging.handlers

        def functions():
            modules = [logging, logging.handlers]
            classes = [c for m in modules for c in vars(m).values() if isinstance(c, type)]
            return {
                (owner, name): value
                for owner in [*modules, *classes]
                for name, value in vars(owner).items()
                if callable(value) and name != "_logRecordFactory"
            }

        before = functions()
        from etlmanage import job_instance

        logging.basicConfig()
        [handler] = logging.root.handlers
        formatter = handler.formatter
        with job_instance("load"):
            logging.warning("inside")
            assert functions() == before
            assert type(handler) is logging.StreamHandler and handler.formatter is formatter
            for thing in (handler, formatter, logging.root):
                assert not any(map(callable, vars(thing).values()))
            raise SystemExit(3)
    """
    assert script.run(source, check=False).stderr == "WARNING:root:inside\n"
    assert kept() == ["WARNING:root:inside"]


@only_sqlite
def test_a_filter_that_is_added_later_applies(shop):
    handler = add_handler(shop)
    with failing_job():
        shop.warning("first")
        for _ in range(3):
            handler.addFilter(redact)
            shop.warning("card 4111")
            handler.removeFilter(redact)
    assert kept() == ["first", *["card ****"] * 3]
    assert len(handler.filters) == 2


@only_sqlite
def test_a_filter_that_is_added_while_a_record_is_buffered_lets_nothing_out(shop):
    shop.propagate = False
    target = logging.StreamHandler(io.StringIO())
    shop.addHandler(buffer := logging.handlers.MemoryHandler(100, target=target))
    with failing_job():
        shop.warning("card 4111")
        target.addFilter(redact)
        buffer.flush()
    assert (target.stream.getvalue(), kept()) == ("card ****\n", None)


@only_sqlite
def test_a_thread_amid_the_filters_skips_none_when_another_logs(shop):
    has_paused, may_go_on = threading.Event(), threading.Event()

    def pause(record):
        if "card" in record.msg:
            has_paused.set()
            may_go_on.wait(60)
        return True

    handler = add_handler(shop, pause)
    with failing_job():
        thread = threading.Thread(target=shop.warning, args=["card 4111"])
        thread.start()
        assert has_paused.wait(60)
        handler.addFilter(redact)
        shop.warning("meanwhile")
        may_go_on.set()
        thread.join()
    assert (handler.stream.getvalue(), kept()) == ("meanwhile\ncard ****\n", ["meanwhile"])


@only_sqlite
@pytest.mark.parametrize(
    "make_anew",
    [
        copy.copy,
        lambda record: logging.makeLogRecord(vars(record)),
        lambda record: logging.LogRecord(record.name, record.levelno, "", 0, record.msg, (), None),
    ],
)
def test_the_record_that_a_filter_returns_is_kept_and_not_also_the_original(shop, make_anew):
    def redact_anew(record):
        redact(new := make_anew(record))
        return new

    first = add_handler(shop, redact_anew)
    add_handler(shop)
    with failing_job():
        shop.warning("card 4111")
    line = "card ****" if sys.version_info >= (3, 12) else "card 4111"  # it was only a truth value
    assert kept() == first.stream.getvalue().splitlines() == [line]


@only_sqlite
def test_each_line_is_that_of_the_first_handler_that_lets_it_through(shop):
    below_error = lambda record: record.levelno < logging.ERROR  # noqa: E731
    add_handler(shop, below_error, formatter=logging.Formatter("out %(message)s"))
    add_handler(shop, formatter=logging.Formatter("err %(message)s"))
    with failing_job():
        shop.warning("low")
        shop.error("high")
    assert kept() == ["out low", "err high"]


@only_sqlite
def test_a_formatter_that_raises_is_reported_once_and_gives_no_line(shop):
    errors = []
    handler = add_handler(shop, formatter=logging.Formatter("%(tenant)s %(message)s"))
    handler.handleError = errors.append
    add_handler(shop)
    with failing_job():
        shop.warning("card 4111")
        shop.warning("fine", extra={"tenant": "de"})
    assert (len(errors), kept()) == (1, ["de fine"])


@only_sqlite
def test_a_formatter_that_changes_the_record_does_so_once(shop):
    class Prefixing(logging.Formatter):
        def format(self, record):
            record.msg = f"> {record.msg}"
            return super().format(record)

    handler = add_handler(shop, formatter=Prefixing())
    with failing_job():
        shop.warning("line")
    assert (handler.stream.getvalue(), kept()) == ("> line\n", ["> line"])


@only_sqlite
def test_a_queue_handler_gives_its_line_once(shop):
    handler = logging.handlers.QueueHandler(queue.Queue())
    handler.addFilter(redact)
    shop.addHandler(handler)
    writer = logging.StreamHandler(io.StringIO())
    listener = logging.handlers.QueueListener(handler.queue, writer)
    with failing_job():
        listener.start()
        shop.warning("card 4111")
        listener.stop()
    assert (writer.stream.getvalue(), kept()) == ("card ****\n", ["card ****"])


@only_sqlite
def test_a_rich_handler_gives_its_line(shop):
    from rich.logging import RichHandler

    shop.addHandler(handler := RichHandler())
    handler.addFilter(redact)
    with failing_job():
        shop.warning("card 4111")
    assert kept() == ["card ****"]


@only_sqlite
def test_a_handler_that_may_redact_by_itself_gives_no_line_unless_another_is_ahead(shop):
    class Redacting(logging.StreamHandler):
        def emit(self, record):
            redact(record := copy.copy(record))
            super().emit(record)

    add_handler(shop, kind=Redacting)
    add_handler(shop)
    with failing_job():
        shop.warning("card 4111")
        shop.handlers.insert(0, ahead := logging.FileHandler(os.devnull))
        ahead.addFilter(redact)
        shop.warning("other card 4111")
        ahead.close()
    assert kept() == ["other card ****"]


@only_sqlite
def test_the_scripts_record_factory_is_still_called(shop):
    def with_tenant(*args, **kwargs):
        record = logging.LogRecord(*args, **kwargs)
        record.tenant = "de"
        return record

    add_handler(shop, formatter=logging.Formatter("%(tenant)s %(message)s"))
    before = logging.getLogRecordFactory()
    logging.setLogRecordFactory(with_tenant)
    try:
        with failing_job():
            shop.warning("line")
    finally:
        logging.setLogRecordFactory(before)
    assert kept() == ["de line"]


class RedactsInFormat(logging.StreamHandler):
    def format(self, record):
        return super().format(record).replace("4111", "****")


class RedactsWhatItWrites(logging.StreamHandler):
    def emit(self, record):
        print(self.format(record).replace("4111", "****"), file=self.stream)


@only_sqlite
@pytest.mark.parametrize(
    ("kind", "lines"), [(RedactsInFormat, ["card ****"]), (RedactsWhatItWrites, None)]
)
def test_what_a_handler_takes_out_of_the_formatted_line_is_not_kept(shop, kind, lines):
    handler = add_handler(shop, kind=kind)
    with failing_job():
        shop.warning("card 4111")
    assert (handler.stream.getvalue(), handler.formatter) == ("card ****\n", None)
    assert kept() == lines


@only_sqlite
def test_a_logger_whose_name_is_no_text_still_logs():
    logger = logging.Logger(7)
    handler = add_handler(logger)
    with failing_job():
        logger.warning("line")
    assert handler.stream.getvalue() == "line\n"
