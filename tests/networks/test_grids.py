import pytest
import torch
from torch.nn import functional as F

from segrepro.networks import grids
from segrepro.networks.grids import fuse, span_image


def centres(cells, stride, origin=0.0):
    return origin + (torch.arange(cells) + 0.5) * stride


@pytest.mark.parametrize(
    ("size", "stride", "origin"), [((97, 75), 8, 0), ((96, 96), 8, -3.5), ((330, 301), 32, -3)]
)
def test_scores_that_hold_their_own_position_upsample_to_each_pixels(size, stride, origin):
    rows, columns = (centres(side // stride + 3, stride, origin) for side in size)
    scores = torch.stack(torch.meshgrid(rows, columns, indexing="ij"))[None]
    full = F.interpolate(span_image(scores, size, stride, origin), size, mode="bilinear")[0]
    pixels = torch.stack(torch.meshgrid(*(centres(side, 1) for side in size), indexing="ij"))
    inner = slice(3 * stride, -stride)
    torch.testing.assert_close(full[:, inner, inner], pixels[:, inner, inner], atol=1e-3, rtol=0)


def test_cells_that_already_span_the_image_are_only_cropped():
    scores = torch.rand(1, 2, 8, 8)
    assert torch.equal(span_image(scores, (16, 64), 8), scores[..., :2, :])


@pytest.mark.parametrize("cells", [7, 8, 9])
def test_fusing_keeps_positions_whichever_way_the_trunk_rounds(cells):
    fused = fuse([torch.zeros(1, 1, 2, cells), centres(4, 16).view(1, 1, 1, 4)])
    assert fused.shape == (1, 1, 2, cells)
    assert fused[0, 0, 0, 1:7].tolist() == centres(8, 8)[1:7].tolist()


def test_an_exported_graph_zooms_to_the_same_sizes(monkeypatch):
    monkeypatch.setattr(grids, "is_exporting", lambda: True)
    for zoom in 0.25, 0.5, 0.75, 1.5:
        assert all(grids.zoomed(side, zoom) == max(1, round(side * zoom)) for side in range(1, 200))
