"""Running another program, so that it gets our stop signals and does not outlive us."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import psutil

from etlmanage.errors import Stopped, UsageError
from etlmanage.runtime.process import signals, watchdog


class CannotStart(UsageError):
    """The program cannot be started. `code` is what a shell would exit with."""

    def __init__(self, message: str, code: int = 126) -> None:
        super().__init__(message)
        self.code = code


def require(command: Sequence[str]) -> None:
    """Raise CannotStart unless the program is there."""
    name = command[0]
    if shutil.which(name):
        return
    if os.path.exists(name):
        raise CannotStart(
            f"{name} cannot be run by that name. Give the path of an executable file, such as "
            f"./{os.path.basename(name)}, or put its interpreter first."
        )
    advice = "Check its spelling and the PATH."
    if " " in name:
        advice = "Pass its arguments as separate words, or a shell line as: sh -c '...'"
    raise CannotStart(f"There is no program {name!r}. {advice}", code=127)


def run(command: Sequence[str], environ: Mapping[str, str], **streams: int) -> int:
    """Run a program, and return its exit code, or minus the signal that ended it.

    A stop is passed on, and raised again once the program has ended. The program stays in our
    process group, so that it can use the terminal.
    """
    require(command)
    child = None
    listener = signals.Stop()  # so that SIGTERM raises Stopped, also outside a run
    with _watchdog_pipe() as pipe:
        try:
            listener.listen()
            with signals.shielded():
                child = _start(command, environ, pipe, streams)
            return child.wait()
        except (Stopped, KeyboardInterrupt) as stop:
            if child and child.poll() is None:
                _stop(child, stop, pipe)
            raise
        finally:
            listener.unlisten()


def exit_code(returncode: int) -> int:
    """Turn the result of `run` into what a shell would exit with."""
    return returncode if returncode >= 0 else 128 - returncode


def _start(
    command: Sequence[str], environ: Mapping[str, str], pipe: int, streams: Mapping[str, int]
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command,
            env={**os.environ, **environ},
            stdout=streams.get("stdout"),
            stderr=streams.get("stderr"),
            close_fds=False,  # it gets those that we were given, such as a shell's <(...)
            # The child reports to the watchdog itself, so that it is never without one.
            preexec_fn=lambda: _report_to_watchdog(pipe, os.getpid()),
        )
    except OSError as error:
        raise CannotStart(
            f"{command[0]} cannot be run: {error.strerror}. If it is a script, check its #! line, "
            "or put its interpreter first."
        ) from None


def _report_to_watchdog(pipe: int, pid: int) -> None:
    with suppress(BrokenPipeError):  # someone has killed the watchdog
        os.write(pipe, b"%d\n" % pid)


def _stop(child: subprocess.Popen[bytes], stop: BaseException, pipe: int) -> None:
    """Signal all that the program started too, as a shell passes nothing on, and wait for all."""
    processes = watchdog.process_tree(psutil.Process(child.pid))
    for process in processes:  # the watchdog could not find one whose parent ends first
        _report_to_watchdog(pipe, process.pid)
    while True:
        try:
            number = signal.SIGTERM if isinstance(stop, Stopped) else signal.SIGINT
            if number == signal.SIGTERM or not _owns_terminal():
                for process in processes:
                    with suppress(psutil.Error):
                        process.send_signal(number)
            child.wait()
            while any(map(_is_alive, processes)):
                time.sleep(0.05)
            return
        except (Stopped, KeyboardInterrupt) as further_stop:
            stop = further_stop


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _owns_terminal() -> bool:
    """Whether we run in the terminal's foreground. If so, Ctrl-C has reached the program too."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


@contextmanager
def _watchdog_pipe() -> Iterator[int]:
    """Start a watchdog, out of reach of signals to our process group, and yield the pipe to it."""
    with subprocess.Popen(
        [sys.executable, watchdog.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    ) as process:
        assert process.stdin
        try:
            yield process.stdin.fileno()
        finally:
            process.kill()
