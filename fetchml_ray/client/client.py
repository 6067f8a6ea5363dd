"""The Python entry point."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fetchml_ray.client.connection import Connection, remote_login
from fetchml_ray.client.job import Job, as_completed
from fetchml_ray.client.launcher import launch
from fetchml_ray.client.listing import list_jobs
from fetchml_ray.client.outbox import Outbox, Progress
from fetchml_ray.model.errors import Refused, Unreachable
from fetchml_ray.model.home import Home
from fetchml_ray.model.spec import JobSpec


def connect(
    address: str | None = None, token: str = "", *, progress: Progress = lambda _: None
) -> "Client":
    """Uses the given driver, else FETCH_ML_ADDRESS or a login, else this home's, started if need be."""
    home = Home.current()
    connection = Connection(home, (address, token) if address else remote_login(home))
    endpoint = home.endpoint()
    if not connection.remote and not (endpoint and endpoint.driver.find() and connection.is_up()):
        progress("starting the cluster; it stays up until `fetchml down`")
        launch(home, "up")
    connection.get("limits")
    return Client(connection, progress)


class Client:
    def __init__(self, connection: Connection, progress: Progress = lambda _: None) -> None:
        self.connection, self._progress = connection, progress

    def submit(self, spec: JobSpec, *, key: str | None = None) -> Job:
        """Queues one job. Submitting again with the same `key` returns the same job."""
        return self.submit_many([spec], key=key)[0]

    def submit_many(self, specs: Iterable[JobSpec], *, key: str | None = None) -> list[Job]:
        """Queues all of them in one transaction, or none."""
        return self.send(self.prepare(specs, key))

    def rerun(self, id: str, *, resume: bool = False, **overrides: Any) -> Job:
        """Queues a job with the same code, packages, image and data. Overrides merge into its keys."""
        return self.send(self.prepare_rerun(id, resume, overrides))[0]

    def build(
        self, spec: JobSpec, output: Callable[[str], object] = lambda _: None
    ) -> list[dict[str, Any]]:
        """Makes the job's environment or image on each node that could run it, and runs nothing."""
        for line in self.connection.lines(
            "builds", **self.prepare([spec.model_copy(update={"secrets": []})])
        ):
            if "built" in line:
                return list(line["built"])
            if "error" in line:
                raise Refused(line["error"])
            output(line["output"])
        raise Unreachable("the driver stopped during the build; try again")

    def gc(self, max_cache_size: int | str | None = None) -> dict[str, Any]:
        """Frees what no kept job needs. Returns the bytes freed."""
        return dict(self.connection.post("gc", max_cache_size=max_cache_size))

    def get_job(self, id: str) -> Job:
        return Job(self.connection, Job(self.connection, id).manifest().id)

    def jobs_of(self, id: str) -> list[Job]:
        """The job with this id, or the trials of the sweep with it."""
        return [self.get_job(id)]

    def jobs(
        self,
        state: str | Iterable[str] = (),
        queue: str | None = None,
        user: str | None = None,
        limit: int | None = None,
    ) -> list[Job]:
        """Newest first."""
        states = [state] if isinstance(state, str) else state
        found = list_jobs(self.connection, states, limit, queue=queue, user=user)
        return [Job(self.connection, each["id"]) for each in found]

    def as_completed(self, jobs: Iterable[Job], timeout: float | None = None) -> Iterator[Job]:
        return as_completed(jobs, timeout)

    def status(self) -> dict[str, Any]:
        return dict(self.connection.get("status"))

    def prepare(self, specs: Iterable[JobSpec], key: str | None = None) -> dict[str, Any]:
        """Captures and uploads. Nothing is queued until the result is given to `send`."""
        outbox = self._outbox()
        for spec in specs:
            outbox.add(spec)
        outbox.upload(self.connection)
        return outbox.submission(key)

    def prepare_rerun(self, id: str, resume: bool, overrides: dict[str, Any]) -> dict[str, Any]:
        old, outbox = Job(self.connection, id).manifest(), self._outbox()
        spec = old.job_spec().changed(**{"after": [], **overrides})
        stored = {"tree": old.code.tree, "rerun_of": old.id, "resume": resume}
        if "code" in overrides:
            del stored["tree"]
        if old.snapshot and old.snapshot.id and "snapshot" not in overrides:
            stored["snapshot"] = old.snapshot.id
        outbox.add(spec, None, **stored)
        outbox.upload(self.connection)
        return outbox.submission()

    def send(self, submission: dict[str, Any]) -> list[Job]:
        return [Job(self.connection, id) for id in self.connection.post("jobs", **submission)]

    def _outbox(self) -> Outbox:
        return Outbox(self.connection.home, self.connection.get("limits"), self._progress)
