"""A web view of a control database. Needs the `dashboard` extra."""

from etlmanage.dashboard.app import create_app

__all__ = ["create_app"]
