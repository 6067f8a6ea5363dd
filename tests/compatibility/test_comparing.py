"""The comparisons let additions pass, and nothing else."""

import pytest

from tests.compatibility.comparing import broken_calls, broken_requests, lost_fields, lost_values
from tests.compatibility.surface import arguments, fields


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        ({"a": [{"b": 1, "new": 2}], "new": 3}, []),
        ({"a": [{}]}, [".a[0].b is gone"]),
        ({"a": [{"b": 2}]}, [".a[0].b was 1, and is 2"]),
        ({"a": [{"b": True}]}, [".a[0].b was 1, and is True"]),
        ({"a": []}, [".a was [{'b': 1}], and is []"]),
    ],
)
def test_values(now, breaks):
    assert list(lost_values({"a": [{"b": 1}]}, now)) == breaks


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        ([{"a": 2.5, "b": "set", "new": 1}], []),
        ([{"a": 1}], [": $[].b is gone"]),
        ([{"a": "1", "b": None}], [": $[].a was of type number, and is of type string"]),
    ],
)
def test_fields(now, breaks):
    assert list(lost_fields(fields([{"a": 1, "b": None}]), fields(now))) == breaks


@pytest.mark.parametrize(
    ("now", "word"),
    [
        (lambda a=0, b=1, new=2, *, newer=3, c=2: None, None),
        (lambda a, b=1: None, "c is gone"),
        (lambda a, b, *, c=2: None, "b was positional_or_keyword optional"),
        (lambda a, *, b=1, c=2: None, "is keyword_only"),
        (lambda a, new=0, b=1, *, c=2: None, "b has moved"),
        (lambda a, b=1, *, c=2, new: None, "new is new and required"),
    ],
)
def test_calls(now, word):
    breaks = list(broken_calls(arguments(lambda a, b=1, *, c=2: None), arguments(now)))
    assert word in breaks[0] if word else breaks == []


@pytest.mark.parametrize(
    ("added", "breaks"),
    [
        ({"$.new": "optional", "$.new[].inner": "required"}, []),
        ({"$.new": "required"}, [": $.new is new and required"]),
        ({"$.a[].new": "required"}, [": $.a[].new is new and required"]),
        ({"$.a": "required"}, [": $.a was optional, and is required"]),
    ],
)
def test_requests(added, breaks):
    then = {"$.a": "optional", "$.a[].b": "required"}
    assert list(broken_requests(then, then | added)) == breaks
