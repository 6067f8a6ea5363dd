"""Each project gets from us what it gets from its own tool: before and after each of its files is edited."""

import json
import os
import platform
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest

from fetchml_ray import JobSpec
from fetchml_ray.cluster.loopback import QUIET
from tests import needs
from tests.environments.layouts import HATCH, LAYOUTS, project
from tests.lab import BIN, write
from tests.projects import commit, conda_channel, git, serving, wheel

LOOK = """
import importlib, importlib.metadata, json, os, sys
found = {"python": list(sys.version_info[:2])}
for each in importlib.metadata.distributions():
    name = each.metadata["Name"].replace("-", "_")
    if name.startswith("fmlx"):
        found[name] = each.version, importlib.import_module("_".join(name.split("_")[:2])).ORIGIN
print(json.dumps({**found, **{k: v for k, v in os.environ.items() if k.startswith("FMLX_")}}))
"""
INDEXES = {
    "a": {
        "one": ["1", "2", "3"],
        "two": ["1", "2", "3"],
        "top": ["1"],
        "old": ["2"],
        "cpu": ["1", "2"],
    },
    "b": {"one": ["0.5"], "old": ["1"], "cpu": ["1+cpu", "2+cpu"]},
}


def made(index, name, version):
    source, requires = f"ORIGIN = {index!r}", ["fmlx-one>=3"] * (name == "top")
    return f"fmlx_{name}-{version}-py3-none-any.whl", wheel(
        f"fmlx_{name}", version, source, requires
    )


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """Serves two indexes, a channel and a repository. Returns what the layouts' marks stand for."""
    site, source = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("source")
    for index, packages in INDEXES.items():
        for name, versions in packages.items():
            write(site / index / f"fmlx-{name}", dict(made(index, name, each) for each in versions))
    script = "etc/conda/activate.d/fmlx.sh"
    conda_channel(site / "c", [("fmlx-tool", v, {script: f"export FMLX_TOOL={v}\n"}) for v in "12"])
    for version in "12":
        text = project(name="fmlx-git").replace('"1"', f'"{version}"') + HATCH
        commit(write(source, {"pyproject.toml": text, "fmlx_git/__init__.py": "ORIGIN = 'git'"}))
        git(source, "tag", f"v{version}")
    git(site, "clone", "-q", "--bare", source, "g.git")
    git(site / "g.git", "update-server-info")
    with serving(site) as host:
        yield {
            **{f"@{name.upper()}@": f"http://{host}/{name}" for name in "abc"},
            "@G@": f"http://{host}/g.git",
            "@PLATFORM@": "linux-64" if platform.machine() == "x86_64" else "linux-aarch64",
            "@LOOK@": LOOK,
        }


def filled(value, words):
    text = json.dumps(value)
    for mark, word in words.items():
        text = text.replace(mark, json.dumps(word)[1:-1])
    return json.loads(text)


def run(folder, *command, **variables):
    """Returns its output, or None if it fails."""
    own = {k: v for k, v in os.environ.items() if k != "VIRTUAL_ENV"}
    own |= {**QUIET, "POETRY_VIRTUALENVS_IN_PROJECT": "true", "POETRY_KEYRING_ENABLED": "false"}
    own |= {
        "PATH": f"{sys.base_prefix}/bin:{os.environ['PATH']}",
        "POETRY_CACHE_DIR": f"{folder}/.cache",
    }
    done = subprocess.run(command, cwd=folder, env=own | variables, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return None if done.returncode else done.stdout


POETRY = (BIN / "uv", "tool", "run", "--quiet", "poetry")


def by_its_own_tool(tool, folder, arguments):
    look, env = ["python", "-P", "look.py"], folder / ".env-of-the-tool"
    if tool == "pip":
        run(folder, sys.executable, "-m", "venv", "--without-pip", env)
        steps = [
            [
                BIN / "uv",
                "tool",
                "run",
                "--quiet",
                "pip",
                "--python",
                env,
                "install",
                "--src",
                env / "src",
                *arguments,
            ]
        ]
        steps.append([env / "bin/python", *look[1:]])
    elif tool == "poetry":
        steps = [[*POETRY, "install", *arguments], [*POETRY, "run", *look]]
    elif tool == "conda":
        steps = [
            ["micromamba", "create", "-y", "-q", "-p", env, "-f", *arguments],
            ["micromamba", "run", "-p", env, *look],
        ]
    elif tool == "pixi":
        needs.need(shutil.which("pixi"), "pixi", "micromamba install pixi")
        steps = [["pixi", "run", *look]]
    else:
        steps = [[BIN / "uv", "run", *arguments, *(["look.py"] if tool == "script" else look)]]
    for step in steps:
        if (said := run(folder, *step)) is None:
            return "it fails"
    return json.loads(said.splitlines()[-1])


def by_us(lab, folder, layout, words):
    keys = filled({"environment": layout.environment, **layout.keys}, words)
    keys |= {"code": str(folder / keys["code"])} if "code" in keys else {}
    job = lab.client.submit(JobSpec.load(folder, command=["python", "-P", "look.py"], **keys))
    manifest = job.wait(280)
    print(manifest.message, manifest.notices)
    if manifest.reason == "environment_failed":
        return "it fails"
    return json.loads(lab.succeeded(job).logs())


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=pytest.mark.slow if each.quick else pytest.mark.differential)
        for n, each in LAYOUTS.items()
    ],
)
def test_the_job_gets_what_the_projects_own_tool_gives(lab, words, tmp_path, name):
    layout, code, seen = LAYOUTS[name], tmp_path / "code", []
    here = code / layout.folder
    if "@P@" in json.dumps(layout.files):
        words = {**words, "@P@": needs.second_python()}

    def put(edited, loose=">=1"):
        for path, text in layout.files.items():
            if text is None:
                write(code / path, dict(made("the code", "two", each) for each in "12"))
            else:
                marks = {**words, "@V@": "2" if path in edited else "1", "@LOOSE@": loose}
                write(code, {path: filled(text, marks).encode()})

    def lock(*arguments):
        tool = POETRY if layout.tool == "poetry" else [BIN / "uv"]
        assert run(here, *tool, "lock", *arguments, POETRY_VIRTUALENVS_CREATE="false") is not None

    def compare():
        copy = shutil.copytree(code, tmp_path / f"copy{len(seen)}") / layout.folder
        seen.append(by_its_own_tool(layout.tool, copy, filled(layout.arguments, words)))
        assert by_us(lab, here, layout, words) == seen[-1]

    write(here, {"look.py": LOOK})
    edited = []
    for loose in ("==1", ">=1") if layout.locked else ():
        put(edited, loose)
        lock()
    put(edited)
    compare()
    if layout.locked:
        lock("--regenerate" if layout.tool == "poetry" else "--upgrade")
        compare()
    for path in [path for path, text in layout.files.items() if "@V@" in (text or "")]:
        edited.append(path)
        put(edited)
        compare()
    assert seen[0] != "it fails"
    assert all(before != after for before, after in pairwise(seen)), "an edit changed nothing"
