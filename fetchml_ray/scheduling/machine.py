"""The state machine: events in, instructions out."""

from collections import defaultdict
from collections.abc import Iterable

from fetchml_ray.model.states import LOSSES, OWN_FAILURES, Reason, State
from fetchml_ray.scheduling import events as ev
from fetchml_ray.scheduling.books import Books
from fetchml_ray.scheduling.instructions import Finalize, Instruction, Launch
from fetchml_ray.scheduling.jobs import Holder, Job, Phase
from fetchml_ray.scheduling.round import Round


class Scheduler:
    def __init__(self) -> None:
        self.books = Books()
        self._dependents: defaultdict[str, list[Job]] = defaultdict(list)
        self._out: list[Instruction] = []

    def handle(self, events: Iterable[ev.Event]) -> list[Instruction]:
        """A report about an attempt that is no longer under way changes nothing."""
        for event in events:
            self._apply(event)
        instructions, self._out = self._out, []
        return instructions + Round(self.books).run()

    def _apply(self, event: ev.Event) -> None:
        books = self.books
        match event:
            case ev.Configured(policy):
                books.policy = policy
            case ev.NodeUp(node):
                books.add_node(node)
            case ev.NodeDown(name) if name in books.nodes:
                del books.nodes[name], books.free[name]
                for known in books.jobs.values():
                    known.sites.pop(name, None)
            case ev.NodeRested(name) if name in books.nodes:
                books.nodes[name].refusing.clear()
            case ev.CardsOccupied(name, cards) if name in books.nodes:
                books.nodes[name].occupied = cards
            case ev.FeaturesChanged(name, features) if name in books.nodes:
                books.nodes[name].features = features
            case ev.Submitted(new, failed_dependency):
                self._submit(new, failed_dependency)
            case ev.Adopted(new, node_name, slot, stopping):
                books.jobs[new.id] = new
                new.phase = Phase.RUNNING
                books.book(new, node_name, slot).stopping = stopping
            case ev.StopAsked(id, reason) if id in books.jobs:
                self._stop(books.jobs[id], reason)
            case ev.Preparing(id, attempt, name, site) if job := self._current(id, attempt):
                if name in job.sites:
                    job.sites[name] = site
            case ev.PrepareFailed(id, attempt, reason, message) if job := self._current(
                id, attempt
            ):
                if job.phase is Phase.WAITING:
                    self._finalize(job, State.FAILED, reason, message)
                else:
                    job.sites = {name: site for name, site in job.sites.items() if site.ready}
            case ev.Granted(id, attempt, cards) if held := self._held(id, attempt, Phase.STARTING):
                self._granted(held, cards)
            case ev.NotGranted(id, attempt) if held := self._held(id, attempt, Phase.STARTING):
                self._refused(held)
            case ev.Withdrawn(id, attempt) if held := self._held(id, attempt, Phase.WITHDRAWING):
                books.release(held)
                self._queue(held.job)
            case ev.Ended(id, attempt, why) if held := self._held(id, attempt, Phase.RUNNING):
                books.release(held)
                self._ended(held.job, why)
            case ev.Finalized(id, state) if state.final:
                books.jobs.pop(id, None)
                self._release_dependents(id, state)
            case ev.Finalized(id) if id in books.jobs:
                self._queue(books.jobs[id])

    def _current(self, id: str, attempt: int) -> Job | None:
        job = self.books.jobs.get(id)
        return job if job and job.attempt == attempt else None

    def _held(self, id: str, attempt: int, phase: Phase) -> Holder | None:
        job = self._current(id, attempt)
        return self.books.holders[id] if job and job.phase is phase else None

    def _submit(self, job: Job, failed_dependency: str | None) -> None:
        self.books.jobs[job.id] = job
        self.books.packer.observe(job.shape.demand)
        if job.phase is Phase.FINALIZING:
            return
        job.phase = Phase.DEPENDING
        for dependency in job.after:
            self._dependents[dependency].append(job)
        if failed_dependency and not job.cancel:
            self._fail_after(job, failed_dependency)
        elif job.cancel or not job.after:
            self._queue(job)

    def _queue(self, job: Job) -> None:
        if job.cancel:
            self._finalize(job, State.CANCELLED, job.cancel)
        else:
            self.books.enqueue(job)

    def _stop(self, job: Job, reason: Reason) -> None:
        if reason in (Reason.CANCELLED, Reason.EARLY_STOPPED):
            job.cancel = job.cancel or reason
        if holder := self.books.holders.get(job.id):
            self._out += self.books.stop(holder, reason)
        elif job.cancel and job.phase is not Phase.FINALIZING:
            self._finalize(job, State.CANCELLED, job.cancel)

    def _granted(self, holder: Holder, cards: tuple[int, ...]) -> None:
        """Ray has the last word on which cards, as long as they are as good and really free."""
        slot = holder.slot._replace(cards=cards)
        if not self._acceptable(holder, cards):
            self._refused(holder)
            return
        self.books.move(holder, slot)
        for other in list(self.books.holders_on[holder.node].values()):
            overbooked = any(self.books.free[holder.node].gpus[c] < 0 for c in other.slot.cards)
            if overbooked and other is not holder and other.job.phase is Phase.STARTING:
                self._out += self.books.stop(other, Reason.PREEMPTED)
        job = holder.job
        job.phase, job.sites, job.passed_at, job.claim = Phase.RUNNING, {}, None, None
        self._out.append(Launch(job.id, job.attempt, slot))

    def _acceptable(self, holder: Holder, cards: tuple[int, ...]) -> bool:
        node = self.books.nodes.get(holder.node)
        if node is None or len(cards) != len(holder.slot.cards):
            return False
        # Ray frees a dead supervisor's cards at once, while its job may still be dying on them.
        room = node.empty
        for other in self.books.holders_on[node.name].values():
            if other.job.phase is Phase.RUNNING:
                room = room.minus(other.slot)
        return all(
            card < len(node.cards)
            and card not in node.occupied
            and holder.job.shape.demand.share_of(node.cards[card]) == holder.slot.share
            and holder.slot.share <= room.gpus[card]
            for card in cards
        )

    def _refused(self, holder: Holder) -> None:
        if node := self.books.nodes.get(holder.node):
            node.refusing.add(holder.job.shape.demand)
        self._out += self.books.stop(holder, Reason.PREEMPTED)

    def _ended(self, job: Job, reason: Reason | None) -> None:
        job.attempts += 1
        job.failures += reason in OWN_FAILURES
        job.losses += reason in LOSSES
        if job.cancel:
            self._finalize(job, State.CANCELLED, job.cancel)
        elif reason is None:
            self._finalize(job, State.SUCCEEDED, None)
        elif job.failures > job.retries or (
            reason in LOSSES and job.losses >= self.books.policy.max_losses
        ):
            self._finalize(job, State.FAILED, reason)
        else:
            self._finalize(job, State.QUEUED, reason)

    def _finalize(
        self, job: Job, state: State, reason: Reason | None, message: str | None = None
    ) -> None:
        if job.phase is Phase.WAITING:
            self.books.dequeue(job)
        job.phase = Phase.FINALIZING
        self._out.append(Finalize(job.id, state, reason, message))

    def _release_dependents(self, ended: str, state: State) -> None:
        """What has ended may be a whole sweep, which is no job of ours."""
        for dependent in self._dependents.pop(ended, ()):
            if dependent.phase is not Phase.DEPENDING:
                continue
            dependent.after = tuple(id for id in dependent.after if id != ended)
            if state is not State.SUCCEEDED:
                self._fail_after(dependent, ended)
            elif not dependent.after:
                self._queue(dependent)

    def _fail_after(self, job: Job, dependency: str) -> None:
        message = f"it was to run after job {dependency}, which did not succeed"
        self._finalize(job, State.FAILED, Reason.DEPENDENCY_FAILED, message)
