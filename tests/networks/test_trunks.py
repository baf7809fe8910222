from itertools import product

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file

from segrepro.errors import InputError
from segrepro.networks.plus import PlusNetwork
from segrepro.networks.trunks import build_trunk

TINY = "test_resnet"


@pytest.fixture(scope="module")
def classifier():
    torch.manual_seed(0)
    return timm.create_model(TINY).eval()


@pytest.fixture
def empty_offline_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def assert_loaded(trunk, classifier):
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(trunk.eval()(images)[-1], classifier.forward_features(images))


@pytest.mark.parametrize(("name", "save"), [("trunk.safetensors", save_file), ("trunk.pth", torch.save)])
def test_weights_come_from_a_local_file(name, save, classifier, tmp_path):
    save(classifier.state_dict(), tmp_path / name)
    assert_loaded(build_trunk(TINY, dilated=False, pretrained=True, path=str(tmp_path / name)), classifier)


def test_cached_weights_need_no_network(classifier, empty_offline_hub):
    repository = empty_offline_hub / "models--timm--test_resnet.r160_in1k"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    (repository / "snapshots/abc").mkdir(parents=True)
    save_file(classifier.state_dict(), repository / "snapshots/abc/model.safetensors")
    assert_loaded(build_trunk(TINY, dilated=False, pretrained=True), classifier)


def test_weights_that_cannot_be_downloaded_are_an_error_with_the_fix(empty_offline_hub):
    with pytest.raises(InputError, match=r"timm/resnet18\.a1_in1k/.*--set trunk_path=FILE"):
        build_trunk("resnet18.a1_in1k", dilated=False, pretrained=True)


def test_a_faulty_file_never_gives_a_random_start(classifier, tmp_path):
    partial = {name: t for name, t in classifier.state_dict().items() if not name.startswith("layer4")}
    save_file(partial, tmp_path / "partial.safetensors")
    save_file({"conv1.0.weight": torch.zeros(1, 3, 1, 1)}, tmp_path / "other.safetensors")
    (tmp_path / "page.pth").write_text("<html>")
    for name, message in {
        "partial.safetensors": "it has no layer4",
        "other.safetensors": "does not hold the weights",
        "page.pth": "does not hold the weights",
        "absent.pth": "no file at",
    }.items():
        with pytest.raises(InputError, match=message) as refusal:
            build_trunk(TINY, dilated=False, pretrained=True, path=str(tmp_path / name))
        assert name in str(refusal.value)


@pytest.mark.parametrize("name", ["narrow-resnet", "narrow-vgg"])
def test_a_narrow_trunk_does_not_ignore_a_file(name):
    with pytest.raises(InputError, match="trains from scratch"):
        build_trunk(name, dilated=False, pretrained=True, path="weights.pth")


@pytest.mark.parametrize(
    ("name", "dilated", "message"),
    [
        ("resnet_152", False, 'Did you mean "resnet152"'),
        ("resnet18.a1_1k", False, r'Did you mean "resnet18\.a1_in1k"'),
        ("narow-vgg", False, 'Did you mean "narrow-vgg"'),
        ("?", False, r"timm\.list_models"),
        ("swin_tiny_patch4_window7_224", True, "at stride 8 "),
        ("vgg11", True, "at stride 8 "),
    ],
)
def test_an_unusable_trunk_is_refused(name, dilated, message):
    with torch.device("meta"), pytest.raises(InputError, match=message):
        build_trunk(name, dilated=dilated, pretrained=False)


@pytest.mark.parametrize(
    ("name", "dilated"),
    [
        *product([TINY, "test_convnext", "test_efficientnet", "test_vit", "narrow-vgg"], [False, True]),
        ("swin_tiny_patch4_window7_224", False),
        ("hrnet_w18_small", False),
    ],
)
def test_other_families_score_any_size(name, dilated):
    network = PlusNetwork(build_trunk(name, dilated=dilated, pretrained=False), 3, 4, head_norm=False)
    for size, cells in {(1, 1): (1, 1), (95, 66): (12, 9)}.items():
        assert network(torch.zeros(1, 3, *size))[0].shape == (1, 3, *cells)


@pytest.mark.parametrize(
    ("name", "stages", "first_trained"),
    [
        (TINY, 0, "body.conv1"),
        (TINY, 1, "body.layer1"),
        (TINY, 3, "body.layer3"),
        ("test_convnext", 2, "body.stages_1"),
        ("test_efficientnet", 2, "body.blocks.2"),
        ("test_vit", 2, "body.model.blocks.3"),
        ("narrow-vgg", 2, "stages.2"),
    ],
)
def test_freezing_fixes_the_first_stages_and_no_others(name, stages, first_trained):
    trunk = build_trunk(name, dilated=False, pretrained=False)
    trunk.freeze(stages)
    before = {key: t.clone() for key, t in trunk.state_dict().items()}
    trunk.eval().train()(torch.randn(2, 3, 64, 64))[-1].square().sum().backward()
    torch.optim.SGD(trunk.parameters(), lr=1).step()
    changed = [not torch.equal(t, before[key]) for key, t in trunk.state_dict().items()]
    boundary = next(index for index, key in enumerate(before) if key.startswith(first_trained))
    assert not any(changed[:boundary])
    trained = {key for key, weight in trunk.named_parameters() if weight.grad is not None}
    assert trained == set(list(before)[boundary:]) & dict(trunk.named_parameters()).keys()


def test_a_trunk_that_is_built_again_draws_nothing_and_changes_no_later_weight(tmp_path):
    save_file(timm.create_model("test_vit").state_dict(), file := tmp_path / "trunk.safetensors")

    def built(seed):
        torch.manual_seed(seed)
        trunk = build_trunk("test_vit", dilated=False, pretrained=True, path=str(file))
        return trunk.state_dict(), torch.rand(4)

    first, other = built(0), built(1)
    assert not torch.equal(first[1], other[1])
    with torch.profiler.profile() as profiler:
        again = built(0)
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    assert sum(event.name == "aten::uniform_" for event in profiler.events()) == 1  # that of `rand`
