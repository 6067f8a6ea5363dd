"""Unmodified scripts of real frameworks, as jobs on a real cluster, with no setting for metrics."""

import os
from pathlib import Path

import pytest

from tests import needs
from tests.lab import python
from tests.metrics import programs
from tests.metrics.reading import only

pytestmark = pytest.mark.training

FRAMEWORKS = os.environ.get("FETCH_ML_TEST_TORCH")


@pytest.mark.parametrize(("name", "attempts"), [("TRAINER", 2), ("LIGHTNING", 1), ("WANDB", 1)])
def test_a_jobs_history_is_what_its_framework_logged(lab, name, attempts):
    needs.need(FRAMEWORKS, "PyTorch", "make training")
    variables = programs.OFFLINE | ({} if name == "WANDB" else {"PYTHONPATH": FRAMEWORKS})
    job = lab.run(python(getattr(programs, name)), runtime="process", env=variables, retries=1)
    manifest = job.manifest()
    expected = programs.told(Path(manifest.run_dir, "workspace/told.json"))
    assert only(job.history(), expected) == expected
    assert only(manifest.metrics, expected) == {name: expected[name][-1][1] for name in expected}
    assert len(manifest.attempts) == attempts
    assert not [notice for notice in manifest.notices if "metric" in notice]
