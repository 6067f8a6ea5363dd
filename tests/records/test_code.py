"""The code that a job gets, and what is recorded about it."""

import json
import os

import pytest

from tests.lab import python, write
from tests.projects import commit, git

LIST = """
    import json, os, pathlib
    print(json.dumps({
        str(p): [os.readlink(p) if p.is_symlink() else p.read_bytes().hex(), os.access(p, os.X_OK)]
        for p in pathlib.Path().rglob("*") if not p.is_dir() and ".git" not in p.parts
    }))
"""


def test_a_dirty_checkout_arrives_byte_for_byte(lab, tmp_path, capsys, monkeypatch):
    module = write(tmp_path / "module", {"lib.py": "old"})
    commit(module)
    code = write(tmp_path / "code", {"staged": "old", "unstaged": "old", "deleted": "old"})
    commit(code)
    git(code, "submodule", "add", "-q", module, "sub")
    git(code, "remote", "add", "origin", "https://user:hunter2@localhost/lab/code.git")
    head = commit(code)
    git(write(code, {"staged": "new"}), "add", "staged")
    edits = {
        "unstaged": b"a\r\nb\r\n",
        "sub/lib.py": "dirty",
        "binary": os.urandom(999),
        "latin é": b"caf\xe9",
        "run.sh": "",
    }
    write(code, edits)
    (code / "run.sh").chmod(0o755)
    (code / "link").symlink_to("sub/lib.py")
    (code / "deleted").unlink()
    job = lab.run(python(LIST), code=code)
    monkeypatch.chdir(code)
    exec(python(LIST)[-1], {})
    assert json.loads(job.logs()) == json.loads(capsys.readouterr().out)
    assert job.manifest().code.git.model_dump(exclude={"repository"}) == {
        "commit": head,
        "remote": "https://localhost/lab/code.git",
        "dirty": True,
        "tag": None,
    }


def test_git_in_a_job_answers_for_a_submodule_and_leaves_no_files(lab, tmp_path):
    inner = commit(write(tmp_path / "lib", {"lib.py": ""}))
    code = write(tmp_path / "code", {"figure.png": "picture", ".fetchmlignore": "figure.png"})
    commit(code)
    git(code, "submodule", "add", "-q", tmp_path / "lib", "lib")
    commit(code)
    git(code, "tag", "v1")
    asking = "git diff HEAD && git -C lib rev-parse HEAD && git describe --tags --dirty"
    job = lab.run(asking, code=code)
    assert (job.logs().split(), job.manifest().results.files) == ([inner, "v1"], 0)


def test_git_in_a_plain_process_does_not_find_a_repository_around_its_folder(lab):
    asking = 'git init -q "$FETCH_ML_RESULTS_DIR/../.." && ! git rev-parse --git-dir'
    lab.run(asking, runtime="process")


@pytest.mark.slow
def test_running_from_a_git_url_and_ref(lab, tmp_path):
    first = commit(write(tmp_path, {"fetchml.yaml": "command: cat version", "version": "1"}))
    assert lab.cli("run", "--git", f"file://{tmp_path}").stdout == "1"
    commit(write(tmp_path, {"version": "2"}))
    assert lab.cli("run", "--git", f"file://{tmp_path}", "--ref", "main").stdout == "2"
    assert lab.cli("run", "--git", f"file://{tmp_path}", "--ref", first[:10]).stdout == "1"
    record = lab.client.jobs(limit=1)[0].manifest().code.git
    assert (record.commit, record.dirty, record.remote) == (first, False, f"file://{tmp_path}")
    assert (
        "no branch, tag or commit 'nope'"
        in lab.cli("submit", "--git", tmp_path, "--ref", "nope", code=2).stderr
    )


@pytest.mark.slow
def test_a_notebook_runs_with_parameters_and_is_kept(lab, tmp_path):
    def cell(source, *tags):
        return {
            "cell_type": "code",
            "source": source,
            "metadata": {"tags": tags},
            "outputs": [],
            "execution_count": None,
        }

    cells = [cell("lr, tag = 1, ''", "parameters"), cell("print(repr(lr * 2), repr(tag))")]
    kernel = {"kernelspec": {"name": "my-own-kernel", "language": "python", "display_name": "Mine"}}
    write(
        tmp_path,
        {
            "study.ipynb": json.dumps(
                {"nbformat": 4, "nbformat_minor": 4, "metadata": kernel, "cells": cells}
            )
        },
    )
    assert (
        "0.002 '007'"
        in lab.cli(
            "run", tmp_path / "study.ipynb", "--param", "lr=1e-3", "--param", "tag=007"
        ).stdout
    )
    kept = json.loads(lab.client.jobs(limit=1)[0].read("results/study.ipynb"))
    assert kept["cells"][-1]["outputs"][0]["text"] == ["0.002 '007'\n"]
