"""The job's side of a launch: the paths that it sees, its arguments and its variables."""

import posixpath
from dataclasses import dataclass

from fetchml_ray.model.command import fill, param_variable
from fetchml_ray.node.cache import CacheEntry
from fetchml_ray.node.facts import Facts
from fetchml_ray.node.folders import WORKSPACE
from fetchml_ray.node.gpus.handover import gpu_variables
from fetchml_ray.node.runtimes.identity import identity
from fetchml_ray.node.runtimes.order import Order
from fetchml_ray.node.runtimes.trackers import tracker_variables

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CACHES = {
    "XDG_CACHE_HOME": "",
    "HF_HOME": "/huggingface",
    "HF_DATASETS_CACHE": "/huggingface/datasets",
    "TORCH_HOME": "/torch",
    "KERAS_HOME": "/keras",
    "CUDA_CACHE_PATH": "/cuda",
    "PIP_CACHE_DIR": "/pip",
}


@dataclass(frozen=True)
class View:
    job: str
    tmp: str
    cache: str
    environment: str | None
    snapshot: str | None
    path: str | None
    """The search path after the job's Python. None leaves an image's own alone."""
    in_container: bool

    @property
    def workspace(self) -> str:
        return f"{self.job}/{WORKSPACE}"

    @property
    def results(self) -> str:
        return f"{self.job}/results"

    def workdir(self, order: Order) -> str:
        return posixpath.normpath(f"{self.workspace}/{order.spec.workdir}")


def view_of(order: Order, facts: Facts) -> View:
    supplies = order.supplies
    if order.runtime != "process":
        path = None if order.spec.image and not supplies.environment else _SYSTEM_PATH
        snapshot = supplies.snapshot and "/fetchml/snapshot"
        return View("/job", "/tmp", "/fetchml/cache", supplies.environment, snapshot, path, True)
    folder = facts.work.attempt(order.job, order.attempt)
    cache = str(downloads_of(order, facts).path)
    return View(
        str(folder.job),
        str(folder.tmp),
        cache,
        supplies.environment,
        supplies.snapshot,
        facts.path,
        False,
    )


def downloads_of(order: Order, facts: Facts) -> CacheEntry:
    engine = facts.engine(order.runtime)
    owner = identity(order.spec, facts, engine).owner if engine else None
    return facts.work.downloads(order.user, "-".join(map(str, owner or ())))


def attachments(order: Order) -> list[tuple[str, str, bool]]:
    """What appears in the workspace: its source, its place there, and whether it is writable."""
    spec, snapshot = order.spec, order.supplies.snapshot
    found = [(mount.source, mount.at, mount.writable) for mount in spec.mounts]
    if snapshot and spec.snapshot and spec.snapshot.at:
        found.append((snapshot, spec.snapshot.at, False))
    return found


def borrowed(order: Order, facts: Facts) -> list[str]:
    """What a container sees of the node, under the same path. An environment's is in its scripts."""
    supplies = order.supplies
    paths = [supplies.environment] if supplies.environment else []
    if not order.spec.image:
        paths += [*facts.host_files, *(supplies.interpreter if paths else facts.python.folders)]
    return paths


def _placeholders(order: Order, view: View) -> dict[str, str]:
    return {
        **order.spec.param_text(),
        "results_dir": view.results,
        "snapshot_dir": view.snapshot or "",
        "job_id": order.job,
        "attempt": str(order.attempt),
        "gpus": str(len(order.gpus)),
    }


def job_command(order: Order, view: View) -> list[str]:
    spec = order.spec
    if spec.shell:
        return spec.argv()
    values = _placeholders(order, view)
    command = [fill(argument, values) for argument in spec.argv()]
    if spec.resume and order.supplies.checkpoint:
        area, _, path = order.supplies.checkpoint.partition("/")
        values["checkpoint"] = f"{view.results if area == 'results' else view.workspace}/{path}"
        command += [fill(argument, values) for argument in spec.resume.args]
    return command


def job_variables(order: Order, facts: Facts, view: View) -> dict[str, str]:
    """The job's `env` may change the defaults, and not what we promise it."""
    spec = order.spec
    defaults = {
        "HOME": f"{view.job}/home",
        "TMPDIR": view.tmp,
        "USER": facts.login,
        "LOGNAME": facts.login,
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
    }
    if view.path is not None:
        python = posixpath.dirname(facts.python.executable)
        defaults["PATH"] = (
            f"{view.environment + '/bin' if view.environment else python}:{view.path}"
        )
    if view.environment:
        defaults["CONDA_PREFIX" if order.supplies.conda else "VIRTUAL_ENV"] = view.environment
    if view.snapshot and order.supplies.snapshot_id:
        defaults["FETCH_ML_SNAPSHOT_DIR"] = view.snapshot
        defaults["FETCH_ML_SNAPSHOT_ID"] = order.supplies.snapshot_id
    if facts.library_path and not view.in_container:
        defaults["LD_LIBRARY_PATH"] = facts.library_path
    if spec.cache:
        defaults |= {name: view.cache + folder for name, folder in _CACHES.items()}
        if "HF_HOME" in spec.env:
            del defaults["HF_DATASETS_CACHE"]
    defaults |= tracker_variables(order, f"{view.job}/tracking")
    values = _placeholders(order, view)
    variables = {
        **{name: value for name, value in defaults.items() if name not in spec.run_secrets},
        **{name: fill(value, values) for name, value in spec.env.items()},
        **{param_variable(name): text for name, text in spec.param_text().items()},
        **gpu_variables(order.gpus, view.in_container),
        "FETCH_ML_JOB_ID": order.job,
        "FETCH_ML_ATTEMPT": str(order.attempt),
        "FETCH_ML_RESULTS_DIR": view.results,
        "FETCH_ML_METRICS_FILE": f"{view.job}/metrics.jsonl",
    }
    if order.supplies.projects:
        variables["PYTHONPATH"] = ":".join(
            filter(None, [f"{view.job}/site", variables.get("PYTHONPATH")])
        )
        if "PATH" in variables:
            variables["PATH"] = f"{view.job}/site/bin:{variables['PATH']}"
    return variables
