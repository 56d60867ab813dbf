"""Facts about this process, and whether another one on this machine is still alive."""

from __future__ import annotations

import getpass
import os
import re
import shlex
import socket
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from etlmanage.model.limits import storable
from etlmanage.secrets.masking import mask_command

# Indexes into the result of `_stat_fields`.
_STATE = 0
_START_TIME = 19


def facts() -> dict[str, Any]:
    """The columns of an instance that describe its process."""
    return _facts(os.getpid(), tuple(sys.argv))


@cache
def _facts(pid: int, argv: tuple[str, ...]) -> dict[str, Any]:
    this_machine = machine()
    # A script's own path is no secret, and compiling the patterns takes longer than a start.
    command = mask_command(argv) if len(argv) > 1 else shlex.join(argv)
    return {
        "host": storable(socket.gethostname(), 255),
        "pid": pid,
        "os_user": _user(),
        "command": storable(command, 4000),
        "machine": this_machine,
        "process_start": int(_stat_fields(pid)[_START_TIME]) if this_machine else None,
    }


def actor() -> str:
    """Who is making a request, as user@host."""
    return f"{facts()['os_user']}@{facts()['host']}"


def machine() -> str | None:
    """Identify this boot and its namespaces, within which a pid and start time name one process.

    Only Linux can say. Elsewhere this is None.
    """
    try:
        if os.readlink("/proc/self") != str(os.getpid()):  # /proc is another namespace's
            return None
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # A time namespace, which older kernels lack, shifts the start times that /proc shows.
        namespaces = [Path("/proc/self/ns/pid"), *Path("/proc/self/ns").glob("time")]
        inodes = [str(namespace.stat().st_ino) for namespace in namespaces]
        return "/".join([boot, *inodes])
    except OSError:
        return None


def is_alive(pid: int, started: int) -> bool | None:
    """Whether a process of this machine lives. None if it exists and its start time is hidden."""
    try:
        fields = _stat_fields(pid)
    except OSError:
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        return None
    has_exited = fields[_STATE] in "ZX"  # a zombie, or dead
    return not has_exited and int(fields[_START_TIME]) == started


def peak_memory() -> int | None:
    """The peak bytes of this process, or of the largest subprocess that it has waited for."""
    if sys.platform == "win32":
        return None
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure starts at the size of whoever started us.
    with suppress(OSError), open("/proc/self/status", "rb", buffering=0) as status:
        if match := re.search(rb"VmHWM:\s*(\d+)", status.read(4096)):
            own = int(match[1])
    return bytes_per_unit * max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)


def script_folder() -> Path:
    """The main script's folder. A notebook or `python -c` has the working directory instead."""
    script = _SCRIPT or _main_script()  # `python -m` imports a package before that is known
    return script.parent if script else Path.cwd()


def is_installed(folder: Path) -> bool:
    """Whether it is where a Python installation keeps its programs or its packages."""
    if {"site-packages", "dist-packages"}.intersection(folder.parts):
        return True
    if folder.is_relative_to(Path(os.__file__).resolve().parent):  # the standard library
        return True
    if folder.name not in ("bin", "Scripts"):
        return False
    import sysconfig

    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    program_folders = [Path(sysconfig.get_path("scripts", scheme)) for scheme in schemes]
    program_folders.append(Path(sys.executable).parent)  # where Debian's own packages put theirs
    is_environment = any((folder.parent / name).exists() for name in ("pyvenv.cfg", "conda-meta"))
    return is_environment or folder in map(Path.resolve, program_folders)


@cache
def git_commit(folder: Path) -> str | None:
    if not any((place / ".git").exists() for place in (folder, *folder.parents)):
        return None
    import subprocess

    command = ["git", "-C", str(folder), "rev-parse", "--verify", "--quiet", "HEAD"]
    try:
        git = subprocess.run(command, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return git.stdout.strip() or None


def _stat_fields(pid: int) -> list[str]:
    """The fields of proc(5) from the third on; the name before them may hold anything."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()


def _user() -> str:
    try:
        return storable(getpass.getuser(), 255)
    except (KeyError, OSError):  # a container's uid may have no name
        return str(os.getuid())


def _main_script() -> Path | None:
    for name in ("__mp_main__", "__main__"):  # the first is its name in a spawned worker
        module = sys.modules.get(name)
        # Elsewhere the first is an alias, which in a notebook points to the kernel's launcher.
        if name == "__mp_main__" and getattr(module, "__name__", None) != name:
            continue
        file = getattr(module, "__file__", None)
        if file and os.path.isfile(file):
            return Path(file).resolve()
    return None


_SCRIPT = _main_script()  # now: threads and exit handlers may outlast the main module's __file__
