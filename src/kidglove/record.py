"""Immutable plain data.

This is what `dataclasses` offers, but importing that module takes longer than starting three sandboxes.
For the same reason `typing` is imported only for type checkers, here and on the rest of the start-up path.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

    Function = TypeVar("Function", bound=Callable[..., object])
else:

    def dataclass_transform(**_options):
        return lambda cls: cls


_ABSENT = object()


@dataclass_transform(frozen_default=True)
class Record:
    """Subclasses list their fields as annotations, with immutable defaults, as in a frozen dataclass."""

    _fields: ClassVar[tuple[str, ...]] = ()
    _defaults: ClassVar[dict[str, object]] = {}  # of every field, in order
    _required: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        own = tuple(name for name in cls.__annotations__ if not name.startswith("_"))
        cls._defaults = {name: getattr(cls, name, _ABSENT) for name in cls._fields + own}
        cls._fields = tuple(cls._defaults)
        cls._required = tuple(name for name, value in cls._defaults.items() if value is _ABSENT)

    def __init__(self, *values: object, **named: object) -> None:
        state, fields = self.__dict__, self._fields
        state.update(self._defaults)
        state.update(zip(fields, values))  # noqa: B905 - a keyword would double the cost of this line
        if len(values) > len(fields) or (values and named and not named.keys().isdisjoint(fields[: len(values)])):
            raise TypeError(f"{type(self).__name__} got too many or repeated values")
        if named:
            self._take(named)
        for name in self._required:
            if state[name] is _ABSENT:
                raise TypeError(f"{type(self).__name__} needs {name}")

    def _take(self, named: dict[str, object]) -> None:
        if not named.keys() <= self._defaults.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(named.keys() - self._defaults.keys())}")
        self.__dict__.update(named)

    def _asdict(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self._fields}

    def _replace(self, **changes: object) -> Self:
        copy = object.__new__(type(self))
        copy.__dict__.update(self._asdict())
        copy._take(changes)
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


def keep_last(function: Function) -> Function:
    """For a pure function that is mostly asked the same again. Comparing the same records is quicker than hashing."""
    last: list[tuple[object, object]] = [(None, None)]

    def remembering(*arguments: object) -> object:
        known, result = last[0]
        if known != arguments:
            last[0] = arguments, (result := function(*arguments))
        return result

    return remembering  # type: ignore[return-value]
