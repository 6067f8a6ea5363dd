"""git gives the same answers in a job's copy of the code as in the project folder."""

import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fetchml_ray.content import repository
from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.content.capture import Capture, capture
from fetchml_ray.content.code_folder import WORK_TREE, write_code
from fetchml_ray.content.git_index import fill_in
from fetchml_ray.content.pack import open_source
from fetchml_ray.system.units import MB
from tests.lab import write
from tests.projects import commit, git

QUESTIONS = [
    # These come first, since `status` and `describe` refresh the index.
    "diff-index --quiet HEAD --",
    "diff",
    "diff HEAD",
    "diff --cached --stat",
    "status --porcelain",
    "describe --tags --always --dirty",
    "describe",
    "rev-parse HEAD --abbrev-ref HEAD",
    "rev-list --count HEAD",
    "log --format=%h%an%s",
    "ls-files",
    "config remote.origin.url",
]


def answers(folder, questions=QUESTIONS):
    done = (
        subprocess.run(["git", "-C", folder, *each.split()], capture_output=True)
        for each in questions
    )
    return {each: (run.returncode, run.stdout) for each, run in zip(questions, done, strict=True)}


def outside(folder, questions=QUESTIONS):
    git(folder, "status")
    return answers(folder, questions)


def staged(project, target, extra=None):
    """Returns the workspace that a job of this project gets."""
    store, code = BlobStore(target / "store"), capture(project, 100 * MB)
    stand_in = Capture().plus(repository.repository_for(project, code.tree)[1] | (extra or {}))
    for source in (code.sources | stand_in.sources).values():
        store.add(b"".join(open_source(source)[1]))
    write_code(store, code.tree.id, stand_in.tree.id, target / "code")
    return target / "code"


@pytest.fixture
def project(tmp_path):
    files = {"train.py": "one\n", "src/model.py": "model\n", "figure é.png": "picture\n"}
    folder = write(tmp_path / "project", files | {".fetchmlignore": "*.png\nleft/\n"})
    commit(folder)
    git(folder, "remote", "add", "origin", "https://example.org/lab/model.git")
    git(folder, "tag", "-am", "First", "v1")
    return folder


def edit_and_stage(project):
    write(project, {"train.py": "two\n", "new.py": "new\n", "untracked": ""})
    git(project, "add", "train.py", "new.py")
    write(project, {"train.py": "six\n"})
    (project / "src/model.py").unlink()


def tag_lightly(project):
    for number in (2, 3):
        commit(write(project, {"train.py": str(number), "left/data": "x"}))
        git(project, "tag", f"light{number}")


def link_and_filter(project):
    (project / "link").symlink_to(project / "train.py")
    git(project, "config", "filter.upper.clean", "tr a-z A-Z")
    commit(write(project, {".gitattributes": "*.big filter=upper\n", "weights.big": "lower\n"}))


def ignore_by_own_rules(project):
    write(project.parent, {"ignore": ".idea/\n"})
    git(project, "config", "core.excludesFile", str(project.parent / "ignore"))
    git(project, "update-index", "--assume-unchanged", "train.py")
    write(project, {".idea/settings": "", "train.py": "local\n"})


def change_settings(project):
    for name, value in (("filemode", "false"), ("abbrev", "12"), ("splitIndex", "true")):
        git(project, "config", f"core.{name}", value)
    git(project, "config", "index.version", "4")
    (project / "train.py").chmod(0o755)
    git(project, "checkout", "-q", "--detach")


@pytest.mark.parametrize(
    "change",
    [
        lambda _: None,
        edit_and_stage,
        tag_lightly,
        link_and_filter,
        ignore_by_own_rules,
        change_settings,
    ],
)
@pytest.mark.parametrize("room", [0, MB])
def test_a_job_gets_the_same_answers(project, tmp_path, monkeypatch, change, room):
    monkeypatch.setattr(repository, "_MAX_UNCHANGED_BYTES", room)
    change(project)
    assert answers(staged(project, tmp_path)) == outside(project)


