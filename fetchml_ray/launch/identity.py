"""Who a job runs as, and who must therefore own its files on the node."""

from typing import NamedTuple

from fetchml_ray.model.spec.job import JobSpec
from fetchml_ray.protocol.facts import Engine, NodeFacts

_SHIFT = 2**30
"""Where a private user namespace starts: above accounts and the ranges of /etc/subuid."""


class Identity(NamedTuple):
    flags: list[str]
    owner: tuple[int, int] | None = None
    """Its ids on the node, if they are not ours."""


def identity(spec: JobSpec, facts: NodeFacts, engine: Engine) -> Identity:
    """By default it is the node's user, whatever the image says, so that its files are that user's."""
    box = spec.sandbox
    # Rootless, our user is uid 0 inside. Keeping the id would copy an image to change its owners.
    as_zero = box.user_namespace or (engine.rootless and (spec.image or engine.name == "docker"))
    default = (0, 0) if as_zero else (facts.uid, facts.gid)
    uid = default[0] if box.uid is None else box.uid
    gid = next(id for id in (box.gid, box.uid, default[1]) if id is not None)
    flags = [f"--user={uid}:{gid}"]
    if engine.rootless:
        mapping = "" if (uid, gid) == (facts.uid, facts.gid) else f":uid={uid},gid={gid}"
        return Identity(flags + [f"--userns=keep-id{mapping}"] * ((uid, gid) != (0, 0)))
    if box.user_namespace:
        flags += [f"--{kind}map=0:{_SHIFT}:65536" for kind in ("uid", "gid")]
        return Identity(flags, (_SHIFT + uid, _SHIFT + gid))
    return Identity(flags, None if (uid, gid) == (facts.uid, facts.gid) else (uid, gid))


def needs_root_image(spec: JobSpec, engine: Engine) -> bool:
    """Whether the job must have a host root of its own, and not the folder that others share."""
    shifted = spec.sandbox.user_namespace and not engine.rootless
    return not spec.image and bool(
        engine.name == "docker" or spec.sandbox.read_only is False or shifted
    )
