"""What a client sends to queue jobs."""

from pydantic import Field, model_validator

from fetchml_ray.model.fields import Label, ParamName, ParamValue, Text, Variable
from fetchml_ray.model.manifest import GitRecord
from fetchml_ray.model.spec import JobSpec
from fetchml_ray.model.strict import Document, Section

MAX_JOBS_PER_SUBMISSION = 20_000


class Variant(Section):
    params: dict[ParamName, ParamValue]
    spelling: dict[str, Text]


class Entry(Section):
    spec: JobSpec
    tree: str = Field(pattern=r"^[0-9a-f]{64}$")
    """The captured code, already uploaded."""
    git: GitRecord | None = None
    snapshot: str | None = Field(None, pattern=r"^[0-9a-f]{64}$")
    """The captured data, already uploaded."""
    variants: list[Variant] = Field([], max_length=MAX_JOBS_PER_SUBMISSION)
    """Further jobs that differ only in their parameters' values. They are far cheaper to take in."""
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
    secrets: dict[Variable, Text] = Field({}, repr=False)
    gpu_slots_per_gpu: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _within_limits(self) -> "Submission":
        if sum(1 + len(entry.variants) for entry in self.entries) > MAX_JOBS_PER_SUBMISSION:
            raise ValueError(f"one submission takes at most {MAX_JOBS_PER_SUBMISSION} jobs")
        if any(v.params.keys() != e.spec.params.keys() for e in self.entries for v in e.variants):
            raise ValueError("a variant must have the parameters of its entry")
        return self
