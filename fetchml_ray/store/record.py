"""A job's row in the ledger: its manifest, and what the driver must remember to carry on."""

from fetchml_ray.model.manifest import Attempt, Manifest, Stored
from fetchml_ray.model.states import Reason, State


class Verdict(Stored):
    """The state that the finalizer is to publish."""

    state: State
    reason: Reason | None = None
    message: str | None = None


class Record(Stored):
    manifest: Manifest
    features: list[str] = []
    """What its node must offer."""
    reuse: bool = False
    """Its supervisor may go on to another trial of its sweep."""
    cancel: Reason | None = None
    stop: Reason | None = None
    """Why the running attempt was told to stop."""
    verdict: Verdict | None = None
    slot: tuple[int, int, tuple[int, ...], int] | None = None
    """What the running attempt holds."""
    launch: str | None = None
    """Kept while the attempt runs, so that a later driver can repeat its `start`."""
    collected: int = 0
    """The number of attempts whose results are in the run folder."""
    owed: bool = False
    """The job is final, and a step of its finalization is still to be done again."""
    recollect: bool = False
    """That step is collection, so the node keeps its copy."""

    @property
    def uncollected_attempt(self) -> Attempt | None:
        attempts = self.manifest.attempts
        return attempts[-1] if len(attempts) > self.collected else None

    @property
    def open_attempt(self) -> Attempt | None:
        attempts = self.manifest.attempts
        return attempts[-1] if attempts and attempts[-1].finished_at is None else None
