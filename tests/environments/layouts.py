"""Small projects in the layouts that real repositories have. `@V@` marks a version that a test edits."""

from dataclasses import dataclass, field

HATCH = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
SETUPTOOLS = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
OWN = "ORIGIN = 'the code'"
MAIN = "--index-url @A@\n"
UV_INDEX = '[[tool.uv.index]]\nname = "a"\nurl = "@A@"\n'
POETRY_SOURCE = '[[tool.poetry.source]]\nname = "a"\nurl = "@A@"\n'
CHANNELS = "channels: [@C@, conda-forge, nodefaults]\n"
EXTRA = {"indexes": ["@A@"]}


@dataclass
class Layout:
    tool: str
    files: dict
    arguments: list = field(default_factory=list)
    """What the tool is told, beside its usual command."""
    environment: dict = field(default_factory=dict)
    """The same, as the job's keys."""
    folder: str = "."
    keys: dict = field(default_factory=dict)
    locked: bool = False
    quick: bool = False


def project(*dependencies, name="fmlx-own", more=""):
    return f'[project]\nname = "{name}"\nversion = "1"\ndependencies = {list(dependencies)!r}\n{more}\n'


def library(folder, name, *dependencies):
    return {
        f"{folder}/pyproject.toml": project(*dependencies, name=name.replace("_", "-")) + HATCH,
        f"{folder}/{name}/__init__.py": OWN,
    }


def pip(text, **files):
    return Layout("pip", {"requirements.txt": text, **files}, ["-r", "requirements.txt"])


def poetry(dependencies, more="", **keys):
    text = f'[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\npython = "^3.10"\n{dependencies}\n'
    return Layout(
        "poetry", {"pyproject.toml": text + more + POETRY_SOURCE, **keys.pop("files", {})}, **keys
    )


