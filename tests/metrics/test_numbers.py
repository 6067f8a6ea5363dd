"""Values in the log and the metrics file are right, or refused with a notice."""

import json
import math

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fetchml_ray.agent.metrics.numbers import read_quantity, step_of
from fetchml_ray.client import call
from tests.metrics.reading import Task

WORD, DIGITS, REST = r"x: (\S+)", r"x: ([\d.]+)", r"x: (.*)"
quick = settings(max_examples=150, derandomize=True, deadline=None)


def read_log(tmp_path, log, pattern):
    task = Task(tmp_path, {"x": pattern})
    task.folder.log.write_text(log + "\n")
    return task.read(ended=True).get("x"), task.notices


def read_file(tmp_path, *lines):
    task = Task(tmp_path)
    task.metrics_file.write_text("".join(f"{line}\n" for line in lines))
    return task.read(ended=True), task.notices


@pytest.mark.parametrize(
    ("line", "pattern", "value"),
    [
        ("{x: np.float64(0.125), y: 1}", WORD, 0.125),
        ("{x: np.float32(0.875)}", WORD, 0.875),
        ("x: np.int64(-3)", WORD, -3),
        ("x: np.float64(nan)", WORD, None),
        ("x: tensor(0.5000)", WORD, 0.5),
        ("x: tensor(2., device='cuda:0', grad_fn=<MeanBackward0>)", WORD, 2),
        ("x: tensor(1.5e-03, device='cuda:1', dtype=torch.float16)", REST, 0.0015),
        ("x: tensor([0.25])", WORD, 0.25),
        ("x: Array(0.5, dtype=float32)", WORD, 0.5),
        ("x: tf.Tensor(0.5, shape=(), dtype=float32)", REST, 0.5),
        ("x: <tf.Tensor: shape=(), dtype=float32, numpy=0.5>", REST, 0.5),
        ("x: Decimal('0.5')", WORD, 0.5),
        ("{x: '0.6931', y: '1'}", WORD, 0.6931),
        ("[3it/s, x: 0.5]", WORD, 0.5),
        ("x: [0.5]", WORD, 0.5),
        ("x: 0.5.", WORD, 0.5),
        ("x: 0.5.", DIGITS, 0.5),
        ("x: 0.5,acc=0.9", WORD, 0.5),
        ('{"x":0.5,"acc":0.9}', r'"x":(\S+)', 0.5),
        ("x: 0.5 | acc: 0.9", REST, 0.5),
        ("x: \u22120.5", WORD, -0.5),
        ("x: -inf", WORD, None),
        ("x: 95.5%,", WORD, 95.5),
        ("x: (95%)", WORD, 95),
        ("x: 12ms", WORD, 12),
        ("x: 1.5k tokens", r"x: ([\d.]+)k", 1.5),
        ("x: 1e-05", DIGITS, 1e-5),
        ("x: 1e-05 done", DIGITS + ".*done", 1e-5),
        ("x: 0.75", r"x: (\d+)", 0.75),
        ("x: 3/10", r"x: (\d+)", 3),
        ("epoch-3", r"epoch-(\d+)", 3),
        ("epoch3", r"epoch(\d+)", 3),
        ("x: 1,234.5", WORD, 1234.5),
        ("x: 1,234.5", DIGITS, 1234.5),
        ("x: 1,234.5 done", DIGITS + ".*done", 1234.5),
        ("x: -12,345,678, next", WORD, -12345678),
        ("x: 0.5,123", DIGITS, 0.5),
        ("x: 1,0.5", DIGITS, 1),
        ("7,100.5", r"^(\d+),", 7),
        ("7,100.5", r"^\d+,([\d.]+)", 100.5),
    ],
)
def test_a_number_in_the_log_is_read_whole(tmp_path, line, pattern, value):
    assert read_log(tmp_path, line, pattern) == ([(1, value)], [])


@pytest.mark.parametrize(
    ("line", "pattern"),
    [
        *((f"x: {text}", WORD) for text in ("None", "n/a", "3/10", "00:12", "1.2.3", "0x1f")),
        *((f"x: {text}", WORD) for text in ("0.5±0.1", "0.5+/-0.1", "2027-01-02", "1m30s", "1e")),
        *((f"x: {text}", WORD) for text in ("top1", "<0.001", "info", "1+2j", "\u0663", "log(2)")),
        *((f"x: {text}", each) for text in ("0,5", "1,2345", "1.234,5") for each in (WORD, DIGITS)),
        *((f"x: {text}", each) for text in ("1.5k", "2M", "1m30s") for each in (WORD, DIGITS)),
        ("x: tensor([0.5, 0.6])", WORD),
        ("x: [0.5, 0.6]", WORD),
        ("x: [0.5 0.6]", WORD),
        ("x: 0.5 (0.6)", REST),
        ("x: np.float64(0.125)", r"x: \D*(\d+)"),
        ("x: -0.5", r"x:.*?([\d.]+)"),
        ("x: 12.5", r"x:.*(\d+\.\d+)"),
        ("1e-05 left", r"([\d.]+) left"),
        ("1e-05 left", r"([-\d.]+) left"),
        ("1,234.5 ms", r"([\d.]+) ms"),
    ],
)
def test_text_in_the_log_that_is_not_one_number_gets_a_notice(tmp_path, line, pattern):
    points, (notice,) = read_log(tmp_path, line, pattern)
    assert points is None
    assert "'x'" in notice and "not plainly one number" in notice


