"""Frozen, keyword-only dataclasses that share their methods.

`dataclass` compiles six methods for each class, which would be a third of the time to import
etlmanage.
"""

from __future__ import annotations

from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from typing import Any, TypeVar

from typing_extensions import dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    """Make a class a frozen, keyword-only dataclass. It may define its own `__repr__`."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` works one out
    without_methods: Any = dataclass(kw_only=True, init=False, repr=False, eq=False)(cls)
    specs = fields(without_methods)
    defaults = {spec.name: spec.default for spec in specs}
    factories = [
        (spec.name, spec.default_factory) for spec in specs if callable(spec.default_factory)
    ]
    required = {
        spec.name for spec in specs if spec.default is MISSING and spec.default_factory is MISSING
    }
    compared = [spec.name for spec in specs if spec.compare]

    def init(self: T, **given: Any) -> None:
        values = {**defaults, **given}
        has_unknown_name = len(values) != len(defaults)
        if has_unknown_name or not required.issubset(given):
            raise TypeError(f"{cls.__name__} has {', '.join(defaults)}, not {', '.join(given)}")
        for name, factory in factories:
            if name not in given:
                values[name] = factory()
        vars(self).update(values)

    def compared_values(self: T) -> tuple[Any, ...]:
        return tuple(map(vars(self).get, compared))

    def equals(self: T, other: Any) -> Any:
        if type(self) is not type(other):
            return NotImplemented
        return compared_values(self) == compared_values(other)

    def hash_of(self: T) -> int:
        return hash(compared_values(self))

    def show(self: T) -> str:
        parts = (f"{spec.name}={getattr(self, spec.name)!r}" for spec in specs if spec.repr)
        return f"{cls.__qualname__}({', '.join(parts)})"

    def refuse_change(self: T, name: str, *_: object) -> None:
        raise FrozenInstanceError(f"cannot change {name!r} of a {cls.__name__}")

    methods = {
        "__init__": init,
        "__eq__": equals,
        "__hash__": hash_of,
        "__repr__": vars(cls).get("__repr__", show),
        "__setattr__": refuse_change,
        "__delattr__": refuse_change,
    }
    for name, method in methods.items():
        setattr(cls, name, method)
    return cls
