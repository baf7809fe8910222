import json
import shutil

import pytest
import torch
from PIL import Image

from outside_models import (
    Trap,
    as_array,
    assert_same_mask,
    built,
    define,
    failures,
    mask_of,
    photo,
    run,
    run_json,
    spec_of,
)
from segrepro.adapters.support.weights import save_weights
from segrepro.errors import InputError
from segrepro.planning.bindings import Request
from segrepro.protocols import Trainable
from segrepro.workflows.models import refer
from user_folders import make_folder, write

transformers = pytest.importorskip("transformers")

NAMES = {0: "background", 1: "cat", 2: "dog"}
SEGFORMER = {
    "hidden_sizes": [8, 8, 8, 8],
    "depths": [1, 1, 1, 1],
    "num_attention_heads": [1, 1, 1, 1],
    "decoder_hidden_size": 16,
    "initializer_range": 0.3,
}


def save_segformer(folder):
    torch.manual_seed(0)
    config = transformers.SegformerConfig(**SEGFORMER, id2label=NAMES)
    network = transformers.SegformerForSemanticSegmentation(config).eval()
    size = {"height": 64, "width": 48}
    processor = transformers.SegformerImageProcessor(
        size=size, image_mean=[0.3, 0.5, 0.7], image_std=[0.2] * 3
    )
    with torch.no_grad():
        logits = network(**processor(as_array(photo()), return_tensors="pt")).logits
        network.decode_head.classifier.bias -= logits.mean((0, 2, 3))
    for part in network, processor:
        part.save_pretrained(folder)
    return network, processor


def save_mask2former(folder):
    torch.manual_seed(0)
    stages = [f"stage{stage}" for stage in range(1, 5)]
    backbone = transformers.SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_features=stages)
    widths = ("feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim", "dim_feedforward")
    config = transformers.Mask2FormerConfig(
        backbone_config=backbone,
        encoder_layers=1,
        decoder_layers=2,
        num_attention_heads=2,
        num_queries=6,
        id2label=NAMES,
        **dict.fromkeys(widths, 32),
    )
    network = transformers.Mask2FormerForUniversalSegmentation(config).eval()
    processor = transformers.Mask2FormerImageProcessor(size={"shortest_edge": 50, "longest_edge": 100})
    for name, weight in network.named_parameters():
        if weight.dim() > 1 and any(
            part in name for part in ("queries_features", "mask_", "class_predictor")
        ):
            torch.nn.init.normal_(weight, std=0.3)
    with torch.no_grad():  # random queries would all vote for one class
        queries = network(**processor(as_array(photo()), return_tensors="pt")).class_queries_logits
        network.class_predictor.bias -= queries.mean((0, 1))
    for part in network, processor:
        part.save_pretrained(folder)
    return network, processor


@pytest.fixture(scope="module")
def segformer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("segformer")
    save_segformer(folder)
    return folder


@pytest.fixture
def saved(segformer, tmp_path):
    return shutil.copytree(segformer, tmp_path / "saved")


def definition(folder, kind="SegFormer", more=""):
    text = f'adapter = "segrepro.adapters.transformers:{kind}"\n[parameters]\npath = "saved"\n{more}'
    return define(folder, text)


