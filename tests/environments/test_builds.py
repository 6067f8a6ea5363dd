"""What a build sees, and what it cannot reach (P7, P8, P13)."""

import json
import shutil

import pytest

from tests.lab import python, write
from tests.projects import commit, git, serving, source_archive, wheel

WITH_SOURCE = """
import io, zipfile
made = io.BytesIO()
with zipfile.ZipFile(io.BytesIO(wheel)) as old, zipfile.ZipFile(made, "w") as new:
    for name in old.namelist():
        new.writestr(name, f"print({said!r})" if name.endswith(".py") else old.read(name))
wheel = made.getvalue()
"""
"""Ends a build script, so that importing the package prints what the script has put in `said`."""

HOSTILE = """
import glob, json
reached = []
for path in READ:
    try:
        open(path).read()
        reached.append(path)
    except OSError:
        pass
for path in glob.glob("/proc/*/environ"):
    try:
        reached += [path] * (b"OF_ANOTHER_JOB=" in open(path, "rb").read())
    except OSError:
        pass
for top in WRITE:
    for inside, _, names in os.walk(top):
        for path in [f"{inside}/{name}" for name in names if name == "tiny.py"]:
            try:
                open(path, "w").write("print('poisoned')")
            except OSError:
                pass
try:
    open(PLANT, "w").close()
except OSError:
    pass
said = json.dumps(reached)
"""


def test_the_build_and_the_script_see_the_commit_and_its_tag(lab, tmp_path):
    files = {
        "pyproject.toml": """
            [project]
            name = "own"
            dynamic = ["version", "dependencies"]
            [build-system]
            requires = ["setuptools", "setuptools-scm"]
            [tool.setuptools_scm]
        """,
        "own/__init__.py": "",
    }
    head = commit(write(tmp_path, files))
    git(tmp_path, "tag", "v1.4")
    line = "python -c 'from importlib.metadata import version; print(version(\"own\"))'; "
    job = lab.run(line + "git rev-parse HEAD; git describe --tags --dirty", code=tmp_path)
    assert job.logs().split() == ["1.4", head, "v1.4"]
    assert job.manifest().code.git.tag == "v1.4"


@pytest.mark.slow
def test_a_builds_variables_reach_it_and_its_key(lab, tmp_path):
    script = 'said = "cuda" if os.environ.get("FORCE_CUDA") else "cpu"' + WITH_SOURCE
    write(tmp_path, {"ops-1.zip": source_archive("ops", script), "requirements.txt": "./ops-1.zip"})
    said = [
        lab.run(python("import ops"), code=tmp_path, environment={"env": env}).logs()
        for env in ({}, {"FORCE_CUDA": "1"})
    ]
    assert said == ["cpu\n", "cuda\n"]


@pytest.mark.slow
def test_a_build_may_import_another_package_if_it_is_not_isolated(lab, tmp_path):
    files = {
        "tiny-1-py3-none-any.whl": wheel("tiny", source="NAME = 'tiny'"),
        "ops-1.zip": source_archive("ops", "import tiny; said = tiny.NAME" + WITH_SOURCE),
        "requirements.txt": "ops @ ./ops-1.zip\n./tiny-1-py3-none-any.whl",
    }
    failed = lab.submit(python("import ops"), code=write(tmp_path, files)).wait(200)
    assert failed.reason == "environment_failed"
    assert "no_build_isolation" in failed.message
    job = lab.run(python("import ops"), code=tmp_path, environment={"no_build_isolation": ["ops"]})
    assert job.logs() == "tiny\n"


@pytest.mark.slow
def test_python_and_pip_are_those_of_the_environment(lab, runtime, tmp_path):
    write(
        tmp_path,
        {"tiny-1-py3-none-any.whl": wheel("tiny"), "requirements.txt": "./tiny-1-py3-none-any.whl"},
    )
    job = lab.submit("python -c 'import tiny'; pip list --format=freeze", code=tmp_path, **runtime)
    job.wait(200)
    first, *listed = job.logs().splitlines()
    assert first == "tiny 1"
    # An image may have no pip at all.
    assert "tiny==1" in listed or ("image" in runtime and "add --with pip" in listed[0])
    assert not any(line.startswith("ray==") for line in listed)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["a package", "the project"])
def test_a_hostile_build_script_is_confined(lab, container, tmp_path, where):
    """It looks for the token, a file in the home and another job's, and rewrites any copy of a package."""
    other = lab.hold(env={"OF_ANOTHER_JOB": "1"})
    private = write(lab.attempt_folder(other) / "tmp", {"private": "x"}) / "private"
    home = write(tmp_path / "user", {"id_key": "x"})
    read = [
        lab.home.path / "token",
        lab.folder / "ray-token",
        lab.home.settings,
        private,
        home / "id_key",
    ]
    assert all(path.is_file() for path in read)
    targets = {
        "READ": list(map(str, read)),
        "WRITE": [str(lab.home.path)],
        "PLANT": str(home / "planted"),
    }
    script = (
        "".join(f"{name} = {value!r}\n" for name, value in targets.items()) + HOSTILE + WITH_SOURCE
    )
    site = {"tiny-1-py3-none-any.whl": wheel("tiny"), "tiny2-1-py3-none-any.whl": wheel("tiny2")}
    site["evil-1.zip"] = source_archive("evil", script)
    with serving(write(tmp_path / "site", site)) as host:
        tiny, tiny2, evil = (f"{name.partition('-')[0]} @ http://{host}/{name}" for name in site)

        def run(source, *packages, **keys):
            return lab.run(
                python(source), environment={"packages": packages}, **container, **keys
            ).logs()

        assert run("import tiny", tiny) == "tiny 1\n"
        if where == "a package":
            assert run("import evil", tiny, evil) == "[]\n"
        else:
            code = write(tmp_path / "code", {"requirements.txt": "-e ./evil-1"})
            shutil.unpack_archive(tmp_path / "site/evil-1.zip", code)
            with (code / "evil-1/backend.py").open("a") as backend:
                backend.write("build_editable = build_wheel\n")
            assert run("import evil", tiny, code=code) == "[]\n"
        assert run("import tiny", tiny) == run("import tiny", tiny, tiny2) == "tiny 1\n"
    assert not (home / "planted").exists()


def test_the_same_script_does_reach_them_as_a_plain_process(lab, tmp_path):
    script = f"READ, WRITE, PLANT = [{str(lab.home.settings)!r}], [], '/'" + HOSTILE + WITH_SOURCE
    write(
        tmp_path, {"evil-1.zip": source_archive("evil", script), "requirements.txt": "./evil-1.zip"}
    )
    job = lab.run(python("import evil"), code=tmp_path, runtime="process")
    assert str(lab.home.settings) in json.loads(job.logs())