LAYOUTS = {
    "pins": Layout(
        "pip",
        {"requirements.txt": MAIN + "fmlx-two==@V@\nfmlx-top"},
        ["-r", "requirements.txt"],
        quick=True,
    ),
    "includes and constraints": Layout(
        "pip",
        {
            "requirements.txt": MAIN + "-r more/base.txt\n-c more/pins.txt",
            "more/base.txt": "-r deeper.txt\nfmlx-two",
            "more/deeper.txt": "fmlx-one==@V@",
            "more/pins.txt": "fmlx-two==@V@",
        },
        ["-r", "requirements.txt"],
    ),
    "an extra index with an old version": Layout(
        "pip",
        {"requirements.txt": MAIN + "--extra-index-url @B@\nfmlx-old\nfmlx-one==@V@"},
        ["-r", "requirements.txt"],
        quick=True,
    ),
    "an extra index with a local build": pip(MAIN + "--extra-index-url @B@\nfmlx-cpu==@V@"),
    "markers": pip(
        MAIN + "fmlx-one==@V@ ; sys_platform == 'linux'\nfmlx-two ; sys_platform == 'win32'"
    ),
    "an option after a pin": pip(MAIN + "fmlx-cpu==@V@ --index-url @B@"),
    "wheels in the project": Layout(
        "pip",
        {"requirements.txt": "--no-index\n-f wheels\nfmlx-two==@V@", "wheels": None},
        ["-r", "requirements.txt"],
    ),
    "a wheel by its address": pip(
        "fmlx-one @ @B@/fmlx-one/fmlx_one-0.5-py3-none-any.whl\n" + MAIN + "fmlx-two==@V@"
    ),
    "an editable repository": pip("--extra-index-url @A@\n-e git+@G@@v@V@#egg=fmlx-git"),
    "a repository at a tag": pip("--extra-index-url @A@\nfmlx-git @ git+@G@@v@V@"),
    "an editable library beside the job": Layout(
        "pip",
        {
            "app/requirements.txt": "--extra-index-url @A@\n-e ../lib",
            **library("lib", "fmlx_lib", "fmlx-one==@V@"),
        },
        ["-r", "requirements.txt"],
        folder="app",
        keys={"code": "..", "workdir": "app"},
    ),
    "a folder of requirements": Layout(
        "pip",
        {"requirements/train.txt": MAIN + "fmlx-one==@V@", "requirements/docs.txt": "fmlx-two"},
        ["-r", "requirements/train.txt"],
        {"file": "requirements/train.txt"},
    ),
    "setup.py": Layout(
        "pip",
        {
            "setup.py": "from setuptools import setup\nsetup(name='fmlx-own', version='1', packages=['fmlx_own'],"
            " install_requires=open('needs.txt').read().split(), extras_require={'more': ['fmlx-two==@V@']})",
            "needs.txt": "fmlx-one==@V@",
            "fmlx_own/__init__.py": OWN,
        },
        ["--extra-index-url=@A@", "-e", ".[more]"],
        {**EXTRA, "extras": ["more"]},
        quick=True,
    ),
    "setup.cfg": Layout(
        "pip",
        {
            "setup.cfg": "[metadata]\nname = fmlx-own\nversion = 1\n[options]\npackages = find:\n"
            "install_requires =\n  fmlx-one==@V@\n",
            "pyproject.toml": SETUPTOOLS,
            "fmlx_own/__init__.py": OWN,
        },
        ["--extra-index-url=@A@", "-e", "."],
        EXTRA,
    ),
    "dynamic dependencies": Layout(
        "pip",
        {
            "pyproject.toml": '[project]\nname = "fmlx-own"\nversion = "1"\ndynamic = ["dependencies"]\n'
            '[tool.setuptools]\npackages = ["fmlx_own"]\n'
            '[tool.setuptools.dynamic]\ndependencies = {file = ["lists/runtime.txt"]}\n'
            + SETUPTOOLS,
            "lists/runtime.txt": "fmlx-one==@V@",
            "fmlx_own/__init__.py": OWN,
        },
        ["--extra-index-url=@A@", "-e", "."],
        EXTRA,
    ),
    "a package folder of another name": Layout(
        "pip",
        {
            "pyproject.toml": project("fmlx-one==@V@", name="fmlx-own-pytorch") + SETUPTOOLS,
            "fmlx_own/__init__.py": OWN,
        },
        ["--extra-index-url=@A@", "-e", "."],
        EXTRA,
    ),
    "a dependency group for pip": Layout(
        "pip",
        {
            "pyproject.toml": project("fmlx-top")
            + HATCH
            + '[dependency-groups]\ntrain = ["fmlx-two==@V@"]\nx = ["fmlx-old"]',
            "src/fmlx_own/__init__.py": OWN,
        },
        ["--extra-index-url=@A@", "-e", ".", "--group=train"],
        {**EXTRA, "groups": ["train"]},
    ),
    "uv without a lock": Layout(
        "uv",
        {
            "pyproject.toml": project("fmlx-one==@V@")
            + UV_INDEX
            + '[dependency-groups]\ndev = ["fmlx-two"]'
        },
    ),
    "uv with a lock": Layout(
        "uv",
        {"pyproject.toml": project("fmlx-one==@V@", "fmlx-two@LOOSE@") + UV_INDEX},
        locked=True,
        quick=True,
    ),
    "uv with an explicit index": Layout(
        "uv",
        {
            "pyproject.toml": project("fmlx-cpu==@V@", "fmlx-one")
            + '[[tool.uv.index]]\nname = "b"\nurl = "@B@"\nexplicit = true\n'
            + UV_INDEX
            + '[tool.uv.sources]\nfmlx-cpu = {index = "b"}'
        },
    ),
    "uv with two indexes": Layout(
        "uv",
        {
            "pyproject.toml": project("fmlx-old", "fmlx-two==@V@")
            + '[[tool.uv.index]]\nurl = "@B@"\n'
            + UV_INDEX
        },
    ),
    "uv with extras and groups": Layout(
        "uv",
        {
            "pyproject.toml": project(
                more='optional-dependencies = {gpu = ["fmlx-one==@V@"], no = ["fmlx-old"]}'
            )
            + UV_INDEX
            + '[dependency-groups]\ntrain = ["fmlx-two"]'
        },
        ["--extra=gpu", "--group=train"],
        {"extras": ["gpu"], "groups": ["train"]},
    ),
    "uv with path and git sources": Layout(
        "uv",
        {
            "pyproject.toml": project("fmlx-lib", "fmlx-git")
            + UV_INDEX
            + '[tool.uv.sources]\nfmlx-lib = {path = "lib", editable = true}\nfmlx-git = {git = "@G@", tag = "v@V@"}',
            **library("lib", "fmlx_lib", "fmlx-two==@V@"),
        },
    ),
    "uv with overrides": Layout(
        "uv",
        {
            "pyproject.toml": project("fmlx-top")
            + '[tool.uv]\noverride-dependencies = ["fmlx-one==@V@"]\n'
            + UV_INDEX
        },
    ),
    "a member of a uv workspace": Layout(
        "uv",
        {
            "pyproject.toml": '[tool.uv.workspace]\nmembers = ["packages/*"]\n'
            "[tool.uv.sources]\nfmlx-lib = {workspace = true}\n" + UV_INDEX,
            **library("packages/app", "fmlx_own", "fmlx-lib", "fmlx-one==@V@"),
            **library("packages/lib", "fmlx_lib", "fmlx-two==@V@"),
            **library("packages/other", "fmlx_other", "fmlx-old"),
        },
        folder="packages/app",
    ),
    "uv with another Python": Layout(
        "uv", {"pyproject.toml": project("fmlx-one==@V@") + UV_INDEX, ".python-version": "@P@\n"}
    ),
    "a range of Pythons": Layout(
        "uv",
        {"pyproject.toml": project("fmlx-one==@V@", more='requires-python = "==@P@.*"') + UV_INDEX},
    ),
    "a script's header": Layout(
        "script",
        {
            "look.py": '# /// script\n# dependencies = ["fmlx-one==@V@"]\n# [[tool.uv.index]]\n# url = "@A@"\n# ///\n@LOOK@',
            "requirements.txt": "fmlx-two",
        },
        quick=True,
    ),
    "poetry without a lock": poetry(
        'fmlx-one = "@V@"', '[tool.poetry.group.dev.dependencies]\nfmlx-two = "*"\n'
    ),
    "poetry with a lock": poetry('fmlx-one = "@V@"\nfmlx-two = "@LOOSE@"', locked=True),
    "poetry with an explicit source": poetry(
        'fmlx-cpu = {version = "@V@", source = "b"}\nfmlx-old = "*"',
        '[[tool.poetry.source]]\nname = "b"\nurl = "@B@"\npriority = "explicit"\n',
    ),
    "poetry with an optional group and a library": poetry(
        'fmlx-lib = {path = "lib", develop = true}',
        '[tool.poetry.group.gpu]\noptional = true\n[tool.poetry.group.gpu.dependencies]\nfmlx-one = "@V@"\n'
        '[[tool.poetry.source]]\nname = "PyPI"\npriority = "supplemental"\n',
        files=library("lib", "fmlx_lib"),
        arguments=["--with=gpu"],
        environment={"groups": ["gpu"]},
    ),
    "environment.yml with activation": Layout(
        "conda",
        {
            "environment.yml": CHANNELS
            + "dependencies: [python=3.12, fmlx-tool=@V@]\nvariables: {FMLX_SET: there}"
        },
        ["environment.yml"],
    ),
    "conda.yaml with a pip section": Layout(
        "conda",
        {
            "conda.yaml": CHANNELS
            + "dependencies:\n- python=3.12\n- pip\n- pip:\n  - --index-url @A@\n  - -r more.txt",
            "more.txt": "fmlx-one==@V@",
        },
        ["conda.yaml"],
    ),
    "pixi": Layout(
        "pixi",
        {
            "pixi.toml": '[workspace]\nchannels = ["@C@", "conda-forge"]\nplatforms = ["@PLATFORM@"]\nconda-pypi-map = {}\n'
            '[dependencies]\npython = "3.12.*"\nfmlx-tool = "==@V@"\n[pypi-options]\nindex-url = "@A@"\n'
            '[pypi-dependencies]\nfmlx-top = "*"\n[activation.env]\nFMLX_SET = "there"'
        },
    ),
}
