"""Where and how a run is cut, and taking a run through its operations to do that."""

import itertools
import signal
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.frameworks.operations import Operation
from tests.frameworks.saves import files_in, saves_among

WAYS = ("kill", "term", "exception", "loss")
SYNCS = ("never", "between", "at")
"""No sync before the cut, one between any two saves, or those and one at the cut."""
CUT_SAVES = (1, 2)


class Cut(NamedTuple):
    program: str
    save: int
    rank: int
    index: int
    """It comes before this operation of the rank's save. One past the last is just after the save."""
    way: str
    syncs: str

    def __str__(self):
        return "/".join(map(str, self))

    @classmethod
    def parse(cls, text):
        program, save, rank, index, way, syncs = text.split("/")
        return cls(program, int(save), int(rank), int(index), way, syncs)


def points_in(operations):
    """Returns (save, rank, index) for each place to cut. A run of writes to one file has three."""
    saves, step = {}, Counter()
    for operation in operations:
        if operation.kind == "step":
            step[operation.rank] = int(operation.subject)
        elif step[operation.rank] in CUT_SAVES:
            saves.setdefault((step[operation.rank], operation.rank), []).append(operation)
    points = []
    for key, own in sorted(saves.items()):
        for _, repeats in itertools.groupby(range(len(own)), own.__getitem__):
            indexes = list(repeats)
            chosen = {indexes[0], indexes[len(indexes) // 2], indexes[-1]}
            points += [(*key, index) for index in sorted(chosen)]
        points.append((*key, len(own)))
    return points


def cuts_of(program, operations, every_sync):
    """Returns each point in each way. Unless `every_sync`, a point's syncs are taken in turn.

    The loss of the node always comes both with and without a sync at the cut.
    """
    cuts = []
    for number, (save, rank, index) in enumerate(points_in(operations)):
        for turn, way in enumerate(WAYS, number):
            # Nothing is there to sync before the first save, or to resume from after an unsynced loss.
            choices = SYNCS[1:] if save == 1 or way == "loss" else SYNCS
            if way != "loss" and not every_sync:
                choices = [choices[turn % len(choices)]]
            cuts += [Cut(program.name, save, rank, index, way, syncs) for syncs in choices]
    return cuts


@dataclass
class Observed:
    """What one attempt really did."""

    resumed: int | None = None
    """The step that it went on from, if it got as far as training."""
    step: int = 0
    weights: set[str] = field(default_factory=set)
    cut_at: Operation | None = None
    reached: list = field(default_factory=list)
    """The saves that were on its nodes at a sync, or at its end on the nodes that were left."""
    written_by: dict[str, int] = field(default_factory=dict)
    """By a save's fingerprint, a step by whose end it was there."""


class Surroundings:
    """What happens around a run. These do nothing, as for a script that runs on its own."""

    def __init__(self, run):
        self.run = run

    async def train(self):
        """Lets a step's time pass, with no sync."""

    async def sync(self):
        """Returns once a sync has seen the files as they are now."""

    async def preempt(self):
        for rank in range(len(self.run.folders)):
            self.run.signal(rank, signal.SIGTERM)

    async def lose(self, rank):
        """Returns once the rank's node is lost, and the other ranks are told to stop."""
        self.run.signal(rank, signal.SIGKILL)
        await self.preempt()

    async def after(self, operation, is_done):
        """Hears of each operation once it is done or prevented."""


async def conduct(program, run, surroundings, cut=None):
    """Takes the run to its end, and cuts it on the way."""
    observed, ranks = Observed(), range(program.nodes)
    steps, index = Counter(), 0
    synced = last = [{} for _ in ranks]

    def look():
        files = [files_in(folder) for folder in run.folders]
        for save in saves_among(program, files):
            observed.written_by.setdefault(save.fingerprint, observed.step)
        return files

    async def sync():
        files = look()
        await surroundings.sync()
        observed.reached += saves_among(program, files)
        return files

    while operation := run.next():
        is_step, is_ahead = operation.kind == "step", cut and not observed.cut_at
        is_due = False
        if is_ahead and (operation.rank, steps[operation.rank]) == (cut.rank, cut.save):
            is_due, index = is_step or index == cut.index, index + 1

        if is_due:
            observed.cut_at, last = operation, look()
            if cut.syncs == "at":
                synced = await sync()
            is_done = await _cut(run, surroundings, operation, cut.way)
        else:
            if is_step and is_ahead and operation.rank == ranks[-1] and steps[operation.rank]:
                look()
                if cut.syncs == "never":
                    await surroundings.train()
                else:
                    synced = await sync()
            run.allow(operation)
            is_done = True

        if is_step:
            steps[operation.rank] = observed.step = int(operation.subject)
            if observed.resumed is None:
                observed.resumed = observed.step - 1
        elif operation.kind == "weights":
            observed.weights.add(operation.subject)
        elif observed.cut_at and is_done:
            last[operation.rank] = files_in(run.folders[operation.rank])
        await surroundings.after(operation, is_done)

    if observed.cut_at:
        if cut.way == "loss":
            last[cut.rank] = synced[cut.rank]
        observed.reached += saves_among(program, last)
    return observed


async def _cut(run, surroundings, operation, way):
    """Returns whether the operation was still done, as it is if the script handles SIGTERM."""
    if way == "kill":
        run.signal(operation.rank, signal.SIGKILL)
    elif way == "exception":
        run.fail(operation)
    elif way == "loss":
        await surroundings.lose(operation.rank)
    else:
        await surroundings.preempt()
        if operation.rank not in run.exit_codes:
            run.allow(operation)
            return True
    return False