@pytest.mark.parametrize("dirty", [False, True])
def test_submodules_and_other_repositories_inside_answer_for_themselves(project, tmp_path, dirty):
    commit(write(tmp_path / "deep", {"deep.py": ""}))
    commit(write(tmp_path / "lib", {"lib.py": "lib\n", "logo.png": "picture"}))
    git(tmp_path / "lib", "submodule", "add", "-q", "../deep", "third/deep")
    commit(tmp_path / "lib")
    git(project, "submodule", "add", "-q", str(tmp_path / "lib"), "my lib")
    git(project, "submodule", "add", "-q", str(tmp_path / "deep"), "left/deep")
    git(project, "submodule", "update", "-q", "--init", "--recursive")
    commit(project)
    if dirty:
        write(project, {"my lib/lib.py": "changed\n"})
        commit(write(project / "clone", {"own.py": ""}))
    code = staged(project, tmp_path)
    for inner in ["my lib/third/deep", "my lib", "."] + ["clone"] * dirty:
        assert answers(code / inner) == outside(project / inner), inner
    listing = ["submodule", "foreach", "-q", "--recursive", "git rev-parse HEAD"]
    assert git(code, *listing).split() == git(project, *listing).split()[1:]
    assert (
        git(code / "my lib", "submodule", "status")[:41]
        == git(project / "my lib", "submodule", "status")[:41]
    )


@pytest.mark.parametrize("how", [["--depth", "1"], ["--sparse"]])
def test_shallow_and_sparse_clones(project, tmp_path, how):
    tag_lightly(project)
    git(tmp_path, "clone", "-q", *how, f"file://{project}", "clone")
    assert answers(staged(tmp_path / "clone", tmp_path)) == outside(tmp_path / "clone")


def test_a_repository_with_longer_ids(tmp_path):
    project = write(tmp_path / "project", {"a": "1", "b": "2"})
    git(project, "init", "-q", "--object-format=sha256")
    commit(project)
    assert answers(staged(project, tmp_path)) == outside(project)


def test_a_project_that_is_part_of_a_repository(project, tmp_path):
    commit(write(project, {"src/.fetchmlignore": "*.png", "src/a.png": "picture"}))
    write(project, {"src/new.py": ""})
    git(project, "add", "src/new.py")
    code = staged(project / "src", tmp_path)
    questions = ["diff", "status --short", "describe --dirty", "rev-parse HEAD", "ls-files"]
    assert answers(code, questions) == outside(project / "src", questions)


def test_changes_that_are_not_sent_are_named_and_their_content_stays_behind(project, tmp_path):
    commit(write(project, {"large": "x" * (MB + 1)}))
    write(project, {"figure é.png": "a newer picture\n", "large": "small\n"})
    git(project, "remote", "set-url", "origin", "https://me:hunter2@example.org/model.git")
    code = staged(project, tmp_path)
    questions = ["diff HEAD --name-status", "describe --dirty"]
    assert answers(code, questions) == outside(project, questions)
    assert git(code, "diff", "HEAD").count("not sent with the job") == 3
    everything = "cat-file --batch-all-objects --batch"
    assert b"picture" not in answers(code, [everything])[everything][1]
    assert git(code, "remote", "get-url", "origin") == "https://example.org/model.git"


def test_what_the_job_changes_at_once_is_seen_and_can_be_committed(project, tmp_path):
    (project / "figure é.png").unlink()
    commit(project)
    code = staged(project, tmp_path)
    for folder in (project, code):
        write(folder, {"src/model.py": "MODEL\n"})
    assert answers(code) == outside(project)
    git(code, "commit", "-qam", "From the job")
    assert git(code, "rev-parse", "HEAD~") == git(project, "rev-parse", "HEAD")


@pytest.mark.parametrize("path", ["..", "away", ".", "missing"])
def test_a_git_file_is_written_only_into_a_folder_of_the_code(project, tmp_path, path):
    (project / "away").symlink_to(tmp_path)
    code = staged(project, tmp_path, {f"modules/0/{WORK_TREE}": path.encode()})
    assert (code / ".git").is_dir() and not os.path.lexists(tmp_path / ".git")


@given(st.binary(max_size=150))
def test_any_index_is_completed_or_refused(rest):
    index = b"DIRC\0\0\0\3\0\0\0\2" + rest
    try:
        assert fill_in(index, "sha1", None, ())[:-20] == index[:-20]
    except ValueError:
        return
