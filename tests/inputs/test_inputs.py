import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import convnet, mlp, one, onnx_chain, onnx_file
from onnx import TensorProto, helper
from PIL import Image
from safetensors.torch import save_file

import workbench as wb
from workbench.core import trees
from workbench.core.signature import Signature, Spec

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
shapes = st.lists(st.integers(0, 4), max_size=5)
nested = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.builds(torch.randn, shapes),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


@quick
@given(nested)
def test_any_nesting_survives_flattening_and_a_saved_signature(tree):
    slots = lambda tree: trees.map_tensors(Spec.of, tree)  # noqa: E731
    signature = Signature.from_json(Signature(["x"], trees.leaves({"x": slots(tree)}), slots(tree)).to_json())
    flat = signature.flatten({"x": tree})
    signature.check(flat)
    assert repr(signature.unflatten(flat.values())) == repr(tree)


@quick
@given(shapes, st.sampled_from("FC"))
def test_a_view_reads_as_numpy_does_at_any_rank(shape, order):
    buffer = np.arange(math.prod(shape), dtype=np.float32)
    view = wb.inputs.strided(buffer, shape, order=order)
    assert np.array_equal(view.numpy(), buffer.reshape(shape, order=order))
    assert not buffer.size or np.shares_memory(view.numpy(), buffer)


@quick
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), min_size=1, max_size=4), st.integers(1, 60))
def test_a_view_is_refused_exactly_when_it_overruns(dimensions, length):
    shape, strides = zip(*dimensions, strict=True)
    buffer = torch.arange(-5, 200)[5 : 5 + length]  # its storage goes on beyond it
    last = sum((size - 1) * stride for size, stride in dimensions)
    if last >= length:
        with pytest.raises(wb.WorkbenchError, match=f"needs {last + 1} elements"):
            wb.inputs.strided(buffer, shape, strides=strides)
    else:
        view = wb.inputs.strided(buffer, shape, strides=strides)
        assert view.max() == last and trees.clone(view).stride() == strides and torch.equal(trees.clone(view), view)


def test_columns_are_padded_to_128_bytes():
    assert wb.inputs.columns(torch.zeros(96), (4, 3)).stride() == (1, 32)
    assert wb.inputs.columns(np.zeros(999), (17, 2, 3)).stride() == (1, 32, 64)
    with pytest.raises(wb.WorkbenchError, match="cannot share"):
        wb.inputs.columns(np.zeros(99)[::-1], (4, 2))


@pytest.mark.parametrize("name", ["bool", "int8", "int64", "ulonglong", "uint16", "float16", "complex64", "bfloat16"])
def test_arrays_of_every_type_share_their_memory(name):
    array = np.ones(4, name)
    assert np.shares_memory(trees.as_array(wb.inputs.strided(array, (2, 2))), array)


def test_bags():
    assert [x.tolist() for x in wb.inputs.bags([[], [3, 1], [], []])] == [[3, 1], [0, 0, 2, 2]]
    assert wb.inputs.bags([[]])[0].dtype == torch.int64
    torch.testing.assert_close(wb.inputs.random_bags(9, 5, seed=1), wb.inputs.random_bags(9, 5, seed=1))
    with pytest.raises(wb.WorkbenchError, match="Bag 1"):
        wb.inputs.bags([[1], [1.5]])


def test_a_radius_graph_matches_brute_force():
    positions, batch = torch.rand(60, 3), torch.randint(3, (60,))
    near = (torch.cdist(positions, positions) <= 0.4) & (batch[:, None] == batch) & ~torch.eye(60, dtype=torch.bool)
    assert torch.equal(wb.inputs.radius_graph(positions, 0.4, batch), near.nonzero().T.flip(0))
    assert wb.inputs.radius_graph(positions, 0).shape == (2, 0)