@pytest.mark.parametrize("pattern", [WORD, DIGITS])
@pytest.mark.parametrize(
    ("first", "other"), [("900ms", "1.2s"), ("900%", "0.9"), ("900it/s", "2s/it"), ("900", "1GB")]
)
def test_a_metric_keeps_the_unit_of_its_first_value(tmp_path, first, other, pattern):
    task = Task(tmp_path, {"x": pattern})
    for lines in (f"x: {first}\n", f"x: {first}\nx: {other}\nx: {first}\n"):
        task.folder.log.write_text(lines)
        history = task.read()
    assert history == {"x": [(1, 900), (2, 900)]}
    assert "one unit" in task.notices[0]


def test_nan_has_no_unit(tmp_path):
    log = "x: nan\nx: 5%\nx: nan"
    assert read_log(tmp_path, log, WORD) == ([(1, None), (2, 5), (3, None)], [])


@pytest.mark.parametrize(
    ("step", "group", "expected"),
    [("1,000", r"\S+", 1000), ("1,000", r"\d+", 1000), ("7/9", r"\d+", 7), ("20:", r"\S+", 20)]
    + [(step, r"\S+", None) for step in ("1.5", "2k", "7/9", "9" * 30)]
    + [("1.5", r"\d+", None)],
)
def test_a_step_in_the_log_is_a_whole_number_or_gets_a_notice(tmp_path, step, group, expected):
    points, notices = read_log(tmp_path, f"x: 0.5 at {step}", rf"x: (\S+) at (?P<step>{group})")
    assert (points, len(notices)) == ([(expected or 1, 0.5)], 0 if expected else 1)


def test_the_metrics_file_may_hold_numbers_as_text_and_nested_objects(tmp_path):
    line = {"step": "10", "a": "0.5", "b": "tensor(2.)", "c": [3], "val": {"d": 4}, "e": None}
    history, notices = read_file(
        tmp_path, "\ufeff" + json.dumps(line) + "\r", '{"step": 2e1, "a": NaN}'
    )
    assert history == {
        "a": [(10, 0.5), (20, None)],
        "b": [(10, 2)],
        "c": [(10, 3)],
        "val.d": [(10, 4)],
    }
    assert notices == []


@pytest.mark.parametrize("value", ['"hunter2"', '"0,5"', '"1.5k"', "[1, 2]", '""', "9" * 400])
def test_another_value_in_the_metrics_file_is_named_and_costs_no_neighbour(tmp_path, value):
    history, (notice,) = read_file(tmp_path, f'{{"bad": {value}, "good": 1}}')
    assert history == {"good": [(1, 1)]}
    assert "'bad'" in notice and value not in notice


@pytest.mark.parametrize("step", ["2.5", '"last"', "NaN", "1e30", "[]"])
def test_a_step_in_the_metrics_file_is_never_rounded(tmp_path, step):
    history, (notice,) = read_file(tmp_path, f'{{"a": 5, "step": {step}}}')
    assert history == {"a": [(1, 5)]}
    assert "steps" in notice


def test_notices_about_values_are_bounded(tmp_path):
    assert len(read_file(tmp_path, json.dumps({f"n{n}": "text" for n in range(500)}))[1]) == 10


def test_a_metrics_file_that_is_overwritten_is_read_again_from_its_start(tmp_path):
    task = Task(tmp_path)
    for text in ('{"a": 0.51}\n', "", '{"a": 0', '{"a": 0.25}\n', '{"a": 1}\n'):
        task.metrics_file.write_text(text)
        history = task.read()
    assert history == {"a": [(1, 0.51), (2, 0.25), (3, 1)]}
    assert "overwritten" in task.notices[0]


def test_a_metrics_file_that_is_written_again_with_more_lines_counts_each_once(tmp_path):
    task, text = Task(tmp_path), ""
    for number in range(1, 6):
        text += json.dumps({"a": number}) + " " * 400 + "\n"
        for size in (0, 5, len(text) // 2, len(text)):
            task.metrics_file.write_text(text[:size])
            history = task.read()
    assert (history, task.notices) == ({"a": [(n, n) for n in range(1, 6)]}, [])


def test_a_function_may_return_arrays_that_hold_one_number(tmp_path, monkeypatch):
    task = Task(tmp_path)
    monkeypatch.setenv("FETCH_ML_METRICS_FILE", str(task.metrics_file))
    call._report({"a": numpy.array(0.5), "b": numpy.ones(1), "many": numpy.ones(2)}, None)
    assert task.read() == {"a": [(1, 0.5)], "b": [(1, 1)]}


@quick
@given(st.floats(), st.sampled_from([float, numpy.float64, lambda value: repr(value)]))
def test_any_float_is_read_back_from_its_repr(value, kind):
    number = read_quantity(repr(kind(value)) + ",").number
    assert number == value or (math.isnan(number) and math.isnan(value))


@quick
@given(st.text("0123456789.,_e-+()[]' %kntsorfa", max_size=12))
def test_any_text_is_read_or_refused_and_agrees_with_python(text):
    quantity = read_quantity(text)
    assert step_of(text) is None or step_of(text) == quantity.number
    try:
        value = float(text)
    except ValueError:
        return
    assert quantity is None or repr(quantity.number) == repr(value)
