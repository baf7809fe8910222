import pytest
import torch
from torch import nn

from oaseg_models import CLASSES, batch, model, photos, plain_scores, version
from segrepro.adapters import mirrored
from segrepro.errors import InputError
from segrepro.hardware import Hardware


def layers(module, kind):
    return [layer for layer in module.modules() if isinstance(layer, kind)]


@pytest.mark.parametrize(
    ("name", "parameters", "published_mib"),
    [("deconvnet", 251_805_653, 961), ("light-dcnn", 29_194_623, 114), ("oa-seg", 46_292_204, 180)],
)
def test_sizes_match_table_5(name, parameters, published_mib):
    with torch.device("meta"):
        counted = sum(weight.numel() for weight in model(name, "paper", classes=21).parameters())
    assert counted == parameters
    assert 4 * counted / 2**20 == pytest.approx(published_mib, rel=0.03)


@pytest.mark.parametrize(
    ("name", "at_version", "loss"), [("light-dcnn", 1, 5.49003), ("deconvnet", 1, 1.66628)]
)
def test_pinned_loss(name, at_version, loss):
    assert version(name) == at_version
    # Rounding can move a pooling index, so the tolerance is wider than float32 alone would need.
    assert sum(model(name).losses(batch(8, 48, 48)).values()).item() == pytest.approx(loss, rel=3e-3)


@pytest.mark.parametrize(
    ("name", "settings", "strides"),
    [
        ("light-dcnn", {}, [4, 8, 16]),
        ("light-dcnn", {"heads": 5}, [1, 2, 4, 8, 16]),
        ("light-dcnn", {"hierarchical": False}, [4]),
        ("light-dcnn", {"heads": 5, "fully_connected": True, "input_size": 45}, [1, 2, 4, 8, 16]),
        ("light-dcnn", {"fully_connected": True, "input_size": 260, "width": 0.02}, [4, 8, 16]),
        ("light-dcnn", {"batch_norm": "none", "inherit": False}, [4, 8, 16]),
        ("deconvnet", {"input_size": 70, "width": 0.06}, [1]),
    ],
)
def test_each_form_has_its_heads_and_trains_every_weight(name, settings, strides):
    adapter, data = model(name, **settings), batch(2, 19, 57)
    losses = adapter.losses(data)
    sum(losses.values()).backward()
    assert all(weight.grad is not None for weight in adapter.parameters())
    scores = adapter.eval().predict(data.images).scores
    assert list(scores) == list(losses) == [f"stride{stride}" for stride in strides]
    cells = [-(-adapter.input_size // stride) for stride in strides]
    assert [head.shape for head in scores.values()] == [(2, CLASSES, side, side) for side in cells]


@pytest.mark.parametrize(
    ("name", "settings"),
    [("light-dcnn", {}), ("light-dcnn", {"heads": 5, "input_size": 37}), ("deconvnet", {"input_size": 70})],
)
def test_scores_and_gradients_equal_the_plain_network(name, settings):
    network = model(name, width=0.06, **settings).network.double()
    for layer in layers(network, nn.ConvTranspose2d):
        nn.init.normal_(layer.bias)
    images = torch.randn(3, 3, *[settings.get("input_size", 48)] * 2, dtype=torch.float64)
    results = []
    for scores in (next(iter(network(images).values())), plain_scores(network, images)):
        results.append((scores, torch.autograd.grad(scores.square().mean(), network.encoder.parameters())))
    torch.testing.assert_close(*results)


def test_inheritance_copies_each_convolutions_adjoint():
    network = model("light-dcnn", heads=5, fully_connected=True).network
    encoder = [*network.encoder.convolutions(), network.fully_connected[0]]
    decoder = layers(network.fc_decoder, nn.ConvTranspose2d) + layers(network.decoder, nn.ConvTranspose2d)
    for convolution, deconvolution in zip(encoder[:0:-1], decoder[:-1], strict=True):
        x = torch.randn(1, convolution.in_channels, 4, 4)
        y = torch.randn_like(convolution(x))
        torch.testing.assert_close(
            (convolution(x) * y).sum(), (x * deconvolution(y)).sum(), rtol=1e-3, atol=1e-3
        )
        assert deconvolution.weight.data_ptr() != convolution.weight.data_ptr()


def test_without_inheritance_the_decoder_is_gaussian():
    first = layers(model("light-dcnn", inherit=False).network.decoder, nn.ConvTranspose2d)[0]
    assert first.weight.std().item() == pytest.approx(0.01, rel=0.05)


def test_the_decoder_inherits_the_loaded_weights(monkeypatch):
    def load(trunk, fully_connected, path):
        nn.init.constant_(trunk.convolutions()[-1].weight, 7)

    monkeypatch.setattr(mirrored, "load_imagenet", load)
    network = mirrored.LightDCNN(CLASSES, pretrained=True, width=0.02).network
    assert (network.decoder["stride16"][0].weight == 7).all()


@pytest.mark.parametrize(("where", "counts"), [("decoder", [0, 9]), ("both", [13, 9]), ("none", [0, 0])])
def test_where_batch_normalisation_goes(where, counts):
    network = model("light-dcnn", batch_norm=where).network
    assert [len(layers(half, nn.BatchNorm2d)) for half in (network.encoder, network.decoder)] == counts


def test_slicing_a_batch_changes_nothing(monkeypatch):
    adapter, images = model("light-dcnn").eval(), photos(3, 40, 50)
    whole = adapter.predict(images).scores
    monkeypatch.setattr(mirrored, "_CPU_SLICE_VALUES", 1)
    torch.testing.assert_close(adapter.predict(images).scores, whole, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["light-dcnn", "deconvnet"])
def test_one_pixel_under_mixed_precision(name):
    hardware = Hardware.choose("cpu", "bfloat16")
    with hardware.autocast():
        scores = hardware.place(model(name)).eval().predict(photos(1, 1, 1)).scores
    assert all(head.dtype == torch.float32 and head.isfinite().all() for head in scores.values())


def test_only_deconvnet_needs_two_images_a_step():
    assert sum(model("light-dcnn").losses(batch(1, 48, 48)).values()) > 0
    with pytest.raises(InputError, match="batch_size=2"):
        model("deconvnet").losses(batch(1, 48, 48))


@pytest.mark.parametrize("setting", [{"heads": 4}, {"batch_norm": "encoder"}, {"input_size": 8}])
def test_a_bad_parameter_is_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        model("light-dcnn", **setting)
