"""The install for a laptop, which has neither Ray nor MLflow."""

import shutil
import subprocess
import sys

import pytest
import tomli

from tests.lab import BIN, ROOT, Lab, write
from tests.projects import commit, copy_of_package


def test_it_asks_for_the_same_versions_as_the_whole_package():
    client, whole = (
        tomli.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT / "client", ROOT)
    )
    assert set(client["dependencies"]) < set(whole["dependencies"])
    assert client["optional-dependencies"].items() < whole["optional-dependencies"].items()


@pytest.mark.slow
def test_from_a_git_url_it_runs_a_job_on_a_cluster_and_says_what_needs_more(lab, tmp_path):
    source, venv = copy_of_package(tmp_path / "source"), tmp_path / "venv"
    shutil.copytree(ROOT / "client", source / "client")
    commit(source)
    subprocess.run([BIN / "uv", "venv", "-q", "--python", sys.executable, venv], check=True)
    wanted = f"fetchml-ray-client @ git+file://{source}#subdirectory=client"
    installing = [
        BIN / "uv",
        "pip",
        "install",
        "-q",
        "--python",
        venv,
        "-c",
        ROOT / "constraints.txt",
    ]
    subprocess.run([*installing, wanted], check=True)
    assert [
        name for name in ("ray", "mlflow") if any(venv.glob(f"lib/*/site-packages/{name}"))
    ] == []

    laptop = Lab(tmp_path / "laptop")
    laptop.program = venv / "bin/fetchml"
    for command in (["up"], ["submit", "--", "true"], ["doctor"], ["service", "install"]):
        assert "only the client is installed" in laptop.cli(*command, code=2).stderr
    laptop.cli("login", lab.home.endpoint().address, variables={"FETCH_ML_TOKEN": lab.home.token})
    project = write(tmp_path / "project", {"train.py": "print('loss: 1')"})
    job = project, "--pattern", r"loss=loss: (\S+)", "--", "python3", "train.py"
    assert laptop.cli("run", *job).stdout == "loss: 1\n"
    id = lab.client.jobs(limit=1)[0].id
    assert id in laptop.cli("ls", "--where", "metrics.loss = 1").stdout
    for command in (
        ["submit", "--dry-run", *job],
        ["sweep", "--dry-run", "--grid", "x=1,2", "--", "echo", "{x}"],
        ["show", id],
        ["get", id, tmp_path / "got"],
        ["ui", "--no-browser"],
        ["status"],
        ["sbatch", "--wrap", "true"],
    ):
        laptop.cli(*command)
