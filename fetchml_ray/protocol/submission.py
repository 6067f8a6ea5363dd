"""What a client sends to queue jobs."""

from typing import Any

from pydantic import Field, model_validator

from fetchml_ray.model.errors import Invalid
from fetchml_ray.model.manifest import GitRecord
from fetchml_ray.model.spec.fields import Argv, Label, ParamName, ParamValue, Text, Variable
from fetchml_ray.model.spec.job import JobSpec
from fetchml_ray.model.strict import Document, Section
from fetchml_ray.system.units import MB

MAX_JOBS_PER_SUBMISSION = 20_000
MAX_STORED_PER_SUBMISSION = 128 * MB
"""A small request may stand for many jobs with a large entry."""


class Variant(Section):
    """Keys in place of an entry's. None decides where a job can run, or what is built for it."""

    name: Label | None = None
    command: Argv | None = None
    shell: Text | None = None
    params: dict[ParamName, ParamValue] = {}
    spelling: dict[str, Text] = {}
    env: dict[Variable, Text] = {}


VARIANT_KEYS = set(Variant.model_fields)


class Entry(Section):
    spec: JobSpec
    tree: str = Field(pattern=r"^[0-9a-f]{64}$")
    """The captured code, already uploaded."""
    git: GitRecord | None = None
    snapshot: str | None = Field(None, pattern=r"^[0-9a-f]{64}$")
    """The captured data, already uploaded."""
    notices: list[Text] = Field([], max_length=20)
    rerun_of: Label | None = None
    """The job whose packages and image this one must have too."""
    resume: bool = False
    """Whether to start from what that job left."""


class Submission(Document):
    key: Label
    """Sending the same key again returns the same jobs, so a client may always repeat."""
    user: Label
    entries: list[Entry] = Field(max_length=MAX_JOBS_PER_SUBMISSION)
    jobs: list[tuple[int, Variant]] | None = Field(None, max_length=MAX_JOBS_PER_SUBMISSION)
    """In order, each with the position of its entry. Left out, each entry is one job.

    Sharing an entry spares a job most of the cost of being checked.
    """
    secrets: dict[Variable, Text] = Field({}, repr=False)
    gpu_slots_per_gpu: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _entries_exist(self) -> "Submission":
        if any(not 0 <= at < len(self.entries) for at, _ in self.jobs or ()):
            raise Invalid([(("jobs",), "each must name the position of an entry")])
        return self

    def each_job(self) -> list[tuple[int, dict[str, Any]]]:
        if self.jobs is None:
            return [(at, {}) for at in range(len(self.entries))]
        return [
            (at, {key: getattr(variant, key) for key in variant.model_fields_set})
            for at, variant in self.jobs
        ]
