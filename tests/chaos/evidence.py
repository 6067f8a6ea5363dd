"""Reading what the jobs of a storm wrote down."""

import json
import time
from dataclasses import dataclass

_BEAT_OVERDUE_S = 0.5


@dataclass
class Run:
    """One task of one attempt, in its own words."""

    job: str
    attempt: int
    rank: int
    host: str
    notes: list

    def of_kind(self, kind):
        return [note for note in self.notes if note["kind"] == kind]

    @property
    def start(self):
        return self.notes[0]

    @property
    def first(self):
        return self.start["at"]

    @property
    def last(self):
        return max(note["at"] for note in self.notes)

    @property
    def code(self):
        """What it was about to exit with, if it got that far."""
        return next((note["code"] for note in self.of_kind("end")), None)


class Evidence:
    def __init__(self, folder, hosts_by_device):
        """Each host has a disk of its own, so a job's device tells where it ran."""
        self.folder, self._hosts = folder, hosts_by_device

    def runs(self):
        return self._read(self.folder.iterdir())

    def live(self):
        """The runs that beat at this moment, and have not come to their end."""
        since = time.time() - _BEAT_OVERDUE_S
        files = (file for file in self.folder.iterdir() if file.stat().st_mtime > since)
        return [run for run in self._read(files) if run.code is None]

    def _read(self, files):
        runs = []
        for file in files:
            if notes := [json.loads(line) for line in file.read_text().split("\n")[:-1]]:
                job, attempt, rank = file.name.split(".")
                host = self._hosts[str(notes[0]["device"])]
                runs.append(Run(job, int(attempt), int(rank), host, notes))
        return sorted(runs, key=lambda run: (run.job, run.attempt, run.rank))
