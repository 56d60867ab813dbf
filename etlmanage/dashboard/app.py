"""The web application: addresses, the checks on every request, and error pages."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable
from importlib.metadata import distribution
from typing import Any

from flask import Flask, Response, abort, redirect, render_template, request, send_file, url_for
from flask.typing import ResponseReturnValue
from jinja2 import StrictUndefined
from werkzeug.exceptions import HTTPException

from etlmanage.control.queries.trace import unknown_id
from etlmanage.dashboard import limits, wording
from etlmanage.dashboard.masking import masked
from etlmanage.dashboard.pages.graph import graph_page
from etlmanage.dashboard.pages.increment import increment_page
from etlmanage.dashboard.pages.instance import instance_page
from etlmanage.dashboard.pages.job import job_page
from etlmanage.dashboard.pages.overview import overview_page
from etlmanage.dashboard.reader import Reader
from etlmanage.db import DatabaseSpec
from etlmanage.errors import EtlManageError, NotFound
from etlmanage.ledger.runs import instances
from etlmanage.model.limits import MAX_INTEGER
from etlmanage.monitor.graph import LATE_KINDS, STATES

# Plotly adds an empty <style> element and fills it through the DOM. The hash is that of no text.
# It also tries to add the styles of its maps, which are refused and not needed.
_POLICY = (
    "default-src 'none'; script-src 'self'; img-src 'self'; "
    "style-src 'self' 'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_ID = f"<int(max={MAX_INTEGER}):id>"
_SECONDS_IN_YEAR = 365 * 86400
_ERROR_TEXTS = {
    404: "There is no page at this address. The overview lists every job.",
    405: "The dashboard only reads. Make changes with the etlmanage command.",
    500: "This page could not be made. The dashboard's log has the cause.",
}
_KNOWN_ARGUMENTS = ("q", "health", "skip", "span", "runs_before", "source", "before", "all")


def create_app(url: DatabaseSpec | None = None, *, allow_hosts: Iterable[str] = ()) -> Flask:
    """A WSGI application that shows the control database at `url`.

    It writes only what `check` does, which is who has died, and only if the role may.
    It answers to `localhost`, to IP addresses and to the names in `allow_hosts`. It has no login.
    Raises an EtlManageError if the database cannot be read now.
    """
    reader = Reader(url)
    reader.read(lambda connection, states: None)  # to fail now, and not on the first page
    app = Flask(__name__)
    app.jinja_env.undefined = StrictUndefined
    app.jinja_env.finalize = masked
    app.jinja_env.trim_blocks = True
    app.jinja_env.lstrip_blocks = True
    app.jinja_env.filters.update({spell.__name__: spell for spell in wording.FILTERS})
    app.jinja_env.globals.update(
        here=_here, first=_first, limits=limits, STATES=STATES, LATE_KINDS=LATE_KINDS
    )
    _add_checks(app, {"localhost", *map(_host_name, allow_hosts)})
    _add_pages(app, reader)
    _add_chart_library(app)
    _add_error_pages(app, reader)
    return app


def _add_pages(app: Flask, reader: Reader) -> None:
    @app.get("/")
    def overview() -> ResponseReturnValue:
        search = request.args.get("q", "").strip()
        health = request.args.get("health", "")
        if health not in ("", *STATES):
            abort(400, f"health in this address must be one of: {', '.join(STATES)}.")
        page = overview_page(reader, search, health, _number_argument("skip") or 0)
        matches_only_an_id = page["by_id"] and not page["tally"] and not page["steps"]
        if matches_only_an_id:
            _, row = page["by_id"][0]
            return redirect(url_for("increment", id=row["id"]))
        return render_template("overview.html", search=search, health=health, **page)

    @app.get("/graph")
    def graph() -> ResponseReturnValue:
        chosen = request.args.get("job", "")
        only_problems = request.args.get("show") == "problems"
        page = graph_page(reader, chosen, only_problems=only_problems)
        return render_template("graph.html", chosen=chosen, only_problems=only_problems, **page)

    @app.get(f"/jobs/{_ID}")
    def job(id: int) -> ResponseReturnValue:
        all_time = request.args.get("span") == "all"
        page = job_page(
            reader,
            id,
            all_time=all_time,
            runs_before=_number_argument("runs_before"),
            source_id=_number_argument("source"),
            before=_number_argument("before"),
        )
        return render_template("job.html", all_time=all_time, **page)

    @app.get(f"/instances/{_ID}")
    def instance(id: int) -> ResponseReturnValue:
        return render_template("instance.html", **instance_page(reader, id))

    @app.get(f"/increments/{_ID}")
    def increment(id: int) -> ResponseReturnValue:
        if page := increment_page(reader, id):
            return render_template("increment.html", **page)
        # Rows may be stamped with job.id, or by Talend.
        if reader.read(lambda connection, _: instances.get(connection, id)):
            return redirect(url_for("instance", id=id))
        raise unknown_id(id)


def _add_chart_library(app: Flask) -> None:
    """Serve plotly.js from the installed package. Its address has the version, for caching."""
    plotly = distribution("plotly")
    path = str(plotly.locate_file("plotly/package_data/plotly.min.js"))

    @app.get(f"/plotly-{plotly.version}.min.js")
    def chart_library() -> ResponseReturnValue:
        return send_file(path, mimetype="text/javascript", max_age=_SECONDS_IN_YEAR)


def _add_checks(app: Flask, allowed_names: set[str]) -> None:
    @app.before_request
    def refuse_other_names() -> None:
        """Any site can point a name of its own at this machine, and then read what it answers."""
        name = _host_name(request.headers.get("Host", ""))
        if name not in allowed_names and not _is_ip_address(name):
            abort(
                400,
                f"This dashboard does not answer to the name {name!r}. If that is its name, "
                "start it with --allow-host and that name.",
            )

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response


def _add_error_pages(app: Flask, reader: Reader) -> None:
    def page(code: int, title: str, text: object) -> ResponseReturnValue:
        return render_template("error.html", code=code, title=title, text=text), code

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> ResponseReturnValue:
        code = error.code or 500
        return page(code, error.name, _ERROR_TEXTS.get(code, error.description))

    @app.errorhandler(EtlManageError)
    def failed(error: EtlManageError) -> ResponseReturnValue:
        if isinstance(error, NotFound) and reader.is_reachable():
            return page(404, "Not Found", error)
        return page(503, "The control database cannot be read", error)


def _host_name(host: str) -> str:
    """A host in lower case, without its port, the brackets of IPv6 or a final dot."""
    without_port = re.sub(r"^(\[.*\]|[^:]*):\d*$", r"\1", host.strip())
    return without_port.lower().strip("[]").rstrip(".")


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _number_argument(name: str) -> int | None:
    """The number that the address has under that name, if any.

    Of several, the last counts: "Older" adds one to an address, and "Newer" takes it off again.
    """
    texts = request.args.getlist(name)
    text = texts[-1].strip() if texts else ""
    if not text:
        return None
    if not re.fullmatch(r"-?[0-9]{1,19}", text) or abs(int(text)) > MAX_INTEGER:
        abort(400, f"{name} in this address must be a whole number. Remove it to start over.")
    return int(text)


def _here(**changes: Any) -> str:
    """This page's address with some of its arguments changed. None removes one."""
    kept = {name: list(filter(None, request.args.getlist(name))) for name in _KNOWN_ARGUMENTS}
    arguments = {**(request.view_args or {}), **kept, **changes}
    return url_for(request.endpoint or "overview", **arguments)


def _first(rows: list[Any], most: int, name: str) -> list[Any]:
    """The beginning of a list, or all of it if the address has `all=` with its name."""
    return rows if name in request.args.getlist("all") else rows[:most]
