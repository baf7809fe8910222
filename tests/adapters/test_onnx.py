import json

import numpy as np
import pytest
import torch
from PIL import Image

from outside_models import (
    as_array,
    assert_same_mask,
    built,
    define,
    failures,
    mask_of,
    normalised,
    photo,
    run,
    run_json,
    spec_of,
)
from segrepro.errors import InputError
from user_folders import make_folder, save

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

WEIGHT = np.array([[1, -1, 0], [0, 1, -1], [-1, 0, 1]], np.float32).reshape(3, 3, 1, 1)


def export(
    path,
    shape=("n", 3, "h", "w"),
    dtype=np.float32,
    steps=(),
    weight=WEIGHT,
    metadata=None,
    outputs=1,
    **saving,
):
    """A 1×1 convolution. `steps` are (operator, attributes), in which "Conv" stands for it."""
    helper, nodes = onnx.helper, []
    for index, (operator, attributes) in enumerate([("Cast", {"to": 1}), *(steps or [("Conv", {})])]):
        inputs = [f"v{index}", *(["weight"] if operator == "Conv" else [])]
        nodes.append(helper.make_node(operator, inputs, [f"v{index + 1}"], **attributes))
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info("v0", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)],
        [helper.make_empty_tensor_value_info(f"v{len(nodes) - back}") for back in range(outputs)],
        [onnx.numpy_helper.from_array(weight, "weight")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {key: json.dumps(value) for key, value in (metadata or {}).items()})
    onnx.save(model, path, **saving)
    return path


def definition(folder, more=""):
    return define(folder, f'adapter = "segrepro.adapters.onnx:Onnx"\n[parameters]\npath = "m.onnx"\n{more}')


def expected_mask(pixels):
    return torch.conv2d(pixels, torch.tensor(WEIGHT))[0].argmax(0)


@pytest.mark.filterwarnings("ignore")
def test_a_torch_export_gives_the_runtimes_masks_and_keeps_the_contract(tmp_path):
    torch.manual_seed(0)
    network = torch.nn.Conv2d(3, 3, 3, padding=1).eval()
    axes = {"image": {0: "n", 2: "h", 3: "w"}}
    pixels = normalised(photo())
    torch.onnx.export(
        network, (pixels,), tmp_path / "m.onnx", input_names=["image"], dynamic_axes=axes, dynamo=False
    )
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    [scores] = session.run(None, {"image": pixels.numpy()})
    toml = definition(tmp_path)
    assert_same_mask(mask_of(built(toml), photo()), torch.tensor(scores[0].argmax(0)))
    assert failures(built(toml), spec_of(toml)) == []


@pytest.mark.parametrize("back", [[], [("Transpose", {"perm": [0, 2, 3, 1]})]])
def test_a_channels_last_uint8_graph_gets_plain_pixels(tmp_path, back):
    steps = [("Transpose", {"perm": [0, 3, 1, 2]}), ("Conv", {}), *back]
    export(tmp_path / "m.onnx", ("n", "h", "w", 3), np.uint8, steps)
    assert_same_mask(mask_of(built(definition(tmp_path)), photo()), expected_mask(photo().float()))


@pytest.mark.parametrize(
    "ending",
    [
        [("ArgMax", {"axis": 1, "keepdims": 0})],
        [("ArgMax", {"axis": 1}), ("Cast", {"to": onnx.TensorProto.INT32})],
        [("ArgMax", {"axis": 1}), ("Cast", {"to": onnx.TensorProto.FLOAT})],
        [
            ("Transpose", {"perm": [0, 2, 3, 1]}),
            ("ArgMax", {"axis": 3}),
            ("Cast", {"to": onnx.TensorProto.UINT8}),
        ],
    ],
)
def test_a_graph_may_end_in_labels(tmp_path, ending):
    export(tmp_path / "m.onnx", steps=[("Conv", {}), *ending])
    assert_same_mask(mask_of(built(definition(tmp_path)), photo()), expected_mask(normalised(photo())))


def test_of_several_outputs_scores_are_taken_only_if_they_have_no_rival(tmp_path):
    expected = expected_mask(normalised(photo()))
    export(tmp_path / "m.onnx", steps=[("Conv", {}), ("ArgMin", {"axis": 1})], outputs=2)
    assert_same_mask(mask_of(built(definition(tmp_path)), photo()), expected)
    export(tmp_path / "m.onnx", steps=[("Conv", {}), ("Neg", {})], outputs=2)
    with pytest.raises(InputError, match=r"output = 'v3' takes.*output = 'v2' takes"):
        built(definition(tmp_path)).predict(photo())
    assert_same_mask(mask_of(built(definition(tmp_path, "output = 'v2'")), photo()), expected)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_graph_of_fixed_shape_takes_any_batch_of_any_size(tmp_path, batch):
    export(tmp_path / "m.onnx", (batch, 3, 45, 70))
    adapter, images = built(definition(tmp_path)), torch.cat([photo(seed=seed) for seed in range(3)])
    assert_same_mask(
        adapter.predict(images).scores["main"][2].argmax(0), expected_mask(normalised(images[2:]))
    )
    assert mask_of(adapter, photo(20, 31)).shape == (20, 31)


