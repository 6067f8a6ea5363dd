"""The requests that the driver's HTTP server takes, and its answers."""

from datetime import datetime
from typing import Any, Literal, TypeVar

from pydantic import AwareDatetime, Base64Bytes, BaseModel, ConfigDict, Field, field_validator

from fetchml_ray.model.caller import Caller
from fetchml_ray.model.manifest import Code, Granted, Manifest
from fetchml_ray.model.spec.command import Param
from fetchml_ray.model.spec.fields import Label, Text, Variable, Word
from fetchml_ray.model.spec.job import MAX_PRIORITY, MAX_TAGS, MAX_TIMEOUT_S
from fetchml_ray.model.states import NodeState, Reason, State
from fetchml_ray.model.strict import Document, Duration, Section, Size
from fetchml_ray.protocol.facts import Finding
from fetchml_ray.protocol.submission import MAX_JOBS_PER_SUBMISSION, Submission

# Requests


class LongPoll(Document):
    timeout: float = Field(0, ge=0, le=60)


class Watch(LongPoll):
    """What the client has seen so far."""

    log_bytes: int = Field(0, ge=0)
    build_bytes: int = Field(0, ge=0)
    mark: str = ""
    rank: int | None = Field(None, ge=0, description="Whose log `log_bytes` is about.")


class CertificateRequest(Document):
    request: str = Field(description="In PEM, for the machine's one IP address.")
    earlier: str | None = Field(None, description="The certificate that it got last time.")


class Wait(LongPoll):
    ids: list[Label] = Field(max_length=MAX_JOBS_PER_SUBMISSION)


class JobSelection(Document):
    ids: list[Label] = Field(max_length=MAX_JOBS_PER_SUBMISSION)
    user: Label
    force: bool = False


class Listing(Document):
    state: list[State] = Field([], description="Several may be joined by commas.")
    queue: Label | None = None
    user: Label | None = None
    sweep: Label | None = None
    before: Label | None = None
    limit: int = Field(100, ge=1, le=1000)

    @field_validator("state", mode="before")
    @classmethod
    def _split(cls, given: list[str]) -> list[str]:
        return [word for text in given for word in text.split(",")]


class QueueFilter(Document):
    queue: Label | None = None
    user: Label | None = None
    limit: int = Field(100, ge=0, le=1000, description="Of the waiting jobs.")


class Search(Document):
    state: list[State] = []
    queue: Label | None = None
    user: Label | None = None
    sweep: Label | None = None
    tags: list[Label] = Field([], max_length=MAX_TAGS, description="A job must have them all.")
    name: Label | None = Field(None, description="A name, or a pattern like `resnet*`.")
    since: AwareDatetime | None = Field(None, description="Of its submission.")
    where: str | None = Field(None, description="Like `params.lr < 0.01 and metrics.loss < 1`.")
    sort: list[Label] = Field([], max_length=8, description="Fields. `-` before one makes it fall.")
    limit: int | None = Field(None, ge=1, le=2**31)


class Ids(Document):
    ids: list[Label] = Field(max_length=1000)


