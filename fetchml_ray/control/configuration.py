"""Settings that reload while the driver runs, and which nodes are drained."""

from fetchml_ray.control.context import Context, log
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.home import Home
from fetchml_ray.model.settings import Limit as LimitSetting
from fetchml_ray.model.settings import Settings, load_settings
from fetchml_ray.scheduling.events import Configured
from fetchml_ray.scheduling.policy import Limit, Policy, QueuePolicy
from fetchml_ray.store.ledger import Ledger
from fetchml_ray.system.units import to_units

EVERY_NODE = "*"


class Configuration:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._seen: tuple[int, int, int] | None = (0, 0, 0)
        self.problem: str | None = None
        """What is wrong with the file, while the last good settings stay in force."""
        self.closing = False

    @staticmethod
    def first_settings(home: Home, ledger: Ledger) -> Settings:
        """A bad edit must not keep a crashed driver from coming back to its jobs."""
        try:
            return load_settings(home.settings)
        except Refused:
            if (stored := ledger.note("settings")) is None:
                raise
            return Settings.model_validate(stored, extra="ignore")

    @property
    def drained(self) -> list[str]:
        return list(self._context.ledger.note("drained") or ())

    def apply(self) -> None:
        drained = self.drained
        policy = _policy(self._context.settings, drained, self.closing or EVERY_NODE in drained)
        self._context.feed(Configured(policy))

    def reload(self) -> None:
        context = self._context
        try:
            status = context.home.settings.stat()
            stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        except FileNotFoundError:
            stamp = None
        if stamp == self._seen:
            return
        self._seen = stamp
        try:
            context.settings, self.problem = load_settings(context.home.settings), None
        except Refused as error:
            self.problem = f"the last good settings stay in force, because of: {error}"
            log.warning(self.problem)
            return
        context.ledger.set_note("settings", context.settings.model_dump())
        self.apply()

    def drain(self, node: str | None, undo: bool) -> None:
        drained = set(self.drained)
        if not undo:
            drained.add(node or EVERY_NODE)
        elif node and EVERY_NODE in drained:
            raise Refused("every node is drained; run `fetchml drain --undo` with no node")
        else:
            drained = drained - {node} if node else set()
        self._context.ledger.set_note("drained", sorted(drained))
        self.apply()


def _policy(given: Settings, drained: list[str], all_drained: bool) -> Policy:
    return Policy(
        queues={
            name: QueuePolicy(queue.priority, _limit(queue), _limit(queue.per_user))
            for name, queue in given.queues.items()
        },
        users={name: _limit(limit) for name, limit in given.users.items()},
        per_user=_limit(given.per_user),
        overall=Limit(given.max_running),
        max_losses=given.max_losses,
        prewarm=given.prewarm,
        drained=frozenset(drained),
        all_drained=all_drained,
    )


def _limit(limit: LimitSetting) -> Limit:
    return Limit(limit.max_running, None if limit.max_gpus is None else to_units(limit.max_gpus))
