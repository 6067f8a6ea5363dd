"""`--dry-run`: the plan that a job would get. With no driver up, it is made here and starts none."""

import os
import shlex
import tempfile
from pathlib import Path
from typing import Any

from fetchml_ray.agent.probe.machine import probe
from fetchml_ray.agent.probe.mounts import offered_paths
from fetchml_ray.cli.connecting import driver
from fetchml_ray.cli.terminal import progress, show_fields, show_json
from fetchml_ray.client.client import Client
from fetchml_ray.client.outbox import Outbox
from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.content.pack import open_source
from fetchml_ray.driver.jobs.preview import preview
from fetchml_ray.driver.jobs.validate import Validator
from fetchml_ray.driver.nodes.node import capacity_of
from fetchml_ray.model import wording
from fetchml_ray.model.home import Home
from fetchml_ray.model.settings import load_settings
from fetchml_ray.model.spec.job import JobSpec
from fetchml_ray.protocol.submission import Submission
from fetchml_ray.protocol.work_folder import WorkFolder
from fetchml_ray.system.units import counted, format_size


def show_plan(spec: JobSpec, as_json: bool) -> None:
    connection = driver()
    if connection.remote or connection.is_up():
        (plan,) = connection.post("plans", **Client(connection, progress).prepare([spec]))
    else:
        plan = _plan_here(connection.home, spec)
    if as_json:
        show_json(plan)
        return
    launch, code = plan["launch"], plan["code"]
    show_fields(
        [
            ("name", plan["name"]),
            ("queue", plan["queue"]),
            ("resources", wording.resources(plan["resources"])),
            ("node", plan["node"]),
            ("runtime", launch["runtime"]),
            ("code", f"{counted(code['files'], 'file')}, {format_size(code['bytes'])}"),
            ("environment", wording.environment(plan["environment"])),
            ("command", shlex.join(launch["command"])),
            ("secrets", " ".join(launch["secrets"])),
            *(("note", notice) for notice in plan["notices"]),
            ("launch", " \\\n  ".join(map(shlex.quote, launch["argv"]))),
        ]
    )


def _plan_here(home: Home, spec: JobSpec) -> dict[str, Any]:
    settings = load_settings(home.settings)
    outbox = Outbox(home, settings.model_dump(), progress)
    outbox.add(spec)
    with tempfile.TemporaryDirectory(prefix="fetchml-plan-") as scratch:
        store = BlobStore(Path(scratch, "content"))
        for found in outbox.captures():
            for digest, source in found.sources.items():
                store.receive(digest, open_source(source)[1], durable=False)
        submission = Submission.model_validate(outbox.submission())
        (record,) = Validator(store, home.runs, settings, submission).records()
        facts = probe(WorkFolder(Path(scratch), "plan"), settings.hardware())
    node = capacity_of(facts, settings.total_cpu or os.cpu_count() or 1, facts.memory)
    paths = offered_paths(
        [mount.source for mount in spec.mounts], settings.mount_roots, [home.path]
    )
    node.features |= {f"mount:{path}" for path in paths}
    return preview(record, [(node, facts)], settings)
