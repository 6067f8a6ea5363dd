"""Finding the checkpoint that a later attempt resumes from."""

from pathspec import GitIgnoreSpec

from fetchml_ray.model.outputs import Outputs
from fetchml_ray.model.spec.job import JobSpec
from fetchml_ray.system.scan import FILE


def newest_checkpoint(spec: JobSpec, outputs: Outputs) -> str | None:
    """Only what an attempt made counts, and never a file that came with the code."""
    if not spec.resume:
        return None
    pattern = spec.resume.if_exists
    workdir = "workspace" if spec.workdir == "." else f"workspace/{spec.workdir}"
    in_results = pattern.removeprefix("{results_dir}/")
    places = [f"/results/{in_results}"] + [f"/{workdir}/{pattern}"] * (in_results == pattern)
    matcher = GitIgnoreSpec.from_lines(places)
    # The pattern may name a folder of files, and then the folder is the checkpoint.
    matches: dict[str, int] = {}
    for path, output in outputs.items():
        if output.kind == FILE and matcher.match_file(path):
            while matcher.match_file(parent := path.rpartition("/")[0]) and parent.count("/"):
                path = parent
            matches[path] = max(matches.get(path, 0), output.modified_ns)
    return max(matches, key=lambda path: (matches[path], path), default=None)