def test_preprocessing_travels_in_the_metadata_and_a_parameter_overrides_it(tmp_path):
    export(tmp_path / "m.onnx", metadata={"mean": [0.213, 0.5, 0.807], "std": [1, 1, 1]})
    for more, mean in ("", [0.213, 0.5, 0.807]), ("mean = [0.713, 0.5, 0.307]", [0.713, 0.5, 0.307]):
        ours = mask_of(built(definition(tmp_path, more)), photo())
        assert_same_mask(ours, expected_mask(normalised(photo(), mean, [1, 1, 1])))


def test_a_file_evaluates_and_predicts_with_no_definition(tmp_path):
    path, store = export(tmp_path / "m.onnx"), ("--store", tmp_path / "runs")
    expected = expected_mask(normalised(photo(), (0.5,), (0.5,))).numpy().astype(np.uint8)
    pets = make_folder(tmp_path / "pets", ids=expected)
    (pets / "images/val/c.jpg").unlink()
    image = save(pets / "images/val/c.png", as_array(photo()))
    statistics = ("--set", "mean=[0.5]", "--set", "std=[0.5]")
    assert run_json("evaluate", path, "--dataset", pets, *store, *statistics)["pacc"] > 99.5
    assert run_json("evaluate", path, "--dataset", pets, *store)["pacc"] < 99

    predict = ("predict", path, image, "--out", tmp_path / "out", *store, *statistics)
    assert "--classes" in run(*predict).stderr
    assert "scores 3 classes, and 4" in run(*predict, "--classes", 4).stderr
    [written] = run_json(*predict, "--classes", pets / "classes.txt")
    assert (np.asarray(Image.open(written["mask"])) == expected).mean() > 0.995


def test_a_class_list_in_the_metadata_is_checked(tmp_path):
    path = export(tmp_path / "m.onnx", metadata={"class_names": ["background", "dog", "cat"]})
    refused = run("evaluate", path, "--dataset", make_folder(tmp_path / "pets"), "--store", tmp_path / "runs")
    assert refused.exit_code == 2 and 'class 1 is "dog" in the model' in refused.stderr


def test_weights_beside_the_graph_are_part_of_the_key(tmp_path):
    apart = {"save_as_external_data": True, "location": "m.onnx.data", "size_threshold": 0}
    path = export(tmp_path / "m.onnx", **apart)
    command = ("evaluate", path, "--dataset", make_folder(tmp_path / "pets"), "--store", tmp_path / "runs")
    before = run_json(*command)["key"]
    (tmp_path / "m.onnx.data").write_bytes((-WEIGHT).tobytes())
    assert run_json(*command)["key"] != before
    with pytest.raises(InputError, match=r'data_path = "m\.onnx\.data"'):
        built(definition(tmp_path))


@pytest.mark.parametrize(
    ("graph", "more", "message"),
    [
        ({"steps": [("Conv", {}), ("ArgMax", {"axis": 2})]}, "", "before any argmax"),
        ({"steps": [("Conv", {}), ("ArgMax", {"axis": 3, "keepdims": 0})]}, "", "labels .* 3 classes"),
        ({"weight": np.ones((3, 3, 9, 9), np.float32)}, "", "margin = 4"),
        ({"dtype": np.int64}, "", "one input: a batch of images"),
        ({"dtype": np.uint8}, "mean = [0.5]", "Leave mean and std out"),
        ({"shape": ("n", 3, 32, "w")}, "", "size_multiple"),
        ({}, 'output = "v9"', 'unknown output "v9"'),
        ({"metadata": {"std": "wide"}}, "", "parameter std"),
        (None, "", "Cannot load"),
    ],
)
def test_faults_name_their_fix(tmp_path, graph, more, message):
    if graph is None:
        (tmp_path / "m.onnx").write_text("<html>")
    else:
        export(tmp_path / "m.onnx", **graph)
    with pytest.raises(InputError, match=message):
        built(definition(tmp_path, more)).predict(photo())


@pytest.mark.cuda
def test_a_runtime_without_cuda_is_refused_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    export(tmp_path / "m.onnx")
    adapter = built(definition(tmp_path))
    with pytest.raises(InputError, match=r"--device cpu, or install an onnxruntime-gpu"):
        adapter.predict(torch.zeros(1, 3, 8, 8, dtype=torch.uint8, device="cuda"))
