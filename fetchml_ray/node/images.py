"""Container images on a node."""

import json
import subprocess
from dataclasses import dataclass

from fetchml_ray.node.building import BuildFailed, Workshop
from fetchml_ray.node.facts import Podman


@dataclass(frozen=True)
class Image:
    id: str
    digest: str | None


def find_image(podman: Podman, reference: str) -> Image | None:
    done = subprocess.run([*podman.command, "image", "inspect", reference], capture_output=True)
    if done.returncode:
        return None
    (found, *_) = json.loads(done.stdout)
    return Image(found["Id"], found.get("Digest"))


def pull_image(shop: Workshop, podman: Podman, reference: str) -> Image:
    shop.run([*podman.command, "pull", reference], f"the image {reference} could not be pulled")
    if not (image := find_image(podman, reference)):
        raise BuildFailed(f"the image {reference} was removed just after it was pulled")
    return image
