"""The few podman commands that we use, carried out through the docker SDK.

The keeper, the reaper and the builds run this where they would run podman, so all of their
promises hold for both. A flag that is not known here is an error, and never dropped.
"""

import json
import os
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException, NotFound
from docker.types import DeviceRequest, Ulimit

_PODMAN_ONLY = ("pull", "http-proxy", "image-volume", "rm")
_NUMBERS = {
    "shm-size": "shm_size",
    "oom-score-adj": "oom_score_adj",
    "pids-limit": "pids_limit",
    "memory": "mem_limit",
    "memory-swap": "memswap_limit",
}
_TEXTS = {"name": "name", "user": "user", "workdir": "working_dir", "network": "network_mode"}
_LISTS = {
    "cap-add": "cap_add",
    "cap-drop": "cap_drop",
    "volume": "volumes",
    "entrypoint": "entrypoint",
}


def _is_podman(client: Any) -> bool:
    return any("Podman" in part["Name"] for part in client.version().get("Components", ()))


def _options(client: Any, flags: list[str]) -> dict[str, Any]:
    options: defaultdict[str, Any] = defaultdict(list)
    for flag, _, value in (each.removeprefix("--").partition("=") for each in flags):
        key, _, rest = value.partition("=")
        if flag in _NUMBERS:
            options[_NUMBERS[flag]] = int(value)
        elif flag in _TEXTS:
            options[_TEXTS[flag]] = value
        elif flag in _LISTS:
            options[_LISTS[flag]].append(value)
        elif flag == "env":
            options["environment"].append(value if "=" in value else f"{key}={os.environ[key]}")
        elif flag == "security-opt":
            # Docker takes a profile's text, and podman behind the same API takes its path.
            as_text = key == "seccomp" and not _is_podman(client)
            options["security_opt"].append(f"{key}={Path(rest).read_text()}" if as_text else value)
        elif flag == "ulimit":
            limit = int(rest.partition(":")[0])
            options["ulimits"].append(Ulimit(name=key, soft=limit, hard=limit))
        elif flag == "device" and key == "nvidia.com/gpu":
            options["device_requests"].append(DeviceRequest(driver="cdi", device_ids=[value]))
        elif flag == "device":
            options["devices"].append(value)
        elif flag == "label":
            options["labels"] = {key: rest}
        elif flag == "cpus":
            options.update(cpu_period=100_000, cpu_quota=round(float(value) * 100_000))
        elif flag == "log-driver":
            options["log_config"] = {"type": value}
        elif flag == "read-only":
            options["read_only"] = True
        elif flag == "no-healthcheck":
            options["healthcheck"] = {"test": ["NONE"]}
        elif flag not in _PODMAN_ONLY:
            sys.exit(f"docker has nothing like --{flag}")
    return dict(options)


def _run(client: Any, arguments: list[str]) -> int:
    at = next(i for i, argument in enumerate(arguments) if not argument.startswith("--"))
    options = _options(client, arguments[:at])
    container = client.containers.create(
        arguments[at], arguments[at + 1 :], use_config_proxy=False, **options
    )
    container.start()
    code = int(container.wait()["StatusCode"])
    if "log_config" not in options:
        sys.stdout.buffer.write(container.logs())
    container.reload()
    if container.attrs["State"].get("OOMKilled"):
        Path("oom").touch()
    if "--rm" in arguments[:at]:
        container.remove(force=True, v=True)
    return code


def main(arguments: list[str]) -> int:
    client = docker.from_env(timeout=None if arguments[0] != "info" else 10)
    match arguments:
        case ["run", *rest]:
            return _run(client, rest)
        case ["rm", *_, name]:
            with suppress(NotFound):
                container = client.containers.get(name)
                with suppress(DockerException):
                    container.kill()
                container.remove(force=True, v=True)
        case ["ps", _, label, _]:
            found = client.api.containers(all=True, filters={"label": label.partition("label=")[2]})
            print(*(each["Names"][0].lstrip("/") for each in found))
        case ["image", "inspect", reference]:
            print(json.dumps([client.api.inspect_image(reference)]))
        case ["pull", reference]:
            client.images.pull(reference)
        case ["commit", _, name, tag]:
            client.api.commit(name, *tag.rsplit(":", 1))
        case ["import", archive, tag]:
            said = client.api.import_image_from_data(Path(archive).read_bytes())
            client.api.tag(json.loads(said.splitlines()[-1])["status"], *tag.rsplit(":", 1))
        case ["rmi", _, image]:
            client.images.remove(image, noprune=True)
        case ["info"]:
            print(json.dumps({**client.info(), "IsPodman": _is_podman(client)}))
        case _:
            sys.exit(f"docker has nothing like {arguments[0]}")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (DockerException, OSError) as error:
        sys.exit(str(error))
