"""`etlmanage dashboard`."""

from __future__ import annotations

import ipaddress
import logging
import socket
from importlib.util import find_spec

import click

from etlmanage.cli.shared.commands import Failure, command, given_url

_NEEDED_PACKAGES = ("flask", "humanize", "plotly", "pygraphviz", "waitress")


@command("dashboard", example="etlmanage dashboard --port 8765")
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="Where to listen. Default: 127.0.0.1, for this machine alone. There is no login.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8765,
    metavar="N",
    help="Default: 8765. 0 takes a free one.",
)
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    help="A name to answer to besides localhost and IP addresses, such as a proxy's. Repeatable.",
)
def dashboard(host: str, port: int, allow_host: tuple[str, ...]) -> None:
    """Serve a view of all jobs to a browser."""
    _require_packages()
    from waitress.server import create_server

    from etlmanage.dashboard import create_app

    host = host.strip().strip("[]")
    if not host:  # an unset variable must not open the dashboard to every network
        raise Failure("--host is empty. Name an address, or leave it out.", code=2)
    app = create_app(given_url(), allow_hosts=[host, *allow_host])
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            click.echo("There is no login: whoever reaches this port can read it all.", err=True)
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # each page's files queue up
        server = create_server(app, sockets=[listener], ident="etlmanage", threads=16)
        url_host = f"[{address}]" if ":" in address else address
        click.echo(f"The dashboard is at http://{url_host}:{port}/ (Ctrl-C ends it)")
        server.run()


def _require_packages() -> None:
    if missing := [name for name in _NEEDED_PACKAGES if not find_spec(name)]:
        raise Failure(
            f"The dashboard needs {', '.join(missing)}. "
            "Install etlmanage with its extra: pip install '.[dashboard]'"
        )


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise Failure(
            f"Cannot listen on {host}, port {port}: {reason.partition(' (')[0]}. "
            "Choose another with --port or --host."
        ) from None
