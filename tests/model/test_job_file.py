"""A job file is read as it was meant, or refused with the cause."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fetchml_ray import JobSpec, Refused
from fetchml_ray.model.spec.command import fill, split_command
from fetchml_ray.system.units import GB, format_duration, parse_duration, parse_size

CLEAN = "command: python train.py --lr {lr}\nparams: {lr: 1e-3, tag: '007'}\nname: größe\n"


def load(folder, content):
    (folder / "fetchml.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return JobSpec.load(folder)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.rstrip(),
        "---\n" + CLEAN,
    ],
)
def test_a_file_as_editors_save_it_equals_the_clean_one(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, CLEAN)


def test_a_parameter_is_a_number_and_reaches_the_script_as_typed(tmp_path):
    spec = load(tmp_path, CLEAN)
    assert spec.params == {"lr": 0.001, "tag": "007"}
    assert spec.param_text() == {"lr": "1e-3", "tag": "007"}
    assert spec.changed(params={"lr": 0.5}).param_text()["lr"] == "0.5"


@pytest.mark.parametrize("memory", ["8Gi", "8 GB", "8G", "8gb", "8192MiB"])
@pytest.mark.parametrize("timeout", ["90m", "1:30:00", "1h30m", "1.5 hours", "5400"])
def test_units(tmp_path, memory, timeout):
    spec = load(tmp_path, f"command: a\ntimeout: {timeout}\nresources:\n  memory: {memory}\n")
    assert (spec.resources.memory, spec.timeout) == (8 * GB, 5400)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("command: a\nresorces: {}", "line 2: resorces: unknown key; did you mean 'resources'"),
        ("command: a\ngpus: 1", "it belongs under 'resources'"),
        ("command: a\nresources: {memory: 8}", "add a unit"),
        ("command: a\nresources: {memory: 8 bananas}", "not a size"),
        ("command: a\nresources: {gpus: 1.5}", "whole GPUs"),
        ("command: a\ntimeout: 1:30", "ambiguous"),
        ("command: a && b", "shell"),
        ("command: a > out", "shell"),
        ("command: a 'b", "quotation"),
        ("command: a\ncommand: b", "given twice"),
        ("command: a\nshell: b", "not both"),
        ("command: a\nenv:\n\tA: b", "Indent with spaces"),
        ("command: a\nworkdir: ../x", "inside the project"),
        ("command: a\nruntime: process\nimage: x", "no image"),
        ("command: a\nname: caf\xe9".encode("latin-1"), "UTF-8"),
        ("", "nothing to run"),
        ("- a", "key: value"),
        pytest.param("a: " + "[" * 5000, "line 1", id="deep"),
        pytest.param("#" * 300_000, "over the limit", id="large"),
        pytest.param(
            "k0: &k0 [a]\n"
            + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]\n" for n in range(12)),
            "over 20000 values",
            id="aliases",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, content, words):
    with pytest.raises(Refused) as refusal:
        load(tmp_path, content)
    assert words in str(refusal.value)


@given(
    st.lists(
        st.sampled_from(
            [*"{}[]:,-#&*!|>'\"\n\t ", "command", "params", "env", "resources", "1", "a"]
        ),
        max_size=25,
    )
)
def test_any_text_is_read_or_refused(tmp_path_factory, parts):
    try:
        spec = load(tmp_path_factory.getbasetemp(), "command: a\n" + "".join(parts))
    except Refused as refusal:
        assert str(refusal)
    else:
        assert JobSpec.model_validate(spec.model_dump()) == spec


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\\")), max_size=6))
def test_quoted_arguments_split_back(arguments):
    assert split_command(shlex.join(["run", *arguments])) == ["run", *arguments]


@given(st.text())
def test_a_value_is_never_read_as_a_placeholder(value):
    assert fill("{a} ${a} {c}", {"a": value + "{b}", "b": "no"}) == value + "{b} ${a} {c}"


@given(st.integers(0, 3599), st.integers(1, 10**4))
def test_printed_amounts_read_back(seconds, gigabytes):
    assert parse_duration(format_duration(seconds)) == seconds
    assert parse_size(f"{gigabytes} GiB") == gigabytes * GB
