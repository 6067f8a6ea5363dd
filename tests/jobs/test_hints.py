"""A failure whose cause can be seen names it, and its fix (P10, P11)."""

import pytest

from tests.lab import python, write

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 1234\n"


@pytest.mark.parametrize(
    ("files", "command", "words"),
    [
        ({".gitignore": "*.txt", "input.txt": "x"}, python("open('input.txt')"), "`!/input.txt`"),
        ({".gitignore": "data/", "data/a.bin": "x"}, python("open('data/a.bin')"), "`!/data/`"),
        ({"model.pt": POINTER}, python("raise SystemExit('bad magic')"), "git lfs pull"),
        ({"run.sh": b"#!/bin/sh\r\necho\r\n"}, ["./run.sh"], "Windows line endings"),
        ({"run.sh": b"set -e\r\nexit 3\r\n"}, ["sh", "run.sh"], "Windows line endings"),
        ({}, python("import cv2"), "--with opencv-python-headless"),
        ({"src/own/a.py": ""}, python("import own"), "PYTHONPATH=src"),
        ({"train.py": ""}, ["train.py"], "write ./train.py"),
        ({}, ["no-such-tool"], "add the package that has it"),
    ],
)
def test_the_message_names_the_cause_and_the_fix(lab, tmp_path, files, command, words):
    for script in write(tmp_path, files).glob("*.sh"):
        script.chmod(0o755)
    manifest = lab.submit(command, code=tmp_path).wait(120)
    assert manifest.state == "failed"
    assert words in manifest.message


def test_submit_names_what_stays_behind_and_an_unrelated_failure_does_not(lab, tmp_path):
    write(tmp_path, {".gitignore": "*.txt\n*.pyc", "input.txt": "x", "__pycache__/a.pyc": "x"})
    job = lab.submit("exit 3", code=tmp_path)
    (notice,) = [each for each in job.manifest().notices if "not captured" in each]
    assert "input.txt" in notice
    assert "pyc" not in notice
    assert "input.txt" not in job.wait(120).message
