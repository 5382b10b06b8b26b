"""Immutable plain data.

This is what `dataclasses` offers, but importing that module takes longer than starting three sandboxes.
For the same reason `typing` is imported only for type checkers, here and on the rest of the start-up path.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, ClassVar, Self, dataclass_transform
else:

    def dataclass_transform(**_options):
        return lambda cls: cls


@dataclass_transform(frozen_default=True)
class Record:
    """Subclasses list their fields as annotations, with immutable defaults, as in a frozen dataclass."""

    _fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        own = tuple(name for name in cls.__annotations__ if not name.startswith("_"))
        cls._fields = cls._fields + own

    def __init__(self, *values: object, **named: object) -> None:
        cls = type(self)
        given = dict(zip(cls._fields, values, strict=False), **named)
        if len(given) != len(values) + len(named):
            raise TypeError(f"{cls.__name__} got too many or repeated values")
        for name in cls._fields:
            if name in given:
                self.__dict__[name] = given.pop(name)
            elif hasattr(cls, name):
                self.__dict__[name] = getattr(cls, name)
            else:
                raise TypeError(f"{cls.__name__} needs {name}")
        if given:
            raise TypeError(f"{cls.__name__} has no field {next(iter(given))}")

    def _asdict(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self._fields}

    def _replace(self, **changes: object) -> Self:
        copy = object.__new__(type(self))
        Record.__init__(copy, **(self._asdict() | changes))
        return copy

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
        return f"{type(self).__name__}({fields})"