def test_random_inputs_follow_the_signature(tmp_path):
    ids = {name: (["batch", "tokens"], TensorProto.INT64) for name in ("input_ids", "attention_mask")}
    path = onnx_file(tmp_path / "f.onnx", [helper.make_node("Mul", list(ids), ["y"])], ids, {"y": ids["input_ids"]})
    made = wb.inputs.random(path, sizes={"tokens": 5})
    assert made["input_ids"].shape == (2, 5) and made["attention_mask"].all()
    assert torch.equal(made["input_ids"], wb.inputs.random(path, sizes={"tokens": 5})["input_ids"])
    assert wb.inputs.random(convnet())["input"].shape == (2, 3, 224, 224)
    assert any("little about int8" in note for note in one(path, None).notes)
    for sizes, message in [
        ({"tokens": 10**13}, "GB of memory"),
        ({"token": 1}, "choices are"),
        ({"batch": -1}, "whole"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.inputs.random(path, sizes=sizes)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": torch.ones(1, 32)}, r"no input 'x'.*t0: float32 \[batch, 32\]"),
        (torch.ones(32), r"float32 \[32\].*float32 \[batch, 32\]"),
        (torch.ones(1, 31), r"\[1, 31\].*\[batch, 32\]"),
        (torch.ones(1, 32).long(), "int64.*float32"),
        ((torch.ones(1, 32),) * 2, "Got 2 inputs"),
        (np.broadcast_to(np.float32(1), (10**12, 32)), "GB of memory"),
    ],
)
def test_a_wrong_input_is_shown_beside_what_the_model_expects(inputs, message, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.compare(onnx_chain(tmp_path / "chain.onnx"), inputs)


def test_a_torch_model_rejects_wrong_inputs_before_anything_is_built():
    with pytest.raises(wb.WorkbenchError, match=r"takes \(input\) and was given \(x\)"):
        wb.compare(mlp(), {"x": torch.ones(2, 16)})
    with pytest.raises(wb.WorkbenchError, match=r"rejects inputs \(input: float32 \[2, 15\]\).*16x32"):
        wb.compare(mlp(), torch.ones(2, 15), backends=["aoti"])


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "named.npz", "x.safetensors", "X.PT"])
def test_inputs_from_files(name, tmp_path):
    model, x, path = mlp(), torch.randn(2, 16), tmp_path / name
    write = {
        "x.npy": lambda: np.save(path, np.asfortranarray(x.numpy().astype(">f8"))),
        "x.npz": lambda: np.savez(path, x.double().numpy()),
        "named.npz": lambda: np.savez(path, input=x.numpy()),
        "x.safetensors": lambda: save_file({"input": x}, path),
        "X.PT": lambda: torch.save((x,), path),
    }
    write[name]()
    result = one(model, path, "eager")
    torch.testing.assert_close(result.outputs, model(x))
    assert any("float64" in note for note in result.notes) == (name in ("x.npy", "x.npz"))
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(wb.WorkbenchError, match=name):
        wb.inputs.from_file(path)


def test_pictures_as_people_save_them(tmp_path):
    upright = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6) * 10)
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.save(tmp_path / "grey.PNG")
    upright.convert("RGBA").save(tmp_path / "rgba.png")
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(np.asarray(upright).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for clutter in ("._grey.png", "Thumbs.db", "notes.txt"):
        (tmp_path / clutter).write_text("not a picture")
    expected = torch.arange(24.0).view(4, 6).expand(4, 3, 4, 6) * 10 / 255
    torch.testing.assert_close(wb.inputs.from_file(tmp_path), expected)


@pytest.mark.parametrize(("dtype", "white"), [("float32", 1), ("float32", 255), ("int32", 255), ("int32", 65535)])
def test_a_float_or_32_bit_picture_keeps_its_contrast(dtype, white, tmp_path):
    pixels = np.linspace(0, white, 64).astype(dtype).reshape(8, 8)
    Image.fromarray(pixels).save(tmp_path / "ramp.tiff")
    for batch in (wb.inputs.from_file(tmp_path / "ramp.tiff"), wb.inputs.pictures([np.dstack([pixels] * 3)])):
        torch.testing.assert_close(batch[0, 0].flatten(), torch.linspace(0, 1, 64), atol=0.01, rtol=0)


@pytest.mark.parametrize("ends", [(-1.0, 1.0), (0.0, 4.0), (0.0, 3000.0), (0.0, math.nan), (0, 2**30), (-1000, 200)])
def test_a_picture_with_no_clear_white_is_refused(ends, tmp_path):
    Image.fromarray(np.array([ends], "int32" if isinstance(ends[0], int) else "float32")).save(tmp_path / "odd.tiff")
    with pytest.raises(wb.WorkbenchError, match="odd.tiff has 32-bit"):
        wb.inputs.from_file(tmp_path / "odd.tiff")


def test_edge_cases_are_labelled_and_keep_ids_valid():
    inputs = {"x": torch.randn(2, 6), "ids": torch.randint(2, 9, (2, 6)), "mask": torch.ones(2, 6).long()}
    cases = {case.label: case for case in wb.inputs.edge_cases(inputs, sizes={"batch": [1, 5]})}
    assert len(cases) == 8 and not cases["zeros"]["x"].any() and torch.equal(cases["zeros"]["ids"], inputs["ids"])
    assert cases["padded masks"]["mask"].tolist() == [[1, 1, 1, 0, 0, 0]] * 2
    assert {x.shape for x in cases["size 5 along batch"].values()} == {(5, 6)}
    assert cases["ties"]["x"].unique().numel() <= 3


def test_a_failure_names_its_edge_case_and_a_rejected_one_is_skipped():
    def model(x):
        assert x.any(), "silence"
        return x * x

    x = torch.randn(8)
    result = one(model, x, "eager", "fp16", more_inputs=wb.inputs.edge_cases(x))
    assert result.status == "differs" and "(large magnitudes)" in result.reason
    assert any("Skipped" in note and "zeros" in note for note in result.notes)
