"""Where jobs write. Each kind of target is one module or package, named as its URLs begin."""

from __future__ import annotations

import re
from importlib import import_module
from importlib.util import find_spec

from etlmanage.targets.base import Target
from etlmanage.targets.none import NoTarget


def open_target(spec: object) -> Target:
    """`kind+...://` is for the module `kind`, if there is one. All else is SQL. No I/O."""
    if spec is None:
        return NoTarget()
    scheme = re.match(r"\s*([a-z]+)\+", spec) if isinstance(spec, str) else None
    kind = scheme[1] if scheme and find_spec(f"{__name__}.{scheme[1]}") else "sql"
    target: Target = import_module(f"{__name__}.{kind}").open_target(spec)
    return target