class Update(JobSelection):
    """What is left out stays as it is."""

    priority: int | None = Field(None, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    queue: Label | None = None
    timeout: Duration | None = Field(None, gt=0, le=MAX_TIMEOUT_S, description="Null lifts it.")
    tag: list[Label] = Field([], max_length=MAX_TAGS)
    untag: list[Label] = Field([], max_length=MAX_TAGS)
    hold: bool | None = None

    @property
    def changes_timeout(self) -> bool:
        return "timeout" in self.model_fields_set


class Since(Document):
    since: AwareDatetime


class LogRange(Document):
    stream: Literal["job", "build"] = "job"
    offset: int = Field(0, description="Below zero, it counts from the end.")
    end: int | None = Field(None, ge=0)
    rank: int | None = Field(None, ge=0, description="Only this task's output, unmarked.")


class FilePath(Document):
    path: str
    quoted: bool = Field(False, description="`path` is percent-encoded once more, as bytes.")
    offset: int = Field(0, ge=0, le=2**62)
    modified_ns: int | None = Field(None, description="With an offset, the version to go on with.")


class History(Document):
    name: Label | None = None
    points: int = Field(1000, ge=1, le=100_000)


class Rerun(Document):
    resume: bool = Field(False, description="Start from the files that the job left.")


class OtherJob(Document):
    other: Label


class Digests(Document):
    digests: list[str] = Field(min_length=1, description="The last is that of the tree.")


class Collect(Document):
    max_cache_size: Size | None = None
    dry_run: bool = Field(False, description="Only list the jobs that the setting `keep` lets go.")


class Drain(Document):
    node: Label | None = None
    undo: bool = False


class NodeRequest(Document):
    node: Label
    force: bool = Field(False, description="For removal: give up the results that it owes.")


class Close(Document):
    force: bool = False


class Reopen(Document):
    trials: int | None = Field(None, description="The new total, so that a repeat adds nothing.")
    secrets: dict[Variable, Text] = Field({}, repr=False)


class Owner(Document):
    user: Label


class Stacks(Owner):
    force: bool = False
    rank: int | None = Field(None, ge=0)


class TerminalSize(Section):
    rows: int = Field(ge=0, lt=2**16)
    columns: int = Field(ge=0, lt=2**16)
    name: Label = "xterm"


class OpenSession(Owner):
    session: Word = Field(description="A new name, so that a repeat starts nothing more.")
    rank: int = Field(0, ge=0)
    force: bool = False
    argv: list[Text] = Field([], max_length=10_000, description="Left out, a shell.")
    port: int | None = Field(None, ge=1, lt=2**16, description="In place of a command.")
    terminal: TerminalSize | None = None


class InSession(Document):
    session: Word
    attempt: int = Field(ge=1)
    rank: int = Field(0, ge=0)


class FeedSession(InSession):
    offset: int = Field(ge=0, description="How many bytes came before these.")
    data: Base64Bytes = Field(b"", repr=False)
    last: bool = False
    terminal: TerminalSize | None = None


class ReadSession(InSession):
    offset: int = Field(ge=0, description="How many chunks have been read.")
    timeout: float = Field(0, ge=0, le=30)


class CloseSession(InSession):
    leaving: bool = Field(False, description="An interactive job is to end.")


class StartWorkspace(Document):
    name: Word
    submission: Submission


class ChangeWorkspace(Owner):
    name: Label
    action: Literal["stop", "trash", "purge", "restore"]


class UserName(Document):
    name: Label


class NewUser(UserName):
    admin: bool = False


class AuditFilter(Since):
    user: Label | None = None
    limit: int = Field(100, ge=1, le=10_000)


class TicketFor(Document):
    user: Label = Field("admin", description="With the home's token, whose name the pages use.")


class Redeem(Document):
    ticket: Label = Field(repr=False)


# Answers

A = TypeVar("A", bound="Answer")
N = TypeVar("N", bound="_Named")


class Answer(BaseModel):
    """A later version may add fields."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    @classmethod
    def of(cls: type[A], manifest: Manifest, **own: Any) -> A:
        """Takes from the manifest the fields that are not given."""
        return cls(
            **{name: getattr(manifest, name) for name in cls.model_fields if name not in own}, **own
        )


class Error(Answer):
    error: str


class Done(Answer):
    pass


class _Named(Answer):
    id: str
    name: str
    state: State
    message: str | None
    user: str
    submitted_at: datetime
    finished_at: datetime | None
    private: bool = False

    def seen_by(self: N, caller: Caller) -> N:
        """Of another's private job, a member sees what it takes of the cluster and no more."""
        if caller.may_read(self.user, self.private):
            return self
        # Any other message may quote its log, its build or its image.
        is_about_the_queue = self.state is State.QUEUED and (self.message or "").startswith(
            ("waiting", "held")
        )
        message = self.message if is_about_the_queue else None
        blank: dict[str, Any] = {
            "name": "",
            "message": message,
            "params": {},
            "metrics": {},
            "tags": [],
        }
        return self.model_copy(update={k: v for k, v in blank.items() if hasattr(self, k)})


class JobSummary(_Named):
    reason: Reason | None
    exit_code: int | None
    queue: str
    priority: int
    sweep: str | None
    trial: int | None
    params: dict[str, Param]
    metrics: dict[str, float | None]
    resources: Granted
    started_at: datetime | None
    tags: list[str] = []
    held: bool = False
    estimated_start: datetime | None = None


class Found(Answer):
    ids: list[str]
    fields: list[str]
    """The parameters and metrics that the search names."""
    unknown: list[str]
    """Those of them that no job has."""


class HeldSlot(Answer):
    node: str
    cards: list[int]
    """Positions among that node's `gpus` in the status."""
    share: float
    """Of each card."""


class RunningJob(Answer):
    id: str
    slots: list[HeldSlot]
    """Empty while its results are collected."""


class WaitingJob(Answer):
    id: str
    place: int | None
    """In its queue, from 1. A job that is held, or waits for another, has none."""


class Lineup(Answer):
    running: list[RunningJob]
    waiting: list[WaitingJob]
    waiting_total: int


class Curve(Answer):
    points: list[tuple[int, float | None]]
    total: int
    """How many were reported. If that is more than `points` has, it was thinned."""


class Opened(Answer):
    attempt: int


class Fed(Answer):
    offset: int
    """How much of its input it has taken."""


class SessionOutput(Answer):
    chunks: list[tuple[int, str]]
    """In base64, each with 1 for standard output or 2 for standard error."""
    exit_code: int | None


class Updated(Answer):
    changed: list[str]
    notes: list[str]


class Account(Answer):
    name: str
    jobs: int
    gpu_hours: float
    cpu_hours: float
    gpu_percent: float | None
    """How busy the GPUs were on average, where that was measured."""


class Accounts(Answer):
    since: datetime
    users: list[Account]
    queues: list[Account]
    tags: list[Account]


class JobUsage(JobSummary):
    """What one task of a job uses."""

    rank: int = 0
    node: str
    usage: dict[str, int | float]


class News(Answer):
    state: State
    message: str | None
    notices: list[str]
    attempts: list[str | None]
    node_unreachable: bool = False
    mark: str
    log_bytes: int
    build_bytes: int


class Verified(Answer):
    files: int
    problems: dict[str, str]


class Difference(Answer):
    """Each section but `patches` maps a name to its two values."""

    code: dict[str, list[str | None]]
    patches: dict[str, str]
    packages: dict[str, tuple[Any, Any]]
    params: dict[str, tuple[Any, Any]]
    data: dict[str, list[str | None]]
    settings: dict[str, tuple[Any, Any]]


class Plan(Answer):
    name: str
    queue: str
    resources: Granted
    code: Code
    notices: list[str]
    environment: dict[str, str | None]
    node: str
    gpus: float
    launch: dict[str, Any]


class Expired(Answer):
    """A job or sweep that the setting `keep` lets go."""

    id: str
    name: str
    bytes: int
    why: str


class Moved(Answer):
    """How far the move to the setting `storage` has come."""

    storage: str | None
    done: int
    total: int
    finished: bool
    problems: dict[str, str] = Field({}, description="Why a job, or some content, was not moved.")


class Freed(Answer):
    """In bytes."""

    content: int = 0
    nodes: dict[str, int] = {}
    problems: dict[str, str] = Field({}, description="Why a node's caches could not be trimmed.")
    removed: list[Expired] = []
    damaged: list[str] = Field([], description="Lists of files that were damaged, by hash.")


class Limits(Answer):
    max_code_size: int
    max_snapshot_size: int


class Drained(Answer):
    node: str | None


class NodeChanged(Answer):
    node: str
    jobs: list[str]
    """Those that no longer wait for it."""


class Closed(Answer):
    queued: int
    unreachable: list[str] = []
    """Jobs whose nodes could not be told to stop them."""


class SweepSummary(_Named):
    total: int


class TrialSummary(Answer):
    trial: int
    id: str
    state: State
    reason: Reason | None
    message: str | None
    params: dict[str, Param] | None
    metrics: dict[str, float | None] | None
    started_at: str | None
    finished_at: str | None


class SweepView(SweepSummary):
    notices: list[str]
    tracking: dict[str, Any]
    code: Code
    format_version: int
    options: dict[str, Any]
    secrets: list[str]
    ended: int
    best: str | None
    trials: list[TrialSummary]


class Me(Answer):
    user: str | None
    admin: bool
    account: bool
    """False for the home's token, and for those that stem from it."""


class User(Answer):
    name: str
    admin: bool
    added_at: datetime
    token_at: datetime


class NewToken(Answer):
    token: str
    notes: list[str]


class Ticket(Answer):
    ticket: str


class Change(Answer):
    at: datetime
    user: str | None
    token: str
    """`home`, `account`, `browser` or `job`."""
    action: str
    detail: str


class Workspace(Answer):
    name: str
    state: str
    job: str
    url: str | None
    token: str | None = None
    """Jupyter's own, while it runs. Without a `url` it is reached through the driver."""


class QueueStatus(Answer):
    name: str
    default: bool
    max_running: int | None
    max_gpus: float | None
    priority: int
    per_user: dict[str, int | float | None]
    running: int
    gpus: float
    waiting: int


class GpuStatus(Answer):
    index: int
    vendor: str
    model: str
    ray_id: str
    found_by: str
    uuid: str | None
    memory: int | None
    devices: list[str]
    logical: bool
    free: float
    occupied: bool
    problem: str | None = None
    """Why it is out of service."""


class NodeStatus(Answer):
    name: str
    state: NodeState
    problem: str | None
    node_id: str
    hostname: str
    head: bool
    work_dir: str
    drained: bool
    running: int
    cpus: float
    cpus_free: float
    memory: int
    memory_free: int
    disk_free: int | None = None
    gpus: list[GpuStatus]
    gpus_found_by: str
    podman: str | None
    docker: str | None
    podman_problem: str | None


class Examined(Answer):
    findings: dict[str, list[Finding]]
    """By node."""


class Admitted(Answer):
    ray_address: str
    certificate: str
    ray_token: str | None = Field(repr=False)
    site_certificates: bool
    """Ray uses the site's own, so the machine must bring one."""


class TlsStatus(Answer):
    pin: str
    authority: str
    """The certificate that the pin names, in PEM."""
    expires: datetime
    """Of the driver's certificate, which it renews."""
    site_expires: datetime | None
    ray: bool
    """Whether Ray's own traffic is encrypted."""


class Status(Answer):
    running: bool = True
    version: str
    home: str
    driver_pid: int
    ray_address: str
    dashboard_url: str | None
    ray_token_file: str | None
    ray_version: str
    jobs: dict[str, int]
    queues: list[QueueStatus]
    nodes: list[NodeStatus]
    problems: list[str]
    warnings: list[str] = []
    storage: str | None = None
    mlflow_locked: bool = False
    """The shared MLflow server answers only through the driver's login."""
    tls: TlsStatus | None = None
