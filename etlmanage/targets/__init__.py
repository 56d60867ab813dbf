"""Where jobs write. Each kind of target is one module or package, named as its URLs begin."""

from __future__ import annotations

import re
from importlib import import_module
from importlib.util import find_spec

from etlmanage.targets.base import Target
from etlmanage.targets.none import NoTarget


def open_target(spec: object) -> Target:
    """Make the target that `target=` names, without any I/O."""
    if spec is None:
        return NoTarget()
    module = import_module(f"{__name__}.{_kind_of(spec)}")
    target: Target = module.open_target(spec)
    return target


def _kind_of(spec: object) -> str:
    """Name the module for a target: `kind` for `kind+...://` if there is one, or else `sql`."""
    if isinstance(spec, str):
        scheme = re.match(r"\s*([a-z]+)\+", spec)
        if scheme and find_spec(f"{__name__}.{scheme[1]}"):
            return scheme[1]
    return "sql"
