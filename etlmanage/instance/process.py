"""Facts about this process, and whether another one on this machine is still alive."""

from __future__ import annotations

import getpass
import os
import socket
import sys
from functools import cache
from pathlib import Path
from typing import Any

from etlmanage.masking import mask_command
from etlmanage.values import storable


def facts() -> dict[str, Any]:
    """The columns of an instance that describe its process."""
    return _facts(os.getpid(), tuple(sys.argv))


@cache
def _facts(pid: int, argv: tuple[str, ...]) -> dict[str, Any]:
    here = machine()
    return {
        "host": storable(socket.gethostname(), 255),
        "pid": pid,
        "os_user": _user(),
        "command": storable(mask_command(argv), 4000),
        "machine": here,
        "process_start": int(_stat(pid)[19]) if here else None,
    }


def actor() -> str:
    return f"{facts()['os_user']}@{facts()['host']}"


def machine() -> str | None:
    """What makes a pid mean the same process: the boot and the pid namespace. Linux only."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):  # /proc is another namespace's
            return None
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return None


def is_alive(pid: int, started: int) -> bool | None:
    """For a process of this machine. None if it exists and its start time is hidden."""
    try:
        stat = _stat(pid)
    except OSError:
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        return None
    return stat[0] not in "ZX" and int(stat[19]) == started


def peak_memory() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def script_folder() -> Path:
    """The main script's folder. A notebook or `python -c` has the working directory instead."""
    return Path(_SCRIPT).parent if _SCRIPT else Path.cwd()


@cache
def git_commit() -> str | None:
    folder = script_folder()
    if not any((place / ".git").exists() for place in (folder, *folder.parents)):
        return None
    import subprocess

    try:
        command = ["git", "-C", str(folder), "rev-parse", "--verify", "--quiet", "HEAD"]
        return (
            subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip()
            or None
        )
    except (OSError, subprocess.TimeoutExpired):
        return None


def _stat(pid: int) -> list[str]:
    """The fields of proc(5) from the third on; the name before them may hold anything."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()


def _user() -> str:
    try:
        return storable(getpass.getuser(), 255)
    except (KeyError, OSError):  # a container's uid may have no name
        return str(os.getuid())


# Resolved on import, before the script can change its directory.
_main = getattr(sys.modules.get("__main__"), "__file__", None)
_SCRIPT = os.path.realpath(_main) if _main and os.path.isfile(_main) else None
