"""Getting a job's packages onto a node."""

from pathlib import Path

from anyio.to_thread import run_sync

from fetchml_ray.content.blobs import digest_of
from fetchml_ray.dependencies.declare import declare
from fetchml_ray.dependencies.lock import Lock
from fetchml_ray.driver.provision.request import FRESH_FOR_S, ProvisionRequest
from fetchml_ray.launch.environment import environment_path, torch_backend
from fetchml_ray.protocol import calls
from fetchml_ray.protocol.facts import InImage, Python
from fetchml_ray.protocol.launch_request import Provisioned


async def provide_environment(
    request: ProvisionRequest, provisioned: Provisioned, image: InImage | None
) -> None:
    """Resolves the job's packages unless it has a lock, installs them, and notes where they are."""
    node, manifest, record = request.node, request.manifest, request.manifest.environment
    request.pin(manifest)
    if not record.lock:
        record.lock = await _resolve(request, image)
        request.pin(manifest)
    lock = Lock.decode(await run_sync(request.content.blobs.read, record.lock))
    if request.content.bucket():
        await request.content.publish_list(record.lock)
    base = image or await _python(request, lock.python)
    entry = environment_path(node.facts, lock, base)
    made = await request.cached(
        "environment",
        "building its environment",
        calls.FindBuilt(entry, manifest.id, node.facts),
        lambda build: node.call(
            calls.Install(build, node.facts, node.content, manifest.code.tree, lock, base)
        ),
    )
    record.key = entry.name.removeprefix("environment-")
    record.python, record.packages = made.get("python"), made["packages"]
    if image and made.get("image"):
        record.image = provisioned.image = made["image"]
    else:
        provisioned.environment, provisioned.conda = str(entry), made["conda"]
        provisioned.interpreter = tuple(made["folders"])
    if lock.projects:
        target = InImage(image.engine, record.image) if image and record.image else entry
        provisioned.projects = await _projects(request, lock, target)


async def _projects(request: ProvisionRequest, lock: Lock, target: Path | InImage) -> str:
    node, manifest, tree = request.node, request.manifest, request.manifest.code.tree
    entry = node.facts.work.cached(f"projects-{manifest.environment.key}-{tree[:20]}")
    await request.cached(
        "project",
        "installing the project",
        calls.FindCached(entry, manifest.id),
        lambda build: node.call(
            calls.BuildProjects(build, node.facts, node.content, tree, entry, lock.projects, target)
        ),
    )
    return str(entry)


async def _python(request: ProvisionRequest, version: str | None) -> Python:
    node = request.node
    if not version:
        return node.facts.base_python
    return await node.call(calls.FindPython(node.facts, version)) or await request.build(
        f"fetching Python {version}",
        (node.name, version),
        lambda build: node.call(calls.FetchPython(build, node.facts, version)),
    )


async def _resolve(request: ProvisionRequest, image: InImage | None) -> str:
    """Returns the hash of the lock."""
    node, facts, content = request.node, request.node.facts, request.content
    tree = request.manifest.code.tree
    wanted = await run_sync(declare, content.blobs, await content.tree(tree), request.spec)
    assert wanted
    base = image or await _python(request, None if wanted.conda else wanted.python)
    by_driver = facts.name if torch_backend(wanted, facts) == "auto" else ""
    beneath = base.image if isinstance(base, InImage) else base.version
    name = f"lock {wanted.inputs} {facts.platform} {beneath} {by_driver}"
    known = request.recent.find(name, request.manifest, 0 if wanted.moving else FRESH_FOR_S)
    if known and not content.blobs.missing([known["lock"]]):
        return str(known["lock"])

    async def make(build: calls.Build) -> str:
        lock = await node.call(calls.Resolve(build, facts, node.content, tree, wanted, base))
        digest = digest_of(lock.encode())
        async with content.lease(blobs=[digest]):
            await run_sync(content.blobs.add, lock.encode())
            request.recent.store(name, lock=digest)
        return digest

    return await request.build("resolving its packages", name, make)
