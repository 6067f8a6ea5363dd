"""Giving a job that resumes another that job's files, or those of the one save that the user picks."""

from dataclasses import replace
from pathlib import PurePosixPath

from fetchml_ray.content.blobs import checked
from fetchml_ray.content.bucket import Bucket
from fetchml_ray.driver.data.saves import (
    current,
    generation_of,
    is_earlier,
    is_named_by,
    paths_of,
    with_folders,
)
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.outputs import Outputs, name_of, set_metadata
from fetchml_ray.model.resuming import ResumePatterns
from fetchml_ray.model.save_names import role_in
from fetchml_ray.model.saves import UNPROVEN, Save
from fetchml_ray.store.archive import place_of_files
from fetchml_ray.store.incoming import Incoming
from fetchml_ray.store.runs import Index, RunFolder
from fetchml_ray.system.files import replacing
from fetchml_ray.system.scan import FILE, LINK
from fetchml_ray.system.text import printable
from fetchml_ray.system.units import some


def all_saves(run: RunFolder) -> list[Save]:
    """Returns every save in the run folder, those set aside too, oldest first."""
    saves = []
    for folder in run.with_recovered():
        prefix = "" if folder == run else f"{folder.path.relative_to(run.path)}/"
        saves += [save.moved("", prefix) for save in folder.read_index().saves]
    return sorted(saves, key=lambda save: save.order)


def plain_path(path: str) -> str:
    """Returns the path that the job wrote, for one that is under `earlier/` or `recovered/`."""
    is_aside = is_earlier(path) or path.startswith("recovered/")
    return path.removeprefix(generation_of(path)) if is_aside else path


def find_save(run: RunFolder, given: str) -> Save:
    """Returns the save that a user names: by its path in the run folder, or by the end of that."""
    job, wanted = run.path.name, str(PurePosixPath(given)).removeprefix(f"{run.path}/")
    saves = all_saves(run) or _unjudged(run.outputs(), wanted)
    fitting = [save for save in saves if wanted in (save.path, *save.files)]
    for candidates in ([save for save in saves if plain_path(save.path) == save.path], saves):
        fitting = fitting or [save for save in candidates if save.path.endswith(f"/{wanted}")]
    if not fitting:
        raise Refused(
            f"job {job} has no checkpoint {printable(given)!r:.200}; "
            f"`fetchml checkpoints {job}` lists those that it has"
        )
    if len(fitting) > 1:
        choices = some([printable(save.path) for save in fitting])
        raise Refused(f"{printable(given)!r:.200} could be {choices}; give its whole path")
    return fitting[0]


def _unjudged(outputs: Outputs, wanted: str) -> list[Save]:
    """Makes saves of the paths with this name, for a job of which none was recorded."""
    saves = []
    for path in (each for each in outputs if f"/{each}".endswith(f"/{wanted}")):
        inside = (p for p in outputs if f"{p}/".startswith(f"{path}/"))
        if files := tuple(p for p in inside if outputs[p].kind == FILE):
            saved_ns = max(outputs[each].modified_ns for each in files)
            saves.append(
                Save(path, UNPROVEN, "it was stored without a check", saved_ns, 0, "", files)
            )
    return saves


def inherit(
    source: RunFolder,
    run: RunFolder,
    bucket: Bucket | None,
    patterns: ResumePatterns,
    pick: str | None,
) -> list[str]:
    """Fills a new job's run folder with the files of the job that it resumes.

    So the job has a save of its own to fall back on, whatever its first attempt does to the node's
    copy. With `pick`, that save takes the place of later ones. Returns the paths left out for it.
    """
    Incoming(source).finish_commit()
    index = source.read_index()
    outputs, saves, left_out = dict(index.outputs), list(index.saves), []
    origins = {path: (source, index, path) for path in outputs}
    if pick:
        picked = find_save(source, pick)
        prefix = picked.path.removesuffix(plain_path(picked.path))
        folder = (
            source
            if not prefix or is_earlier(prefix)
            else RunFolder(source.path / prefix, source.storage)
        )
        own, inside = folder.read_index(), prefix if is_earlier(prefix) else ""
        picked = picked.moved(prefix, "")
        later = [save for save in current(saves) if _stands_in_the_way(save, picked, patterns)]
        gone = {path for save in later for path in paths_of(save, outputs)}
        gone.update(filter(is_earlier, outputs))
        left_out = [save.path for save in later if save.path != picked.path]
        outputs = {path: info for path, info in outputs.items() if path not in gone}
        for path in picked.paths:
            if inside + path in own.outputs:
                outputs[path], origins[path] = (
                    own.outputs[inside + path],
                    (folder, own, inside + path),
                )
        outputs |= with_folders({p: i for p, i in outputs.items() if i.kind in (FILE, LINK)})
        saves = [save for save in current(saves) if save not in later]
        saves.append(picked if picked.is_usable else replace(picked, state=UNPROVEN))
    _copy_in(run, bucket, outputs, origins, [replace(save, attempt=0) for save in saves])
    return left_out


def _stands_in_the_way(save: Save, picked: Save, patterns: ResumePatterns) -> bool:
    """Whether a script that looks for its newest checkpoint could take this one for the picked one."""
    if not set(save.files).isdisjoint(picked.files):
        return True
    is_last = role_in(name_of(save.path)) in ("last", "latest")
    is_rival = save.series == picked.series or is_last or is_named_by(patterns, save)
    return is_rival and save.order > picked.order


def _copy_in(
    run: RunFolder,
    bucket: Bucket | None,
    outputs: Outputs,
    origins: dict[str, tuple[RunFolder, Index, str]],
    saves: list[Save],
) -> None:
    run.create()
    incoming, drafts, objects, ranks = Incoming(run), {}, {}, {}
    incoming.path.mkdir(exist_ok=True)
    for path, info in outputs.items():
        if path not in origins:
            continue
        folder, index, old_path = origins[path]
        ranks[path] = index.ranks.get(old_path, 0)
        if info.kind != FILE:
            continue
        address = index.objects.get(old_path)
        if address and bucket:
            run.note_place(bucket.address)
            place, (origin, digest) = place_of_files(bucket, run, run), run.storage.object(address)
            place.copy_from(origin, digest)
            objects[path] = f"{place.address}/{digest}"
        elif address:
            with replacing(incoming.draft(path, info), durable=False) as stream:
                complaint = f"the stored copy of {path!r} is damaged"
                chunks = folder.chunks(old_path, index)
                stream.writelines(checked(chunks, address.rpartition("/")[2], complaint))
            set_metadata(incoming.draft(path, info), info)
            drafts[path] = info
        else:
            incoming.take_in(folder.path / old_path, path, info)
            drafts[path] = info
    for error in incoming.commit(outputs, drafts, objects, ranks, saves).values():
        run.index.unlink(missing_ok=True)
        raise error
