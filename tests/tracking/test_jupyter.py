"""A real JupyterLab in the sandbox, and the life of its workspace."""

import json

import httpx
import pytest

from tests.lab import write

pytestmark = pytest.mark.slow


def test_a_workspace_lasts_through_stop_trash_and_restore(lab, podman, tmp_path):
    def start(*arguments):
        address, _, token = (
            lab.cli("jupyter", "start", "study", *arguments).stdout.strip().partition("/lab?token=")
        )
        assert httpx.get(f"{address}/api/contents", trust_env=False).status_code == 403
        assert token.encode() not in lab.client.jobs(limit=1)[0].logs().encode()
        return httpx.Client(
            base_url=f"{address}/api",
            headers={"Authorization": f"token {token}"},
            trust_env=False,
            timeout=60,
        )

    def states():
        return [each["state"] for each in json.loads(lab.cli("jupyter", "ls", "--json").stdout)]

    with start(write(tmp_path, {"train.py": "code"}), "--gpus", 0.5) as jupyter:
        assert jupyter.put(
            "/contents/notes.txt", json={"type": "file", "format": "text", "content": "kept"}
        ).is_success
        assert jupyter.post("/kernels").is_success
    first = lab.client.jobs(limit=1)[0]
    assert (first.manifest().runtime, first.manifest().attempts[0].gpus[0].share) == ("podman", 0.5)
    lab.cli("jupyter", "rm", "study")
    assert states() == ["in the trash"]
    assert "in the trash" in lab.cli("jupyter", "start", "study", code=2).stderr
    assert "workspace" in lab.cli("rm", first.id, code=2).stderr
    lab.cli("jupyter", "restore", "study")
    with start() as jupyter:
        assert [
            jupyter.get(f"/contents/{name}").json()["content"] for name in ("notes.txt", "train.py")
        ] == ["kept", "code"]
    lab.cli("jupyter", "stop", "study")
    assert states() == ["stopped"]
    lab.cli("jupyter", "rm", "study", "--purge")
    assert states() == []
    assert not (lab.home.runs / first.id).exists()


FROM_A_NOTEBOOK = """
import fetchml_ray as fm
client = fm.connect()
sweep = client.sweep(fm.JobSpec(command=["echo", "{x}"]), {"x": [1, 2]})
print(sweep.wait(120), sweep.jobs()[1].logs())
try:
    sweep.jobs()[0].remove()
except fm.Refused as error:
    print(error)
"""


def test_a_notebook_starts_sweeps_and_a_hidden_edit_is_named(lab, podman, tmp_path):
    project = write(tmp_path, {"train.py": "first", "requirements.txt": "six\n"})
    lab.cli("jupyter", "start", "own", project)
    assert "already running" in lab.cli("jupyter", "start", "own", "--gpus", 1).stderr
    job = lab.client.jobs(limit=1)[0]
    done = job.exec(["python", "-c", FROM_A_NOTEBOOK])
    assert done.stdout.startswith(b"succeeded 2\n\na job's token may only"), done.stderr
    token = job.exec(["printenv", "FETCH_ML_TOKEN"]).stdout.decode().strip()
    url = lab.home.endpoint().address + "/v1/jobs"
    as_job = {"url": url, "headers": {"Authorization": f"Bearer {token}"}, "trust_env": False}
    assert httpx.get(**as_job).is_success
    job.exec(["sh", "-c", "echo inside > train.py"])
    lab.cli("jupyter", "stop", "own")
    assert httpx.get(**as_job).status_code == 401
    write(project, {"train.py": "outside"})
    assert "train.py changed both" in lab.cli("jupyter", "start", "own", project).stderr
    lab.cli("jupyter", "stop", "own")
    lab.cli("jupyter", "rm", "own", "--purge")
