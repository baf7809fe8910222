"""OA-Seg's models and data for tests, and OA-Seg's inference as a plain loop of stock operations."""

import torch
from torch import nn
from torch.nn import functional as F

from segrepro.adapters.support.build import build
from segrepro.catalog.catalog import Catalog
from segrepro.catalog.models import specify
from segrepro.catalog.settings import Settings
from segrepro.protocols import Batch

CLASSES = 5


def model(name, profile="demo", classes=CLASSES, **settings):
    catalog = Catalog()
    torch.manual_seed(0)
    return build(
        specify(catalog, catalog.model(name), profile, Settings.parse(settings)), classes, pretrained=False
    )


def version(name):
    return Catalog().model(name).version


def photos(count, height, width, seed=0):
    """Smooth random colours."""
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(seed))
    return (255 * F.interpolate(coarse, (height, width), mode="bilinear")).to(torch.uint8)


def batch(count, height, width, boxes=None):
    images = photos(count, height, width)
    labels = (images[:, 0].short() * CLASSES) // 256
    return Batch(images, labels, boxes=boxes and [torch.tensor(own).float().view(-1, 4) for own in boxes])


def plain_scores(network, features):
    """The last head of a MirroredVGG, from its layers and torch's own pooling and deconvolution."""

    def decode(mirror, features):
        for layer in mirror:
            if isinstance(layer, nn.ConvTranspose2d):
                features = F.conv_transpose2d(features, layer.weight, layer.bias, padding=layer.padding)
            else:
                features = layer(features)
        return features

    pools = []
    for depth, stage in enumerate(network.encoder.stages, start=1):
        features = stage(features)
        if depth < 5 or network.fully_connected:
            size = features.shape[-2:]
            features, indices = F.max_pool2d(features, 2, ceil_mode=True, return_indices=True)
            pools.append((indices, size))
    if network.fully_connected:
        features = decode(network.fc_decoder, network.fully_connected(features))
    for depth, mirror in enumerate(network.decoder.values()):
        if depth or network.fully_connected:
            indices, size = pools.pop()
            features = F.max_unpool2d(features, indices, 2, output_size=size)
        features = decode(mirror, features)
    head = list(network.heads.values())[-1]
    return F.conv2d(features, head.weight, head.bias)


def plain_oa_seg(oa_seg, image, layout=torch.contiguous_format, scores=plain_scores):
    """(C, H, W) mean probabilities of one (1, 3, H, W) image: propose, then segment one crop at a time."""
    opn, segmenter = oa_seg.proposer, oa_seg.segmenter
    height, width = image.shape[-2:]

    def prepared(adapter, pixels, size):
        pixels = F.interpolate(
            pixels if pixels.is_cpu else pixels.float(), size, mode="bilinear", antialias=True
        )
        return ((pixels - adapter.pixel_mean) / adapter.pixel_std).contiguous(memory_format=layout)

    scale = min(opn.shorter_side / min(height, width), opn.longer_side / max(height, width))
    rows, columns = round(height * scale), round(width * scale)
    boxes = opn.network.propose(prepared(opn, image, (rows, columns)))[0][: oa_seg.top]
    boxes = (boxes * boxes.new_tensor([width / columns, height / rows] * 2)).round().int().tolist()
    total, coverage = None, torch.zeros(height, width, device=image.device)
    for x0, y0, x1, y1 in [*boxes, (0, 0, width, height)]:
        crop = prepared(segmenter, image[..., y0:y1, x0:x1], (segmenter.input_size,) * 2)
        probabilities = scores(segmenter.network, crop).float().softmax(dim=1)
        if total is None:
            total = coverage.new_zeros(probabilities.shape[1], height, width)
        total[:, y0:y1, x0:x1] += F.interpolate(probabilities, (y1 - y0, x1 - x0), mode="bilinear")[0]
        coverage[y0:y1, x0:x1] += 1
    return total / coverage
