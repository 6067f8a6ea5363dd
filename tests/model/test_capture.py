"""What of a project folder is captured."""

import os
import subprocess

import pytest

from fetchml_ray import Refused
from fetchml_ray.content.capture import capture
from fetchml_ray.system.units import MB
from tests.lab import write


def captured(folder):
    return sorted(path for path, _ in capture(folder, MB).tree.files())


@pytest.mark.parametrize("with_git", [False, True])
def test_environments_secrets_and_ignored_data_stay_behind(tmp_path, with_git):
    left_out = [
        ".venv/lib/x.py",
        "env/pyvenv.cfg",
        ".env",
        "data/big.csv",
        "a.ckpt",
        "sub/local.txt",
        "notes/n",
    ]
    kept = {
        ".fetchmlignore": "notes/\n!best.ckpt\n",
        ".gitignore": "\ufeffdata/\r\n*.ckpt\r\n",
        "best.ckpt": "",
        "sub/.gitignore": "local.txt",
        "train.py": "",
    }
    write(tmp_path, {**kept, **dict.fromkeys(left_out, "x")})
    if with_git:
        subprocess.run(["git", "init", "-q", tmp_path], check=True)
    assert captured(tmp_path) == sorted(kept)


def test_a_folder_past_the_limit_is_refused_naming_its_largest_files(tmp_path):
    write(tmp_path, {"train.py": "x", "weights/large.bin": bytes(2 * MB)})
    with pytest.raises(Refused, match=r"(?s)2 MB  weights/large\.bin.*\.fetchmlignore"):
        capture(tmp_path, MB)


def test_the_id_follows_content_alone(tmp_path):
    first, second = (write(tmp_path / name, {"a": "1", "d/b": "2"}) for name in "xy")
    os.mkfifo(second / "pipe")
    assert capture(first, MB).tree.id == capture(second, MB).tree.id
    (second / "a").chmod(0o755)
    assert capture(first, MB).tree.id != capture(second, MB).tree.id


def test_a_link_that_leads_outside_is_pointed_out(tmp_path):
    project = write(tmp_path / "project", {})
    (project / "data").symlink_to(write(tmp_path / "data", {"big": "x"}))
    found = capture(project, MB)
    assert found.tree.file_count == 0
    assert "'data' links outside" in found.notices[0]


def test_many_links_that_lead_outside_are_all_counted(tmp_path):
    project = write(tmp_path / "project", {})
    for number in range(20):
        (project / f"data{number}").symlink_to(tmp_path)
    *named, rest = capture(project, MB).notices
    assert len(named) == 4 and rest.count("data") == 4 and rest.endswith("and 12 more")
