"""Running Sling, and reading a peak of memory. Programs in any environment import this."""

import os
import sys


def sling(source, target, *arguments, **env):
    """Run its program without its Python wrapper. Returns that program's peak memory."""
    import resource
    import socket
    import subprocess
    from glob import glob

    [program] = glob(f"{sys.prefix}/lib/*/site-packages/sling_linux_*/bin/sling-linux-*")
    # It asks GitHub for newer releases even without telemetry. This proxy refuses at once.
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        env |= {
            "SOURCE": _without_tls(source),
            "TARGET": _without_tls(target),
            "SLING_DISABLE_TELEMETRY": "true",
            "HOME": os.getcwd(),
            "HTTP_PROXY": proxy,
            "HTTPS_PROXY": proxy,
        }
        ends = ["--src-conn", "SOURCE", "--tgt-conn", "TARGET"]
        subprocess.run([program, "run", *ends, *arguments], env=env, check=True)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss


def _without_tls(url):
    return f"{url}?sslmode=disable" if url.startswith("postgresql") else url


def own_peak_memory():
    with open("/proc/self/status") as status:
        return next(line.split()[1] for line in status if line.startswith("VmHWM"))
