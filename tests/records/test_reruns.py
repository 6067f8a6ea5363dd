"""rerun, diff, verify, rm and gc."""

import json
import shutil
from pathlib import Path

import pytest

from fetchml_ray import NotFound, Refused
from tests.lab import python, write
from tests.projects import serving, wheel

SCRIPT = "import moving, sys; print('v1', open('data/d').read(), sys.argv[1])"


@pytest.mark.slow
def test_a_rerun_has_the_same_code_packages_and_data_when_all_has_moved_on(lab, tmp_path):
    site = write(tmp_path / "site", {"moving/moving-1-py3-none-any.whl": wheel("moving")})
    code = write(tmp_path / "code", {"t.py": SCRIPT, "data/d": "old", "requirements.txt": "moving"})
    with serving(site) as host:
        keys = {"code": code, "snapshot": "data", "environment": {"indexes": [f"http://{host}"]}}
        first = lab.run(["python", "t.py", "{lr}"], params={"lr": 1}, **keys)
        write(site, {"moving/moving-2-py3-none-any.whl": wheel("moving", "2")})
        write(
            code,
            {"t.py": SCRIPT.replace("v1", "v2"), "data/d": "new", "requirements.txt": "moving>=2"},
        )
        later = lab.run(["python", "t.py", "{lr}"], params={"lr": 3}, **keys)
        shutil.rmtree(code)
        assert sum(lab.client.gc(0)["nodes"].values()) > 0
        again = lab.client.get_job(lab.cli("rerun", first.id, "--param", "lr=2").stdout.strip())
        assert lab.succeeded(again).logs() == "moving 1\nv1 old 2\n"
    found = first.diff(later)
    assert (list(found["code"]), list(found["data"])) == (["requirements.txt", "t.py"], ["d"])
    assert (found["packages"], found["params"]) == ({"moving": ["1", "2"]}, {"lr": [1, 3]})
    assert "+moving>=2" in lab.cli("diff", first.id, later.id).stdout
    manifest = again.manifest()
    whole = (manifest.finished_at - manifest.submitted_at).total_seconds()
    assert (
        manifest.phases.queued + manifest.phases.run + manifest.phases.finalized
        == pytest.approx(whole, abs=0.01)
    )
    assert 0 < manifest.phases.prepared < manifest.phases.queued


def test_verify_finds_changed_missing_and_added_files(lab):
    job = lab.run(
        python(
            "import os\nfor n in range(1200): open(f'{os.environ[\"FETCH_ML_RESULTS_DIR\"]}/{n:04}', 'w').write('x')"
        )
    )
    lab.cli("verify", job.id)
    results = write(Path(job.manifest().results_dir), {"1199": "y", "extra": ""})
    (results / "0000").unlink()
    found = json.loads(lab.cli("verify", job.id, "--json", code=1).stdout)["problems"]
    assert found == {"results/0000": "missing", "results/1199": "changed", "results/extra": "added"}


@pytest.mark.slow
def test_rm_and_gc_spare_what_is_in_use(lab, tmp_path):
    code = write(tmp_path / "old", {"only-here": tmp_path.name})
    old = lab.run("true", code=code)
    tree = old.manifest().code.tree
    keys = {
        "environment": {"packages": ["six"]},
        "snapshot": {"source": write(tmp_path / "d", {"f": "kept"}), "at": "d"},
    }
    running = lab.hold('python -c "import six" && cat d/f', **keys)
    waiting = lab.submit("true", after=[old.id, running.id])
    unsent = lab.client.prepare(
        [lab.spec("cat f", code=write(tmp_path / "new", {"f": "uploaded"}))]
    )
    for job, words in ((running, "cancel it first"), (old, "still needed")):
        with pytest.raises(Refused, match=words):
            job.remove()
    lab.cli("gc", "--max-cache-size", "0")
    assert lab.succeeded(lab.release(running)).logs().endswith("kept")
    assert lab.succeeded(*lab.client.send(unsent)).logs() == "uploaded"
    lab.succeeded(waiting)
    lab.cli("rm", old.id)
    assert lab.client.gc()["content"] > 0
    assert not (lab.home.content / tree[:2] / tree).exists()
    assert not (lab.home.runs / old.id).exists()
    with pytest.raises(NotFound):
        old.manifest()
