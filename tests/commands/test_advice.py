"""What a new user is told after the commonest slips."""

import sys
from dataclasses import replace

import pytest

from fetchml_ray.agent.probe import remedies
from fetchml_ray.agent.probe.machine import probe
from fetchml_ray.cli.main import main
from fetchml_ray.model.settings import Hardware
from fetchml_ray.protocol.work_folder import WorkFolder


@pytest.mark.parametrize(
    ("line", "code", "is_told"),
    [
        ("run python3 train.py", 125, True),
        ("submit train.py --lr 0.1", 2, True),
        ("exec 34f5 ls -l", 125, True),
        ("submit --gpu 1 -- python3 train.py", 2, False),
        ("submit --gpu 1", 2, False),
    ],
)
def test_a_command_without_its_dashes_is_told_of_them(monkeypatch, capsys, line, code, is_told):
    monkeypatch.setattr(sys, "argv", ["fetchml", *line.split()])
    with pytest.raises(SystemExit) as ended:
        main()
    assert (ended.value.code, "after `--`" in capsys.readouterr().err) == (code, is_told)


def test_a_closed_tun_device_is_not_blamed_on_missing_packages(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    problem = 'slirp4netns failed: "open(\\"/dev/net/tun\\"): Permission denied"'
    facts = replace(probe(WorkFolder(tmp_path, "test"), Hardware()), podman_problem=problem)
    assert "chmod 666 /dev/net/tun" in remedies.for_podman(facts)
