"""Scripts as real processes, and the command line."""

import itertools
import os
import queue
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT = 90


def cli(*args, **options):
    """Run `etlmanage ARGS` in this process. The result has `.exit_code`, `.stdout`, `.stderr`.

    An exception that a user would see as a traceback is raised.
    """
    from click.testing import CliRunner

    from etlmanage.cli import main

    arguments = [str(argument) for argument in args]
    return CliRunner().invoke(
        main, arguments, catch_exceptions=False, prog_name="etlmanage", **options
    )


class Process:
    """A running program in a process group of its own. `env` adds to ours; None removes a name."""

    def __init__(self, *command, env=None, cwd=None):
        environment = {
            **os.environ,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
            "PYTHONPATH": str(ROOT),  # so that a script can import tests.support
            "PYTHONUNBUFFERED": "1",
            **(env or {}),
        }
        self._errors = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by close()
        self._popen = subprocess.Popen(
            [str(part) for part in command],
            env={name: str(value) for name, value in environment.items() if value is not None},
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self.pid = self._popen.pid
        self.lines = []
        self._unread = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __repr__(self):
        return f"<process {self.pid}, exit code {self.returncode}>\n{self.output}"

    @property
    def returncode(self):
        """None while it runs; minus the signal's number if one ended it."""
        return self._popen.poll()

    @property
    def stdout(self):
        return "".join(f"{line}\n" for line in self.lines)

    @property
    def stderr(self):
        file = self._errors.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    @property
    def output(self):
        return self.stdout + self.stderr

    def wait_for(self, text="", *, timeout=TIMEOUT):
        """Return the next line of stdout that holds `text`; fail if the output ends without."""
        deadline = time.monotonic() + timeout
        with suppress(queue.Empty):
            while True:
                line = self._unread.get(timeout=max(0, deadline - time.monotonic()))
                if line is None:
                    self._unread.put(None)
                    break
                if text in line:
                    return line
        raise AssertionError(f"no line with {text!r} from {self!r}")

    def send(self, line=""):
        """Answer an `input()`."""
        self._popen.stdin.write(f"{line}\n")
        self._popen.stdin.flush()

    def signal(self, number):
        """Signal the process itself, not its children."""
        self._popen.send_signal(number)

    def kill(self):
        """SIGKILL the process and its children, and wait until it is gone."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        return self.wait()

    def wait(self, *, timeout=TIMEOUT):
        """Wait for the end, and return the exit code."""
        try:
            self._popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s: {self!r}") from None
        self._reader.join(5)  # a surviving child may keep the pipe open
        return self.returncode

    def close(self):
        if self.returncode is None or self._reader.is_alive():
            self.kill()
        with suppress(BrokenPipeError):
            self._popen.stdin.close()
        self._errors.close()

    def _read(self):
        with self._popen.stdout as lines:
            for line in lines:
                self.lines.append(line.removesuffix("\n"))
                self._unread.put(self.lines[-1])
        self._unread.put(None)


class Scripts:
    """Runs Python scripts with `folder` as working directory, and ends what is left on exit."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._numbers = itertools.count(1)
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.close()

    def write(self, source, name=None):
        """Save dedented `source`, and return its path."""
        path = self.folder / (name or f"script_{next(self._numbers)}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source), encoding="utf-8")
        return path

    def command(self, *command, env=None, cwd=None):
        """Start any program, such as `etlmanage`."""
        process = Process(*command, env=env, cwd=cwd or self.folder)
        self._processes.append(process)
        return process

    def spawn(self, script, *args, env=None, cwd=None):
        """Start `script`: source text, or the `Path` of a file."""
        path = script if isinstance(script, Path) else self.write(script)
        return self.command(sys.executable, path, *args, env=env, cwd=cwd)

    def run(self, script, *args, check=True, env=None, cwd=None):
        """Run `script` to its end. With `check`, it has to exit with 0."""
        process = self.spawn(script, *args, env=env, cwd=cwd)
        if process.wait() != 0 and check:
            raise AssertionError(f"the script failed: {process!r}")
        return process
