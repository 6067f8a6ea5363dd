"""Turning specs into a submission: capturing their folders and sending what the driver lacks."""

import getpass
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from fetchml_ray.client.connection import Connection
from fetchml_ray.content.capture import Capture, capture, capture_nothing
from fetchml_ray.content.pack import pack
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.home import Home
from fetchml_ray.model.settings import hardware_overrides
from fetchml_ray.model.spec import JobSpec
from fetchml_ray.model.submission import MAX_JOBS_PER_SUBMISSION
from fetchml_ray.model.units import format_size

Progress = Callable[[str], None]


def user_name() -> str:
    try:
        return os.environ.get("FETCH_ML_USER") or getpass.getuser()
    except (KeyError, OSError):
        return f"uid{os.getuid()}"


class Outbox:
    def __init__(self, home: Home, limits: dict[str, int], progress: Progress) -> None:
        self._home, self._limits, self._progress = home, limits, progress
        self._folders: dict[str | None, tuple[str | None, Capture]] = {}
        self._entries: list[dict[str, Any]] = []
        self._secrets: dict[str, str] = {}

    def add(self, spec: JobSpec, **stored: Any) -> None:
        """`stored` names content that the driver has, such as `tree`, so that it is not captured."""
        if not isinstance(spec, JobSpec):
            raise Refused(
                f"expected a JobSpec, got {spec!r:.80}; make one with JobSpec.load(folder)"
            )
        if len(self._entries) >= MAX_JOBS_PER_SUBMISSION:
            raise Refused(f"one submission takes at most {MAX_JOBS_PER_SUBMISSION} jobs; split it")
        self._secrets |= secrets_of(spec)
        entry = {"spec": spec.model_dump(exclude_defaults=True), **stored}
        if "tree" not in stored:
            entry["spec"]["code"], code = self._code(spec.code)
            entry |= {"tree": code.tree.id, "notices": code.notices}
        self._entries.append(entry)

    def submission(self, key: str | None = None) -> dict[str, Any]:
        return {
            "key": key or os.urandom(16).hex(),
            "user": user_name(),
            "entries": self._entries,
            "secrets": self._secrets,
            "gpu_slots_per_gpu": hardware_overrides().get("gpu_slots_per_gpu"),
        }

    def captures(self) -> Iterable[Capture]:
        return [found for _, found in self._folders.values()]

    def upload(self, connection: Connection) -> None:
        for found in self.captures():
            # The list of files goes last, so a driver that has it has them all.
            if connection.post("content/missing", digests=[found.tree.id]):
                self._upload(connection, found)

    def _upload(self, connection: Connection, found: Capture) -> None:
        missing = connection.post("content/missing", digests=list(found.sources))

        def chunks() -> Iterator[bytes]:
            sent = 0
            for chunk in pack((digest, found.sources[digest]) for digest in missing):
                if sent:
                    self._progress(f"sending files: {format_size(sent)}")
                yield chunk
                sent += len(chunk)

        try:
            connection.upload("content", chunks)
        except OSError as error:
            raise Refused(f"cannot read {error.filename}: {error.strerror}; submit again") from None

    def _code(self, code: str | None) -> tuple[str | None, Capture]:
        if code not in self._folders:
            if code is None:
                self._folders[code] = None, capture_nothing()
            else:
                folder = Path(code).expanduser().resolve()
                found = capture(
                    folder, self._limits["max_code_size"], [self._home.path], self._progress
                )
                self._folders[code] = str(folder), found
        return self._folders[code]


def secrets_of(spec: JobSpec) -> dict[str, str]:
    if missing := [name for name in spec.secrets if name not in os.environ]:
        raise Refused(f"the secret {missing[0]} has no value; set that variable and submit again")
    return {name: os.environ[name] for name in spec.secrets}
