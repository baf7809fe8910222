import pytest
import timm
import torch
from safetensors.torch import save_file

from catalog_models import CLASSES, build_model
from outside_models import photo
from segrepro.adapters.probe import soft_iou_loss
from segrepro.catalog.catalog import Catalog
from segrepro.errors import InputError
from segrepro.kernels.edges import follow_edges
from segrepro.networks.backbone import FrozenBackbone
from segrepro.networks.probe import Projection
from segrepro.protocols import VOID
from segrepro.reporting.paper.layout import lay_out


@pytest.mark.parametrize(
    ("trunk", "shape"),
    [
        ("test_vit", (96, 144)),
        ("test_convnext", (96, 160)),
        ("test_efficientnet", (96, 160)),
        ("swin_tiny_patch4_window7_224", (96, 160)),
        ("hrnet_w18_small", (96, 160)),
    ],
)
def test_any_family_of_trunk_scores_any_image(trunk, shape):
    model = build_model("holistic-probe", trunk=trunk, input_size=[100, 150]).eval()
    assert model.input_shape == shape
    assert not any(weight.requires_grad for weight in model.trunk.parameters())
    for size in ((1, 1), (45, 203)):
        assert model.predict(photo(*size)).scores["main"].shape == (1, CLASSES, *model.fine_shape)


def test_a_transformers_last_map_is_what_timm_computes(tmp_path):
    network = timm.create_model("test_vit").eval()
    save_file(network.state_dict(), tmp_path / "vit.safetensors")
    trunk = FrozenBackbone(
        "test_vit", (160, 160), (), pretrained=True, path=str(tmp_path / "vit.safetensors")
    )
    images = torch.randn(1, 3, 160, 160)
    torch.testing.assert_close(trunk(images)[-1].flatten(2).mT, network.forward_features(images)[:, 1:])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trunk": "resnet_50"}, 'Did you mean "resnet50"'),
        ({"trunk": "test_vit", "layers": [6]}, "has layers 0 to 5"),
        ({"input_size": 8}, "input_size"),
    ],
)
def test_a_bad_parameter_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        build_model("holistic-probe", **settings)


def test_the_study_modern_lays_out_beside_the_paper():
    catalog = Catalog()
    tables = {layout.name: layout for layout in lay_out(catalog, catalog.paper("modern"))}
    for name in ("table-nyudv2", "table-sift-flow"):
        own = [slot for slot in tables[name].slots if not slot.borrowed]
        assert len(own) == 7 < len(tables[name].slots) and not any(slot.published for slot in own)


def test_a_seed_pairs_the_two_probes():
    plain, holistic = (build_model(name).state_dict() for name in ("probe", "holistic-probe"))
    assert plain.keys() < holistic.keys() and all(torch.equal(t, holistic[name]) for name, t in plain.items())


def test_a_projection_standardises_each_channel():
    torch.manual_seed(0)
    layer, cells = Projection(3, 2), torch.randn(64, 30, 30, 3)
    stretched = cells * torch.tensor([10.0, 20, 30]) + torch.tensor([500.0, -70, 0])
    for batch in stretched.split(16):
        layer(batch)
    torch.testing.assert_close(
        layer.eval()(stretched), cells @ layer.weight.T + layer.bias, atol=0.12, rtol=0
    )


def test_the_soft_iou_of_a_hand_worked_case():
    # Class 0: both 0.75 + 0.5, predicted 1.5, true 2. Class 1: both 0.75, predicted 1.5, true 1.
    first = torch.tensor([0.75, 0.5, 0.25, 0.9])
    scores = torch.stack([first, 1 - first, 0 * first]).log().view(1, 3, 1, 4)
    loss = soft_iou_loss(scores, torch.tensor([[[0, 0, 1, VOID]]], dtype=torch.int16))
    assert loss.item() == pytest.approx(1 - (1.25 / (2.25 + 1) + 0.75 / (1.75 + 1)) / 2)


def test_a_boundary_moves_onto_the_images_edge():
    image = torch.zeros(1, 3, 8, 32)
    image[..., 14:] = 200
    scores = torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, 1]]).view(1, 2, 1, 4)  # they cross at column 16
    image_edge, own_edge = (follow_edges(scores, image, steps).argmax(1)[0, 4] for steps in (5, 0))
    assert own_edge.tolist() == [0] * 16 + [1] * 16 and image_edge.tolist() == [0] * 14 + [1] * 18
