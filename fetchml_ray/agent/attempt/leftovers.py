"""Clearing a node of what carries its label and has no living keeper, and of nothing else."""

import subprocess
from collections.abc import Collection
from contextlib import suppress

from fetchml_ray.launch.container import LABEL, remove_command
from fetchml_ray.protocol.attempt_folder import AttemptFolder
from fetchml_ray.protocol.facts import NodeFacts
from fetchml_ray.runner.reaper import discard, has_keeper
from fetchml_ray.runner.removal import remove_container
from fetchml_ray.system.files import remove_tree


def clear_leftovers(facts: NodeFacts, keep: Collection[str]) -> None:
    """`keep` names the attempts whose results are still to be collected."""
    work = facts.work
    for folder in map(AttemptFolder, work.attempts.glob("*")):
        if folder.path.name not in keep and not has_keeper(folder):
            discard(folder)
    with suppress(OSError):
        remove_tree(work.drafts)
    for engine in filter(None, (facts.podman, facts.docker)):
        listing = ["ps", "--all", f"--filter=label={LABEL}={work.label}", "--format={{.Names}}"]
        names = subprocess.run([*engine.command, *listing], capture_output=True, text=True).stdout
        for name in names.split():
            if not has_keeper(AttemptFolder(work.attempts / name.rpartition("-")[2])):
                remove_container(remove_command(engine, name), lambda: False)
