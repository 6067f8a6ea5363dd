"""Which file and which Python a job gets, and that the user is told (P4, P5, P6, P11, P15)."""

import json

import pytest

from fetchml_ray import JobSpec, Refused
from tests import needs
from tests.lab import Lab, python, write
from tests.projects import conda_channel, serving, wheel

VERSION = python("import sys; print(*sys.version_info[:2], sep='.')")
PROJECT = '[project]\nname = "own"\nversion = "1"\ndependencies = ["tiny"]\n'


@pytest.mark.parametrize(
    ("files", "chosen", "passed_over"),
    [
        (["setup.py"], "setup.py", None),
        (["conda.yaml"], "conda.yaml", None),
        (["pixi.toml"], "pixi.toml", None),
        (["requirements/train.txt"], None, "requirements/train.txt"),
        (["requirements.TXT"], None, "requirements.TXT"),
        (["pyproject.toml", "requirements.txt"], "pyproject.toml", "requirements.txt"),
        (["requirements.txt", "requirements-gpu.txt"], "requirements.txt", "requirements-gpu.txt"),
        (["environment.yml", "pixi.toml"], "environment.yml", "pixi.toml"),
    ],
)
def test_submit_names_the_file_that_it_chose_and_any_other(
    lab, tmp_path, files, chosen, passed_over
):
    texts = {"setup.py": "setup()", "pyproject.toml": PROJECT, "pixi.toml": "[workspace]"}
    texts |= dict.fromkeys(["conda.yaml", "environment.yml"], "dependencies: [python]")
    write(tmp_path, {name: texts.get(name, "tiny") for name in files})
    said = lab.cli("run", "--dry-run", tmp_path, "--", "true")
    lines = (said.stdout + said.stderr).splitlines()
    assert any(line.startswith("environment") and (chosen or "node") in line for line in lines), (
        lines
    )
    named = [line for line in lines if "--dependencies" in line]
    assert [f"`--dependencies {passed_over}`" in line for line in named] == [True] * bool(
        passed_over
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        {".python-version": "@\n"},
        {"pyproject.toml": '[project]\nname = "own"\nversion = "1"\nrequires-python = "==@.*"'},
        {"setup.cfg": "[options]\npython_requires = ==@.*"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_the_projects_python_is_found_wherever_it_is_declared(lab, tmp_path, files):
    other = needs.second_python()
    write(tmp_path, {name: text.replace("@", other) for name, text in files.items()})
    said = lab.cli("run", tmp_path, "--", *VERSION)
    assert said.stdout == f"{other}\n"
    (line,) = [each for each in said.stderr.splitlines() if "environment:" in each]
    assert other in line
    assert next(iter(files)) in line


def test_two_versions_that_disagree_are_refused(lab, tmp_path):
    write(
        tmp_path,
        {".python-version": "3.10", "pyproject.toml": PROJECT + 'requires-python = ">=3.12"'},
    )
    with pytest.raises(
        Refused, match=r"\.python-version asks for Python 3\.10, and pyproject\.toml"
    ):
        lab.submit("true", code=tmp_path)


@pytest.mark.slow
def test_a_python_that_the_node_lacks_is_fetched_or_the_job_says_where_it_looked(tmp_path):
    needs.need_podman()
    with Lab(tmp_path, {"UV_PYTHON_DOWNLOADS": "never"}) as lab:
        pid = lab.up().client.status()["driver_pid"]
        assert lab.run(VERSION, environment={"python": "3.9"}).logs() == "3.9\n"
        message = lab.submit("true", environment={"python": "3.99"}).wait(200).message
        assert all(word in message for word in ("3.99 is not on", "PATH", "pyenv", "conda:")), (
            message
        )
        assert lab.client.status()["driver_pid"] == pid


@pytest.mark.slow
def test_a_conda_file_that_cannot_be_solved_says_why(lab, tmp_path):
    conda_channel(tmp_path / "site", [("fmlx-tool", "1", {"bin/tool": "true"})])
    with serving(tmp_path / "site") as host:
        text = f"channels: [http://{host}, nodefaults]\ndependencies: [fmlx-tool=7]"
        manifest = lab.submit("true", code=write(tmp_path / "code", {"conda.yaml": text})).wait(200)
    assert manifest.reason == "environment_failed"
    assert "fmlx-tool" in manifest.message
    assert "does not exist" in manifest.message


def test_a_path_of_the_machine_that_froze_the_list_is_explained(lab, tmp_path):
    write(tmp_path, {"requirements.txt": "six @ file:///croot/six_1709/work"})
    with pytest.raises(Refused, match=r"pip list --format=freeze"):
        lab.submit("true", code=tmp_path)


def test_a_no_break_space_is_named_at_its_line(tmp_path):
    write(tmp_path, {"fetchml.yaml": "command: x\nresources:\n\u00a0 cpus: 1\n".encode()})
    with pytest.raises(Refused, match=r"3.*no-break space"):
        JobSpec.load(tmp_path)


@pytest.mark.slow
def test_an_mlproject_runs_its_entry_point_with_its_parameters_and_packages(lab, tmp_path):
    files = {
        "MLproject": """
            name: wine
            python_env: python_env.yaml
            entry_points:
              main:
                parameters: {alpha: {type: float, default: 0.5}, data: path}
                command: "python train.py {alpha} {data}"
              other: {command: "echo other"}
        """,
        "python_env.yaml": "dependencies: ['-r requirements.txt']",
        "requirements.txt": "./tiny-1-py3-none-any.whl",
        "tiny-1-py3-none-any.whl": wheel("tiny"),
        "train.py": "import sys, tiny; print(sys.argv[1:])",
    }
    project = write(tmp_path, files) / "MLproject"
    assert "add --param data=VALUE" in lab.cli("run", project, code=125).stderr
    said = lab.cli("run", project, "--param", "data=a b; c", "--param", "seed=3").stdout
    assert said == "tiny 1\n['0.5', 'a b; c', '--seed', '3']\n"
    assert lab.cli("run", project, "--entry-point", "other").stdout == "other\n"


@pytest.mark.slow
def test_init_writes_a_job_file_that_runs(lab, tmp_path):
    files = {"train.py": "print('trained')", "util.py": "", ".gitignore": "data/", "data/x": "1"}
    write(tmp_path, files)
    lab.cli("init", cwd=tmp_path)
    assert "# snapshot: ./data" in (tmp_path / "fetchml.yaml").read_text()
    assert lab.cli("run", cwd=tmp_path).stdout == "trained\n"
    assert "--force" in lab.cli("init", cwd=tmp_path, code=2).stderr


def test_set_reaches_any_key(lab, tmp_path):
    keys = ["stop.signal=SIGINT", "env.A=x=y", "sandbox.capabilities=[SYS_PTRACE]", "retries=2"]
    flags = [each for key in keys for each in ("--set", key)]
    id = json.loads(lab.cli("submit", "--json", *flags, "--", "true").stdout)["id"]
    spec = lab.client.get_job(id).manifest().job_spec()
    assert (spec.stop.signal, spec.env, spec.retries) == ("SIGINT", {"A": "x=y"}, 2)
    assert spec.sandbox.capabilities == ["SYS_PTRACE"]
    assert "signal" in lab.cli("submit", "--set", "stop.signl=SIGINT", "--", "true", code=2).stderr
