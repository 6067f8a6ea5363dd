"""The supervisor actor: it holds a job's Ray resources, and the job dies with it."""

import os
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import cast

import ray

from fetchml_ray.cluster.loopback import restore_home
from fetchml_ray.model.states import Reason
from fetchml_ray.protocol.attempt_folder import AttemptFolder
from fetchml_ray.protocol.launch import Launch
from fetchml_ray.runner.echo import echo_log
from fetchml_ray.runner.supervision import Supervision

# Ray imports these if they are installed, in case it has to serialize their objects. None is ever
# sent to a supervisor, and they would be a third of its memory and of its start. A new supervisor
# runs these lines before Ray looks for them. The driver comes here through `slots`, and keeps them.
if "fetchml_ray.cluster.slots" not in sys.modules:
    for _unwanted in ("pyarrow", "pydantic", "starlette"):
        sys.modules.setdefault(_unwanted, cast(ModuleType, None))


class Supervisor:
    def __init__(self, title: str) -> None:
        self._title = title
        self._lock = threading.Lock()
        self._folder: str | None = None
        self._supervision = Supervision()

    def __repr__(self) -> str:
        return self._title

    def grant(self) -> tuple[int, list[str]]:
        return os.getpid(), [str(id) for id in ray.get_gpu_ids()]

    def start(self, encoded: str, secrets: dict[str, str]) -> None:
        """May be repeated. A launch for another attempt first makes sure that the last is gone."""
        restore_home()
        launch = Launch.decode(encoded)
        with self._lock:
            if launch.folder == self._folder:
                return
            self._supervision.abandon()
            self._folder, self._supervision = launch.folder, Supervision()
            self._supervision.start(launch, secrets)
        log = AttemptFolder(Path(launch.folder)).log
        threading.Thread(
            target=echo_log, args=(log, self._supervision, secrets), daemon=True
        ).start()

    def stop(self, reason: str) -> None:
        self._supervision.stop(Reason(reason))

    def wait(self, timeout: float) -> str | None:
        outcome = self._supervision.wait(timeout)
        return outcome.encode() if outcome else None
