"""What reacts to the ledger's events. Each is imported only where its setting is made."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from importlib import import_module
from types import ModuleType

from etlmanage.ledger import events
from etlmanage.model.frozen import frozen

log = logging.getLogger("etlmanage")


@frozen
class Switch:
    """A listener of etlmanage's own, and the setting that turns it on."""

    name: str
    """The name of the setting, for a message."""
    module: str
    """The module whose function `on_event` is the listener."""
    extra: str
    """The extra that installs what it needs."""
    is_set: Callable[[], bool]
    """Asked at every start, so it must be cheap and import nothing."""


def _has_lineage_settings() -> bool:
    """Whether there are settings in any of the places where the OpenLineage client reads them."""
    if os.environ.get("OPENLINEAGE_DISABLED", "").strip().lower() == "true":
        return False
    files = ("openlineage.yml", os.path.expanduser("~/.openlineage/openlineage.yml"))
    return (
        any(map(os.environ.get, ("OPENLINEAGE_URL", "OPENLINEAGE_CONFIG")))
        or any(name.startswith("OPENLINEAGE__") for name in os.environ)
        or any(map(os.path.isfile, files))
    )


def _has_receivers() -> bool:
    return bool(os.environ.get("ETLMANAGE_NOTIFY", "").strip())


LINEAGE = Switch(
    name="lineage",
    module="etlmanage.monitor.lineage.listener",
    extra="openlineage",
    is_set=_has_lineage_settings,
)
ALERTS = Switch(
    name="notify", module="etlmanage.monitor.alerts.listener", extra="notify", is_set=_has_receivers
)
SWITCHES = (LINEAGE, ALERTS)

_loaded: dict[str, ModuleType | None] = {}
"""The listeners' modules by name. None for one that cannot be imported."""


def follow_settings() -> None:
    """Switch each listener on or off, as its setting now says."""
    for switch in SWITCHES:
        is_on = import_listener(switch) is not None
        if listener := _loaded.get(switch.module):
            events.set_listening(listener.on_event, is_on)


def import_listener(switch: Switch) -> ModuleType | None:
    """Import a listener's module. None while it is switched off, or if that fails."""
    if not switch.is_set():
        return None
    if switch.module not in _loaded:
        try:
            _loaded[switch.module] = import_module(switch.module)
        except Exception as error:  # a missing or broken library must not fail the run
            move = f"Install etlmanage with its extra: pip install '.[{switch.extra}]'"
            log.warning("The settings for %s have no effect (%s). %s", switch.name, error, move)
            _loaded[switch.module] = None
    return _loaded[switch.module]
