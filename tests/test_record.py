"""Records behave as frozen dataclasses do."""

import pytest

from kidglove.record import Record


class Point(Record):
    x: int
    y: int = 2


class Named(Point):
    name: str


def test_the_way_that_values_are_given_makes_no_difference():
    same = [Named(1, 2, "a"), Named(name="a", x=1), Named(1, name="a"), Named(0, 0, "a")._replace(y=2, x=1)]
    assert len(set(same)) == 1
    assert {repr(each) for each in same} == {"Named(x=1, y=2, name='a')"}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (Point, "needs x"),
        (lambda: Named(1, 2), "needs name"),
        (lambda: Point(1, 2, 3), "too many"),
        (lambda: Point(1, x=1), "repeated"),
        (lambda: Point(1, z=3), "no field z"),
        (lambda: Point(1)._replace(z=3), "no field z"),
    ],
)
def test_wrong_values_are_refused(make, words):
    with pytest.raises(TypeError, match=words):
        make()


def test_a_record_cannot_be_changed():
    point = Point(1)
    with pytest.raises(AttributeError, match="immutable"):
        point.x = 5
    assert (point._replace(x=5), point) == (Point(5), Point(1))