def edit_config(folder, **changes):
    write(folder / "config.json", json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(("kind", "save"), [("SegFormer", save_segformer), ("Mask2Former", save_mask2former)])
def test_it_gives_the_librarys_masks_and_keeps_the_contract(tmp_path, kind, save):
    network, processor = save(tmp_path / "saved")
    toml = definition(tmp_path, kind)
    ours, images = built(toml), photo()
    with torch.no_grad():
        outputs = network(**processor(Image.fromarray(as_array(images)), return_tensors="pt"))
    [expected] = processor.post_process_semantic_segmentation(outputs, [images.shape[2:]])
    assert_same_mask(mask_of(ours, images), expected)
    assert ours.class_names == tuple(NAMES.values())
    assert isinstance(ours, Trainable) == (kind == "SegFormer")
    assert failures(ours, spec_of(toml)) == []


def test_the_catalogs_model_keeps_the_contract_and_builds_offline():
    assert failures(built("segformer"), spec_of("segformer")) == []
    full = built("segformer", classes=150, pretrained=False, profile="paper")
    assert sum(weight.numel() for weight in full.parameters()) == pytest.approx(
        3.8e6, abs=0.05e6
    )  # the paper's


def test_a_checkpoint_needs_neither_its_source_nor_its_definition(saved, tmp_path):
    toml = definition(tmp_path)
    ours = built(toml)
    save_weights(ours, tmp_path / "w.safetensors", spec_of(toml), NAMES.values())
    shutil.rmtree(saved)
    rebuilt = refer(Request(tmp_path / "runs"), str(tmp_path / "w.safetensors")).load(3)
    assert_same_mask(mask_of(rebuilt, photo()), mask_of(ours, photo()), agreement=1)


def test_a_hub_name_loads_from_the_hubs_cache(saved, tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, revision = tmp_path / "cache/models--someone--tiny", "0" * 40
    shutil.copytree(saved, repository / "snapshots" / revision)
    write(repository / "refs/main", revision)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    expected = mask_of(built(definition(tmp_path)), photo())
    toml = definition(tmp_path, more='hub = "someone/tiny"')
    assert_same_mask(mask_of(built(toml, path=""), photo()), expected, agreement=1)
    with pytest.raises(InputError, match="cannot load someone/absent"):
        built(toml, path="", hub="someone/absent")


def test_a_folder_evaluates_with_no_definition_and_only_on_its_own_classes(saved, tmp_path):
    common = ("evaluate", saved, "--store", tmp_path / "runs", "--dataset")
    assert run_json(*common, make_folder(tmp_path / "pets"))["images"] == 1
    others = make_folder(tmp_path / "others", classes="background\ndog\ncat\n")
    refused = run(*common, others)
    assert refused.exit_code == 2 and 'class 1 is "cat" in the model and "dog"' in refused.stderr


def test_a_head_starts_at_random_only_when_asked_and_is_never_evaluated_so(saved, tmp_path):
    with pytest.raises(InputError, match=r"no trained decode_head\.classifier.*new_head"):
        built(definition(tmp_path), classes=4)
    toml = definition(tmp_path, more="new_head = true")
    fresh, whole = built(toml, classes=4), built(toml)
    assert all(map(torch.equal, fresh.trunks()[0].parameters(), whole.trunks()[0].parameters()))
    assert fresh.predict(photo(64, 96)).scores["main"].shape == (1, 4, 16, 24)
    with pytest.raises(InputError, match="no weights of its own"):
        refer(Request(tmp_path / "runs"), str(toml))


def test_an_imagenet_encoder_loads_and_one_of_another_size_does_not(tmp_path):
    classifier = transformers.SegformerForImageClassification(transformers.SegformerConfig(**SEGFORMER))
    classifier.save_pretrained(tmp_path)
    adapter = built("segformer", path=str(tmp_path), config=SEGFORMER)
    assert all(map(torch.equal, adapter.trunks()[0].parameters(), classifier.segformer.parameters()))
    with pytest.raises(InputError, match="does not fit this architecture"):
        built("segformer", path=str(tmp_path), config=SEGFORMER | {"depths": [1, 2, 1, 1]})


def test_a_config_brings_no_code(saved, tmp_path):
    write(saved / "own.py", f"import os\nos.mkdir({str(tmp_path / 'ran')!r})")
    edit_config(
        saved,
        auto_map={"AutoConfig": "own.Config", "AutoModelForSemanticSegmentation": "own.Model"},
        **dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "not an implementation"),
    )
    adapter = built(definition(tmp_path))
    assert adapter.network.config._attn_implementation in ("eager", "sdpa")
    assert "auto_map" not in adapter.resolved["config"]
    edit_config(saved, model_type="own")
    with pytest.raises(InputError, match="not a segformer"):
        built(definition(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_weights_that_are_absent_or_pickled_code_are_an_error(saved, tmp_path):
    (saved / "model.safetensors").unlink()
    with pytest.raises(InputError, match="transformers cannot load"):
        built(definition(tmp_path))
    torch.save({"weight": Trap(tmp_path / "ran")}, saved / "pytorch_model.bin")
    with pytest.raises(InputError, match="transformers cannot load"):
        built(definition(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_folder_without_preprocessing_needs_it_spelled_out(saved, tmp_path):
    (saved / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="give `preprocessor`"):
        built(definition(tmp_path))
    adapter = built(definition(tmp_path, more="preprocessor = { size = { height = 32, width = 40 } }"))
    assert adapter.predict(photo()).scores["main"].shape == (1, 3, 8, 10)
