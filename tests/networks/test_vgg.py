import pytest
import torch
import torchvision
from safetensors.torch import save_file

from segrepro.errors import InputError
from segrepro.networks import vgg


@pytest.fixture(scope="module")
def reference():
    with torch.device("meta"):
        features = torchvision.models.vgg16().features
    features = features.to_empty(device="cpu").requires_grad_(False)
    torch.manual_seed(0)
    for weight in features.parameters():
        weight.uniform_(-0.04, 0.04)
    return features


@pytest.fixture(scope="module")
def stored(reference):
    return {f"features.{name}": weight for name, weight in reference.state_dict().items()}


def test_convolutions_from_a_file_compute_what_torchvisions_do(reference, stored, tmp_path):
    save_file(stored, tmp_path / "vgg.safetensors")
    trunk = vgg.VGG16(in_channels=4)
    vgg.load_imagenet(trunk, path=str(tmp_path / "vgg.safetensors"))
    features = images = torch.randn(1, 4, 32, 32)
    features[:, 3] = 0
    for stage in trunk.stages:
        features = vgg.halve(stage(features))
    torch.testing.assert_close(features, reference(images[:, :3]), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(trunk.convolutions()[0].weight[:, 3], reference[0].weight.mean(1))


@pytest.mark.parametrize("names", [("pre_logits.fc1", "pre_logits.fc2"), ("classifier.0", "classifier.3")])
def test_a_smaller_fc6_takes_evenly_spaced_weights(names, stored, monkeypatch):
    units = torch.arange(4096.0)
    top = {
        f"{names[0]}.weight": torch.arange(512 * 49.0).expand(4096, -1),
        f"{names[1]}.weight": units.expand(4096, -1),
    } | {f"{name}.bias": units for name in names}
    monkeypatch.setattr(vgg, "read_weights", lambda *_: stored | top)
    layers = vgg.FullyConnected(512, 4, kernel=3)
    vgg.load_imagenet(vgg.VGG16(), layers, __file__)
    fc6, fc7 = layers[0], layers[3]
    assert fc6.weight[0, 1].tolist() == [[49, 52, 55], [70, 73, 76], [91, 94, 97]]
    # fc7 must read the very units that fc6 kept.
    assert fc6.bias.tolist() == fc7.weight[0].flatten().tolist() == [0, 1365, 2730, 4095]


def test_another_networks_file_is_refused(tmp_path):
    torch.save({"conv1.weight": torch.zeros(3)}, tmp_path / "other.pth")
    with torch.device("meta"):
        trunk = vgg.VGG16()
    with pytest.raises(InputError, match=r"other\.pth does not hold the weights of vgg16.*features\.0"):
        vgg.load_imagenet(trunk, path=str(tmp_path / "other.pth"))
