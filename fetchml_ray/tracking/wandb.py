"""The Weights & Biases tracker. The script opens the run, and we record its final state."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from fetchml_ray.model.manifest import Manifest
from fetchml_ray.model.states import State
from fetchml_ray.store.metrics import MetricLog
from fetchml_ray.system.text import last_lines, redact
from fetchml_ray.tracking.tracker import Entry, TrackerDown

_FINISH_TIMEOUT_S = 120
_FINISH_SCRIPT = """
import sys, wandb
settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, disable_git=True)
run = wandb.init(settings=settings)
run.summary["fetchml.state"] = sys.argv[1]
run.finish(exit_code=int(sys.argv[2]))
"""


class Wandb:
    async def set_up(self, entry: Entry, job: Manifest, secrets: dict[str, str]) -> None:
        config = job.job_spec().tracking.wandb
        assert config
        entry.update(project=config.project or job.name, entity=config.entity, run_id=job.id)
        entry["mode"] = "offline" if config.mode == "offline" else "online"
        if config.mode == "offline":
            entry["dir"] = f"{job.run_dir}/tracking/wandb"
        elif config.entity:
            site = job.spec.get("env", {}).get("WANDB_BASE_URL", "https://wandb.ai")
            entry["url"] = f"{site}/{config.entity}/{entry['project']}/runs/{job.id}"

    async def exchange(self, entry: Entry, metrics: MetricLog, secrets: dict[str, str]) -> None:
        """Does nothing: the script's own client sends its metrics."""

    async def tear_down(self, entry: Entry, job: Manifest, secrets: dict[str, str]) -> None:
        """Reopens the run and finishes it with the job's state and exit code.

        Offline, this adds a last part to the run, which `wandb sync` applies after the others.
        """
        folder = Path(job.run_dir, "tracking")
        if not job.attempts or (
            entry["mode"] == "offline" and not any(folder.glob(f"wandb/*-{job.id}"))
        ):
            return
        (closing := folder.with_name("tracking-close")).mkdir(exist_ok=True)
        variables = {
            **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
            **{
                f"WANDB_{key.upper()}": entry[key]
                for key in ("project", "entity", "run_id", "mode")
            },
            "WANDB_API_KEY": secrets.get("WANDB_API_KEY"),
            "WANDB_BASE_URL": job.spec.get("env", {}).get("WANDB_BASE_URL"),
            "WANDB_RESUME": "allow" if entry["mode"] == "online" else None,
            "WANDB_ERROR_REPORTING": "false",
            **dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"), str(closing)),
        }
        code = 0 if job.state is State.SUCCEEDED else job.exit_code or 1
        command = [sys.executable, "-I", "-c", _FINISH_SCRIPT, job.state.value, str(code)]
        environment = {name: value for name, value in variables.items() if value}
        try:
            done = await asyncio.to_thread(
                subprocess.run,
                command,
                env=environment,
                capture_output=True,
                timeout=_FINISH_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise TrackerDown(f"wandb did not finish within {_FINISH_TIMEOUT_S} s") from None
        if done.returncode:
            raise TrackerDown(redact(last_lines(done.stderr, 1), secrets))
