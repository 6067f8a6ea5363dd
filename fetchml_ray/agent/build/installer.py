"""Running `uv pip` for a Python on the node, or for the one inside an image."""

import os
import re
import shlex
import ssl
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from fetchml_ray.agent.build.folder import BuildFolder
from fetchml_ray.agent.cache.entry import CacheEntry
from fetchml_ray.launch.container import (
    DEFAULT_OPEN_FILES,
    DEFAULT_PROCESSES,
    LABEL,
    remove_command,
    ulimits,
)
from fetchml_ray.protocol.facts import InImage, NodeFacts
from fetchml_ray.runner.removal import remove_container
from fetchml_ray.system.files import write_whole

_INDEX_SETTINGS = re.compile(
    r"UV_(\w*INDEX\w*|HTTP_\w+|INSECURE_HOST|OFFLINE)|(?i:(https?|all|no)_proxy)"
)
_IN_IMAGE_SCRIPT = """
. /fetchml/variables
python=$(command -v python3 || command -v python) || { echo "the image has no Python"; exit 1; }
exec /fetchml/uv pip "$@" --python "$python"
"""


@dataclass(frozen=True)
class Installer:
    build: BuildFolder
    facts: NodeFacts
    target: Path | InImage
    holding: int | None = None

    def pip(
        self, arguments: list[str], failure: str, cwd: Path, commit_as: str | None = None
    ) -> str:
        """Runs `uv pip` and returns its output. `commit_as` saves the container as that image."""
        if isinstance(self.target, Path):
            command = [find_uv_bin(), "pip", *arguments, f"--python={self.target}"]
            return self.build.run(command, failure, cwd=cwd, holding=self.holding)
        engine, image = self.target.engine, self.target.image
        name = f"fetchml-{self.facts.work.label}-build{os.urandom(4).hex()}"
        flags = [f"--name={name}", f"--label={LABEL}={self.facts.work.label}", f"--workdir={cwd}"]
        flags += [
            "--pull=never",
            "--network=host",
            "--http-proxy=false",
            "--user=0:0",
            "--entrypoint=sh",
        ]
        flags += [
            "--security-opt=label=disable",
            *ulimits(
                min(self.facts.open_files, DEFAULT_OPEN_FILES),
                min(self.facts.processes, DEFAULT_PROCESSES),
            ),
        ]
        try:
            flags += [f"--volume={mount}" for mount in self._mounts()]
            command = [
                *engine.command,
                "run",
                *flags,
                image,
                "-c",
                _IN_IMAGE_SCRIPT,
                "sh",
                *arguments,
            ]
            output = self.build.run(command, failure)
            if commit_as:
                self.build.run(
                    [*engine.command, "commit", "--quiet", name, commit_as], failure, quiet=True
                )
            return output
        finally:
            remove_container(remove_command(engine, name), lambda: False)
            (self.build.folder / "variables").unlink(missing_ok=True)

    def _mounts(self) -> list[str]:
        """Prepares and returns the build container's volumes: uv, its cache and its settings."""
        cache = CacheEntry(self.facts.work.downloads("", "uv"))
        cache.find(self.build.job)
        cache.path.mkdir(exist_ok=True)
        mounts = [
            f"{find_uv_bin()}:/fetchml/uv:ro",
            f"{self.build.folder}:{self.build.folder}:rw",
            f"{cache.path}:/fetchml/uv-cache:rw",
            f"{self.build.folder}/variables:/fetchml/variables:ro",
        ]
        variables = {
            name: value for name, value in os.environ.items() if _INDEX_SETTINGS.fullmatch(name)
        }
        variables |= {"UV_CACHE_DIR": "/fetchml/uv-cache", "UV_LINK_MODE": "copy"}
        variables |= {"UV_BREAK_SYSTEM_PACKAGES": "1", **self.build.secrets}
        if bundle := ssl.get_default_verify_paths().cafile:
            mounts.append(f"{bundle}:/fetchml/ca.pem:ro")
            variables |= dict.fromkeys(("SSL_CERT_FILE", "GIT_SSL_CAINFO"), "/fetchml/ca.pem")
        settings = (
            Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"),
            Path("/etc"),
        )
        if config := next(
            (at / "uv/uv.toml" for at in settings if (at / "uv/uv.toml").exists()), None
        ):
            mounts.append(f"{config}:/fetchml/uv.toml:ro")
            variables["UV_CONFIG_FILE"] = "/fetchml/uv.toml"
        # A container's own variables would be committed into the image, secrets and all.
        exports = "".join(
            f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()
        )
        write_whole(self.build.folder / "variables", exports, 0o600, durable=False)
        return mounts
