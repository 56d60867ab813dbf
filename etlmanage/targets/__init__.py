"""Where jobs write. Each kind of target is one module or package, named as its URLs begin."""

from __future__ import annotations

import re
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from etlmanage.targets.base import Target
from etlmanage.targets.none import NoTarget


def open_target(spec: object) -> Target:
    """Make the target that `target=` names, without any I/O."""
    if spec is None:
        return NoTarget()
    target: Target = _module_for(spec).open_target(spec)
    return target


def _module_for(spec: object) -> ModuleType:
    """The module `kind` for `kind+...://`, if that is a kind of target, or else `sql`."""
    scheme = re.match(r"\s*([a-z]+)\+", spec) if isinstance(spec, str) else None
    if scheme and find_spec(f"{__name__}.{scheme[1]}"):
        module = import_module(f"{__name__}.{scheme[1]}")
        if hasattr(module, "open_target"):
            return module
    return import_module(f"{__name__}.sql")
