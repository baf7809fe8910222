import copy
import json
import re
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from outside_models import (
    Trap,
    as_array,
    assert_same_mask,
    built,
    calibrated,
    define,
    failures,
    mask_of,
    photo,
    run,
    run_json,
    spec_of,
)
from segrepro.adapters.support.build import build
from segrepro.adapters.support.weights import load_weights, save_tensors, save_weights, stored_spec
from segrepro.adapters.transformers import adapter_for
from segrepro.errors import InputError
from segrepro.protocols import Trainable
from segrepro.workflows.models import resolve_model
from segrepro.workflows.request import Request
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


VIT = {
    "hidden_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 16,
}
HEADS = {"intermediate_size": 16, "use_auxiliary_head": False}
STAGES = {"depths": [1] * 4, "out_features": [f"stage{stage}" for stage in range(1, 5)]}
SWIN = {"backbone_config": {"model_type": "swin", "embed_dim": 8, "num_heads": [1] * 4, **STAGES}}
RESNET = {"backbone_config": {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8] * 4, **STAGES}}
DETR = {"d_model": 128, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 6}
DETR |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
ONEFORMER = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 6, "query_dec_layers": 1}
ONEFORMER |= dict.fromkeys(["conv_dim", "mask_dim", "hidden_dim", "dim_feedforward"], 32)
SQUARE, WIDE = {"size": {"height": 64, "width": 64}}, {"size": {"shortest_edge": 64, "longest_edge": 999}}
WINDOWS = {"size": {"shortest_edge": 64, "longest_edge": None}, "do_split_image": True}
FAMILIES = {
    "upernet": (RESNET | {"hidden_size": 8, "auxiliary_in_channels": 8}, "Segformer", SQUARE),
    "beit": (VIT | HEADS | {"out_indices": [1, 2, 3, 4]}, "Beit", SQUARE),
    "dpt": (VIT | {"backbone_out_indices": [0, 1, 2, 3], "neck_hidden_sizes": [8] * 4}, "DPT", SQUARE),
    "mobilevitv2": ({"width_multiplier": 0.25, "aspp_out_channels": 8}, "MobileViT", {"size": 64}),
    "maskformer": (SWIN | {"decoder_config": DETR | {"model_type": "detr"}}, "MaskFormer", WIDE),
    "detr": (RESNET | DETR, "Detr", WIDE),
    "oneformer": (SWIN | ONEFORMER, "OneFormer", WIDE),
    "eomt": (VIT | {"num_queries": 6, "num_blocks": 2}, "Eomt", WINDOWS),
}


@pytest.mark.parametrize("model_type", FAMILIES)
@torch.no_grad()
def test_each_family_gives_the_librarys_scores(tmp_path, model_type):
    """Scores and not masks, since most of these random networks would label every pixel alike."""
    architecture, processor_name, processing = FAMILIES[model_type]
    kind = adapter_for(model_type, "").rpartition(":")[2]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(architecture), id2label=NAMES)
    network = getattr(transformers, f"AutoModelFor{kind}Segmentation").from_config(config)
    for weight in network.parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    if model_type == "mobilevitv2":
        calibrated(network)
    processor = getattr(transformers, f"{processor_name}ImageProcessor")(**processing)
    for part in network.eval(), processor:
        part.save_pretrained(tmp_path / "saved")
    images = photo()
    inputs = processor(Image.fromarray(as_array(images)), return_tensors="pt", do_center_crop=False)
    if model_type == "oneformer":
        letters = [letter + end for letter in "acehikmnst" for end in ("", "</w>")]
        tokens = ["<|startoftext|>", "<|endoftext|>", *letters]
        tokenizer = transformers.CLIPTokenizer({token: index for index, token in enumerate(tokens)}, [])
        both = transformers.OneFormerProcessor(processor, tokenizer)
        both.save_pretrained(tmp_path / "saved")
        inputs = both(Image.fromarray(as_array(images)), ["semantic"], return_tensors="pt")
    outputs = network(**inputs)
    [expected] = processor.post_process_semantic_segmentation(
        outputs, [images.shape[2:]], return_segmentation_scores=True
    )
    expected = expected.segmentation_scores * (8 if kind == "Universal" else 1)

    toml = definition(tmp_path, kind)
    ours = built(toml).eval()
    scores = ours.predict(images).scores["main"]
    smoothed = model_type == "oneformer"  # as its post-processing resizes
    resized = torch.nn.functional.interpolate(scores, images.shape[2:], mode="bilinear", antialias=smoothed)
    assert (resized[0] - expected).abs().max() < 0.01 * expected.std((1, 2)).max()

    save_weights(ours, tmp_path / "w.safetensors", spec_of(toml), NAMES.values())
    shutil.rmtree(tmp_path / "saved")
    rebuilt = build(stored_spec(ours, spec_of(toml)), 3, pretrained=False).eval()
    load_weights(rebuilt, tmp_path / "w.safetensors")
    assert (rebuilt.predict(images).scores["main"] - scores).abs().max() < 0.001 * scores.std()


def test_a_checkpoint_may_lack_only_the_tensors_that_no_score_depends_on(tmp_path):
    """transformers 4 saved Swin's position indices, and no final norm."""
    save_mask2former(tmp_path / "saved")
    toml, file = definition(tmp_path, "Mask2Former"), tmp_path / "saved/model.safetensors"
    expected, tensors = mask_of(built(toml), photo()), load_file(file)
    older = {name: t for name, t in tensors.items() if not re.search(r"encoder\.(swin\.)?layernorm\.", name)}
    table = next(name for name in older if name.endswith("bias_table"))
    save_file(older | {table.replace("bias_table", "index"): torch.zeros(49, 49, dtype=torch.int64)}, file)
    assert_same_mask(mask_of(built(toml), photo()), expected, agreement=1)
    del older[table]
    save_file(older, file)
    with pytest.raises(InputError, match=r"does not fit this architecture, at \S+bias_table"):
        built(toml)


def test_a_run_opens_though_the_library_has_renamed_its_parameters(saved, tmp_path):
    """save_pretrained() writes the names that transformers 5.0 gave its parameters."""
    ours = built(definition(tmp_path))
    older = {f"network.{name}": tensor for name, tensor in load_file(saved / "model.safetensors").items()}
    assert "network.segformer.encoder.block.0.0.attention.self.query.weight" in older
    older |= {"pixel_mean": ours.pixel_mean, "pixel_std": ours.pixel_std}
    save_tensors(older, tmp_path / "w.safetensors", {"classes": list(NAMES.values())})
    rebuilt = built(definition(tmp_path), pretrained=False)
    load_weights(rebuilt, tmp_path / "w.safetensors")
    assert_same_mask(mask_of(rebuilt, photo()), mask_of(ours, photo()), agreement=1)

    del older["network.decode_head.classifier.bias"]
    save_tensors(older, tmp_path / "w.safetensors", {"classes": list(NAMES.values())})
    with pytest.raises(InputError, match="does not fit this model"):
        load_weights(rebuilt, tmp_path / "w.safetensors")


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
    rebuilt = resolve_model(Request(tmp_path / "runs"), str(tmp_path / "w.safetensors")).load(3)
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
        resolve_model(Request(tmp_path / "runs"), str(toml))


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
    with pytest.raises(InputError, match='model_type "own"'):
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
