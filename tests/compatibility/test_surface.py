"""All that the release offered is still offered. More may be."""

import json

import pytest

from tests.compatibility import RECORDED, surface
from tests.compatibility.comparing import broken_calls, lost_fields, lost_values

THEN = json.loads((RECORDED / "surface.json").read_text())


@pytest.fixture(scope="module")
def declared():
    return surface.declared()


@pytest.fixture(scope="module")
def observed(shared_lab, tmp_path_factory):
    try:
        return surface.observed(shared_lab, tmp_path_factory.mktemp("project"))
    finally:
        shared_lab.clear()
        shared_lab.configure()


def test_python_names_and_enum_values(declared):
    assert list(lost_values(THEN["python names"], declared["python names"])) == []


@pytest.mark.parametrize("part", ["python arguments", "commands"])
def test_old_calls_still_fit(declared, part):
    then, now = THEN[part], declared[part]
    assert then.keys() - now.keys() == set()
    assert [line for name in then for line in broken_calls(then[name], now[name], name)] == []


@pytest.mark.parametrize("part", ["job file keys", "settings keys", "manifest attributes"])
def test_keys(declared, part):
    assert set(THEN[part]) - set(declared[part]) == set()


def test_a_jobs_variables(observed):
    assert set(THEN["job variables"]) - set(observed["job variables"]) == set()


def test_exit_codes(observed):
    assert observed["exit codes"] == THEN["exit codes"]


def test_json_fields(observed):
    then, now = THEN["json fields"], observed["json fields"]
    assert [line for name in then for line in lost_fields(then[name], now[name], name)] == []


def test_routes_and_their_answers(observed):
    broken = []
    for route, answer in THEN["routes"].items():
        now = observed["routes"][route]
        broken += lost_values({**answer, "fields": {}}, now, route)
        broken += lost_fields(answer["fields"], now["fields"], route)
    assert broken == []
