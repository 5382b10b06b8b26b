"""The numbers behind a matplotlib figure, in the shape that E2B's SDKs read."""

import importlib
import re
from typing import Any

Chart = dict[str, Any]

_UNIT = re.compile(r"\s\(([^()]*)\)|\[([^\[\]]*)\]")
_MOST_POINTS = 100_000


def describe(figure: Any) -> Chart | None:
    charts = [_chart(axes) for axes in figure.get_axes() if axes.get_label() != "<colorbar>"]
    if len(charts) > 1:
        return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}
    return charts[0] if charts else None


def _chart(axes: Any) -> Chart:
    chart = {"title": axes.get_title() or None}
    if wedges := _of_kind(axes.patches, "Wedge"):
        slices = [
            {"label": each.get_label(), "angle": float(abs(each.theta2 - each.theta1)), "radius": float(each.r)}
            for each in wedges
        ]
        return chart | {"type": "pie", "elements": slices}
    for name, label in (("x", axes.get_xlabel()), ("y", axes.get_ylabel())):
        unit = _UNIT.search(label)
        chart |= {f"{name}_label": label or None, f"{name}_unit": unit and (unit[1] or unit[2])}
    if bars := _of_kind(axes.containers, "BarContainer"):
        return chart | {"type": "bar", "elements": _bars(axes, bars)}
    if boxes := _boxes(axes):
        return chart | {"type": "box_and_whisker", "elements": boxes}
    lines = [(each.get_label(), each.get_xydata()) for each in axes.lines]
    dots = [(each.get_label(), each.get_offsets()) for each in _of_kind(axes.collections, "PathCollection")]
    if not 0 < sum(len(points) for _, points in lines or dots) <= _MOST_POINTS:
        return chart | {"type": "unknown", "elements": []}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart[f"{name}_scale"] = _scale(axis)
        chart[f"{name}_ticks"] = _values(axis, axis.get_ticklocs())
        chart[f"{name}_tick_labels"] = [each.get_text() for each in axis.get_ticklabels()]
    series = [
        {
            "label": _label(label, f"{'Line' if lines else 'Group'} {number}"),
            "points": list(zip(_values(axes.xaxis, points[:, 0]), _values(axes.yaxis, points[:, 1]), strict=True)),
        }
        for number, (label, points) in enumerate(lines or dots)
    ]
    return chart | {"type": "line" if lines else "scatter", "elements": series}


def _of_kind(artists: Any, name: str) -> list[Any]:
    return [each for each in artists if type(each).__name__ == name]


def _label(given: str, otherwise: str) -> str:
    return otherwise if not given or given.startswith("_") else given  # matplotlib's own start with that.


def _scale(axis: Any) -> str:
    converter = type(axis.get_converter() if hasattr(axis, "get_converter") else axis.converter).__name__
    return "datetime" if "Date" in converter else "categorical" if "Category" in converter else axis.get_scale()


def _values(axis: Any, numbers: Any) -> list[Any]:
    if _scale(axis) == "datetime":
        return [each.isoformat() for each in importlib.import_module("matplotlib.dates").num2date(numbers)]
    return [float(each) for each in numbers]


def _name_at(axis: Any, place: float) -> str:
    """The label of the tick that a bar or a box stands at."""
    ticks = zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=False)
    distance, text = min(((abs(at - place), label.get_text()) for at, label in ticks), default=(1, ""))
    is_named = _scale(axis) == "categorical" or type(axis.get_major_locator()).__name__ == "FixedLocator"
    return text if is_named and distance <= 0.5 else f"{place:g}"


def _bars(axes: Any, groups: list[Any]) -> list[Chart]:
    elements = []
    for number, group in enumerate(groups):
        axis, side = (axes.yaxis, 1) if group.orientation == "horizontal" else (axes.xaxis, 0)
        name = _label(group.get_label(), f"Group {number}")
        for bar, value in zip(group.patches, group.datavalues, strict=True):
            elements.append({"group": name, "label": _name_at(axis, bar.get_center()[side]), "value": float(value)})
    return elements


def _boxes(axes: Any) -> list[Chart]:
    """A box plot is only lines: for each box its outline, two whiskers, two caps, the median and the outliers."""
    lines = [each.get_xydata() for each in axes.lines]
    size = 6 if _of_kind(axes.patches, "PathPatch") else 7  # A filled outline is a patch.
    elements = []
    for start in range(0, len(lines), size):
        box = lines[start : start + size]
        if [len(each) for each in box[:-1]] != [5, 2, 2, 2, 2, 2][-size + 1 :]:
            return []
        low, high, _, _, median, outliers = box[-6:]
        axis, along = (axes.xaxis, 1) if median[0][1] == median[1][1] else (axes.yaxis, 0)
        numbers = {"min": low[1], "first_quartile": low[0], "median": median[0], "third_quartile": high[0]}
        elements.append(
            {name: float(point[along]) for name, point in (numbers | {"max": high[1]}).items()}
            | {"label": _name_at(axis, low[0][1 - along]), "outliers": [float(each[along]) for each in outliers]}
        )
    return elements
