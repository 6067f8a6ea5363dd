"""A function as a job, and the notebooks."""

import sys
import threading
from types import SimpleNamespace

import nbformat
import pytest

import fetchml_ray as fm
from fetchml_ray.client import functions
from tests.lab import BIN, ROOT


def test_a_closure_returns_its_value_from_the_sandbox(lab, podman):
    offset = 10

    def add(numbers, scale, tag):
        import os

        return {"sum": sum(numbers) * scale + offset, "tag": tag, "cwd": os.path.abspath(".")[:5]}  # noqa: PTH100

    job = lab.client.submit(add, [1, 2], scale=0.5, tag="007", code=None, **podman)
    assert job.result(60) == {"sum": 11.5, "tag": "007", "cwd": "/job/"}
    assert (job.name, job.params, job.metrics()) == (
        "add",
        {"scale": 0.5, "tag": "007"},
        {"sum": 11.5},
    )


def test_an_exception_comes_back_with_its_traceback(lab):
    with pytest.raises(fm.JobFailed, match=r"(?s)in <lambda>.*ZeroDivisionError"):
        lab.client.submit(lambda: 1 / 0, code=None).result(60)


def test_a_function_as_a_trial(lab):
    sweep = lab.client.sweep(
        lambda x: (x - 2) ** 2, {"x": [1, 2]}, metric="loss", mode="min", code=None
    )
    sweep.wait(60)
    assert (sweep.best().params, sweep.best().result()) == ({"x": 2}, 0)


def test_another_python_is_explained(lab, monkeypatch):
    monkeypatch.setattr(functions, "sys", SimpleNamespace(version_info=(3, 7)))
    with pytest.raises(
        fm.JobFailed, match=rf"from Python 3.7, and the job has Python 3.{sys.version_info.minor}"
    ):
        lab.client.submit(lambda: 1, code=None).result(60)


def test_a_call_that_cannot_work_is_refused_at_once(lab):
    lock = threading.Lock()
    for function, keys, words in (
        (lambda lr: lr, {"rl": 1}, "cannot be called"),
        (lambda: lock, {}, "cannot be sent"),
        (lambda timeout=1: timeout, {"timeout": 5}, "both a job's key"),
    ):
        with pytest.raises(fm.Refused, match=words):
            lab.client.submit(function, code=None, **keys)


@pytest.mark.parametrize("name", sorted(file.name for file in (ROOT / "notebooks").glob("*.ipynb")))
@pytest.mark.slow
def test_the_notebook_runs_and_shows_a_table(lab, tmp_path, name):
    lab.cli(
        "--cwd",
        ROOT / "notebooks",
        ROOT / "notebooks" / name,
        tmp_path / name,
        program=BIN / "papermill",
    )
    shown = [
        out.get("data", {})
        for cell in nbformat.read(tmp_path / name, 4).cells
        for out in cell.get("outputs", ())
    ]
    assert any("<progress" in data.get("text/html", "") for data in shown)
    assert any("image/png" in data for data in shown) == (name == "sweep.ipynb")
