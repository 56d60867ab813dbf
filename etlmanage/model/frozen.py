"""Frozen, keyword-only dataclasses that share their methods.

`dataclass` compiles six for each class, which would be a third of the time to import etlmanage.
"""

from __future__ import annotations

from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from typing import Any, TypeVar

from typing_extensions import dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` works one out
    made: Any = dataclass(kw_only=True, init=False, repr=False, eq=False)(cls)
    own = fields(made)
    defaults = {one.name: one.default for one in own}
    factories = [(one.name, one.default_factory) for one in own if callable(one.default_factory)]
    required = {one.name for one in own if one.default is one.default_factory is MISSING}
    compared = [one.name for one in own if one.compare]

    def init(self: T, **given: Any) -> None:
        values = {**defaults, **given}
        if len(values) != len(defaults) or not required.issubset(given):
            raise TypeError(f"{cls.__name__} has {', '.join(defaults)}, not {', '.join(given)}")
        for name, make in factories:
            if name not in given:
                values[name] = make()
        vars(self).update(values)

    def key(self: T) -> tuple[Any, ...]:
        return tuple(map(vars(self).get, compared))

    def show(self: T) -> str:
        parts = (f"{one.name}={getattr(self, one.name)!r}" for one in own if one.repr)
        return f"{cls.__qualname__}({', '.join(parts)})"

    def refuse(self: T, name: str, *_: object) -> None:
        raise FrozenInstanceError(f"cannot change {name!r} of a {cls.__name__}")

    methods = {
        "__init__": init,
        "__eq__": lambda a, b: key(a) == key(b) if type(a) is type(b) else NotImplemented,
        "__hash__": lambda self: hash(key(self)),
        "__repr__": vars(cls).get("__repr__", show),
        "__setattr__": refuse,
        "__delattr__": refuse,
    }
    for name, method in methods.items():
        setattr(cls, name, method)
    return cls
