"""Masking each value that a template puts into a page."""

from __future__ import annotations

from markupsafe import Markup

from etlmanage.secrets.masking import mask_output


def masked(value: object) -> object:
    """Jinja's `finalize`. Markup is made by a template, whose own values have passed here."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return mask_output(value)
    return value
