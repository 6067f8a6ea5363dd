"""The parts that carry out the scheduler's instructions. A reload replaces them all."""

from fetchml_ray.control.attempts import Attempts
from fetchml_ray.control.context import Context
from fetchml_ray.control.finalizer import Finalizer
from fetchml_ray.control.mirroring import Mirrors
from fetchml_ray.control.nodes import Nodes
from fetchml_ray.control.observing import Observer
from fetchml_ray.control.prebuilding import Prebuilder
from fetchml_ray.control.preparation import Preparations
from fetchml_ray.control.relaying import Relaying
from fetchml_ray.control.sweeping import Sweeping
from fetchml_ray.control.trackers import Trackers
from fetchml_ray.protocol.facts import NodeFacts
from fetchml_ray.scheduling import instructions as do


class Crew:
    def __init__(
        self, context: Context, probed: dict[str, NodeFacts], trackers: Trackers, relaying: Relaying
    ) -> None:
        self._context = context
        self.nodes = Nodes(context, probed)
        self.observer = Observer(context, trackers)
        self.mirrors = Mirrors(context, self.observer)
        self.preparations = Preparations(context, self.nodes, trackers, relaying)
        self.prebuilder = Prebuilder(context, self.nodes, self.preparations.builds)
        self.attempts = Attempts(context, self.nodes, self.preparations, self.mirrors)
        self.finalizer = Finalizer(context, self.nodes, self.mirrors, self.observer, trackers)
        self.sweeping = Sweeping(context, self.observer, trackers)
        self.finalizer.on_final = self.sweeping.on_final

    def journal(self, instruction: do.Instruction) -> None:
        match instruction:
            case do.Start():
                self.attempts.journal_start(instruction)
            case do.Launch():
                self.attempts.journal_launch(instruction)
            case do.Stop(job, _, reason):
                with self._context.ledger.edit(job) as record:
                    record.stop = reason
            case do.Finalize():
                self.finalizer.journal(instruction)

    def carry_out(self, instruction: do.Instruction) -> None:
        match instruction:
            case do.Prepare():
                self.preparations.begin(instruction)
            case do.Start():
                self.attempts.start(instruction)
            case do.Launch(job):
                self.preparations.drop(
                    job, keep=self._context.scheduler.state.allocations[job].node
                )
                self.attempts.launch(job)
            case do.Withdraw(job, number):
                self.attempts.withdraw(job, number)
            case do.Stop(job):
                self.attempts.stop(job)
            case do.Finalize(job):
                self.preparations.drop(job)
                self._context.spawn(self.finalizer.finalize(job))
