"""What reacts to the ledger's events. Each is imported only where its setting is made."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from etlmanage.ledger import events

log = logging.getLogger("etlmanage")


class Switch(NamedTuple):
    module: str
    """In this package. Its function `hear` is the listener."""
    extra: str
    is_set: Callable[[], bool]
    """Asked at every start, so it must be cheap and import nothing."""


def _has_lineage_settings() -> bool:
    """It looks where the OpenLineage client does."""
    if os.environ.get("OPENLINEAGE_DISABLED", "").strip().lower() == "true":
        return False
    files = ("openlineage.yml", os.path.expanduser("~/.openlineage/openlineage.yml"))
    return (
        any(map(os.environ.get, ("OPENLINEAGE_URL", "OPENLINEAGE_CONFIG")))
        or any(name.startswith("OPENLINEAGE__") for name in os.environ)
        or any(map(os.path.isfile, files))
    )


SWITCHES = (Switch("lineage", "openlineage", _has_lineage_settings),)

_loaded: dict[Switch, Callable[[events.Event], object] | None] = {}
"""None for one that cannot be imported."""


def follow_settings() -> None:
    """Switch each listener on or off, as its setting now says."""
    for switch in SWITCHES:
        if (is_on := switch.is_set()) and switch not in _loaded:
            _loaded[switch] = _load(switch)
        if listener := _loaded.get(switch):
            events.set_listening(listener, is_on)


def _load(switch: Switch) -> Callable[[events.Event], object] | None:
    try:
        hear: Callable[[events.Event], object] = import_module(f"{__name__}.{switch.module}").hear
    except Exception as error:  # a missing or broken library must not fail the run
        move = f"Install etlmanage with its extra: pip install '.[{switch.extra}]'"
        log.warning("The settings for %s have no effect (%s). %s", switch.module, error, move)
        return None
    return hear
