"""Choosing the user that a container runs as, and the owner of its files on the node."""

from typing import NamedTuple

from fetchml_ray.model.spec.job import JobSpec
from fetchml_ray.protocol.facts import Engine, NodeFacts

_FIRST_MAPPED_ID = 2**30
"""The first id of a private user namespace: above accounts and the ranges of /etc/subuid."""


class Identity(NamedTuple):
    flags: list[str]
    owner: tuple[int, int] | None = None
    """The job's uid and gid on the node, or None if they are the same as ours."""


def identity(spec: JobSpec, facts: NodeFacts, engine: Engine) -> Identity:
    """Returns the engine's user flags for a job, and the owner of its files.

    The default is the node's user, whatever the image says, so that this user owns the job's files.
    """
    sandbox = spec.sandbox
    # Rootless, our user is uid 0 inside. Keeping the id would copy an image to change its owners.
    as_zero = sandbox.user_namespace or (
        engine.rootless and (spec.image or engine.name == "docker")
    )
    default = (0, 0) if as_zero else (facts.uid, facts.gid)
    uid = default[0] if sandbox.uid is None else sandbox.uid
    gid = next(id for id in (sandbox.gid, sandbox.uid, default[1]) if id is not None)
    flags = [f"--user={uid}:{gid}"]
    if engine.rootless:
        mapping = "" if (uid, gid) == (facts.uid, facts.gid) else f":uid={uid},gid={gid}"
        return Identity(flags + [f"--userns=keep-id{mapping}"] * ((uid, gid) != (0, 0)))
    if sandbox.user_namespace:
        flags += [f"--{kind}map=0:{_FIRST_MAPPED_ID}:65536" for kind in ("uid", "gid")]
        return Identity(flags, (_FIRST_MAPPED_ID + uid, _FIRST_MAPPED_ID + gid))
    return Identity(flags, None if (uid, gid) == (facts.uid, facts.gid) else (uid, gid))


def group_flags(spec: JobSpec, facts: NodeFacts, engine: Engine) -> list[str] | None:
    """Returns the flags that keep the user's other groups, or None if this engine cannot.

    A job that runs as someone else gets none of them.
    """
    sandbox = spec.sandbox
    is_other = sandbox.uid is not None or sandbox.gid is not None or sandbox.user_namespace
    if is_other or not facts.groups:
        return []
    if not engine.rootless:
        return [f"--group-add={group}" for group in facts.groups]
    return ["--group-add=keep-groups"] if engine.oci_runtime.startswith("crun") else None


def needs_root_image(spec: JobSpec, engine: Engine) -> bool:
    """Whether the job needs the host root as an image, because it cannot use the shared folder."""
    shifted = spec.sandbox.user_namespace and not engine.rootless
    return not spec.image and bool(
        engine.name == "docker" or spec.sandbox.read_only is False or shifted
    )
