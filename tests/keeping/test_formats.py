"""What a file's own bytes say about whether it is whole."""

import io
import json
import pickle
import tempfile
from typing import get_args

import joblib
import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fetchml_ray.agent.outputs.formats import read_format
from fetchml_ray.model.outputs import Form
from tests.keeping.saving import safetensors, torch_file, zipped


def evidence(name, data):
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        return read_format(file.fileno(), name, len(data))


def saved_by(save):
    save(stream := io.BytesIO())
    return stream.getvalue()


WHOLE = {
    "last.pt": (torch_file(1), "sealed"),
    "model.zip": (zipped({"a": "b" * 99}), "sealed"),
    "model.safetensors": (safetensors(1), "sized"),
    "state.json": (json.dumps({"a": [1.5, {"b": "c"}], "loss": float("nan")}, indent=1), "sealed"),
    "state.pkl": (pickle.dumps({"w": list(range(50)), "name": "a.b."}), "sealed"),
    "w.npy": (saved_by(lambda to: numpy.save(to, numpy.ones((4, 5)))), "sized"),
    "w.npz": (saved_by(lambda to: numpy.savez(to, w=numpy.ones(9))), "ended"),
    "model.joblib": (saved_by(lambda to: joblib.dump({"w": numpy.arange(9.0)}, to)), "closed"),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_file_is_proven_and_no_start_of_it_is(name):
    data, form = WHOLE[name]
    data = data if isinstance(data, bytes) else data.encode()
    assert evidence(name, data).form == form
    forms = [evidence(name, data[:size]).form for size in range(len(data))]
    assert not {"sealed", "sized"} & set(forms)
    assert forms[-1] == "torn"


def test_a_zip_that_an_exception_closed_early_is_torn():
    assert evidence("last.pt", torch_file(1, tensors=3, written=2)).form == "torn"


def test_the_end_of_a_zip_inside_a_cut_one_proves_nothing():
    data = zipped({"inner.pt": (inner := torch_file(1)), "more": "x" * 99})
    assert evidence("a.zip", data[: data.index(inner) + len(inner)]).form not in ("sealed", "ended")


@pytest.mark.parametrize(
    ("data", "form"),
    [
        (b'{"loss": 1}\n{"loss": 0.5}\n{"lo', "lines"),
        (b"{'step': 1}", None),
        (b"[2027-01-01 10:00] started", None),
        (b"[" * 100_000, None),
        (pickle.dumps("header") + b"raw bytes after it", None),
        (b"\x80\x02\xff and anything", None),
    ],
    ids=["JSON lines", "a printed dict", "a log", "deep", "a pickle and more", "not a pickle"],
)
def test_what_only_begins_like_a_format_is_not_called_torn(data, form):
    assert evidence("state.ckpt", data).form == form


def test_a_pickle_is_never_run(tmp_path):
    data = b"\x80\x02cos\nmkdir\nV" + bytes(tmp_path / "ran") + b"\n\x85R."
    for name, content in (("a.pkl", data), ("a.pt", zipped({"a/data.pkl": data}))):
        assert evidence(name, content).form == "sealed"
    assert not (tmp_path / "ran").exists()


def test_an_index_names_its_shards():
    index = json.dumps({"weight_map": {"a": "m-1.bin", "b": "m-2.bin", "c": "m-1.bin"}}).encode()
    assert evidence("model.bin.index.json", index).needs == ("m-1.bin", "m-2.bin")
    assert evidence(".metadata", pickle.dumps(["__0_0.distcp"])).needs == ("__0_0.distcp",)


@settings(max_examples=300)
@given(st.sampled_from(sorted(WHOLE)), st.data())
def test_a_damaged_file_never_raises(name, data):
    content = WHOLE[name][0]
    content = bytearray(content if isinstance(content, bytes) else content.encode())
    for at in data.draw(st.lists(st.integers(0, len(content) - 1), max_size=6)):
        content[at] = data.draw(st.sampled_from([0, 1, 48, 127, 255]))
    assert evidence(name, bytes(content)).form in (None, *get_args(Form))
