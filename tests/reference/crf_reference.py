"""Inputs for the dense CRF, and two slow forms of it that share nothing with the product."""

import numpy as np
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.special import softmax


def coarse_probabilities(labels, classes, stride, seed=0):
    """What a network might say: right on the whole, but coarse, noisy and wrong near boundaries."""
    cells = labels[stride // 2 :: stride, stride // 2 :: stride]
    noise = np.random.default_rng(seed).normal(size=(classes, *cells.shape))
    logits = (4 * (cells == np.arange(classes)[:, None, None]) + 2 * noise).astype(np.float32)
    planes = [
        Image.fromarray(plane).resize(labels.shape[::-1], Image.Resampling.BILINEAR) for plane in logits
    ]
    return softmax(np.stack(planes), axis=0)


def scene(height, width, classes, seed=0):
    """Textured regions of one colour each: (image, probabilities, labels)."""
    rng = np.random.default_rng(seed)
    places = np.indices((height, width)).reshape(2, -1).T
    regions = cdist(places, rng.random((6, 2)) * (height, width)).argmin(1).reshape(height, width)
    image = rng.integers(30, 225, (6, 3))[regions] + rng.normal(0, 4, (height, width, 3))
    labels = rng.integers(classes, size=6)[regions]
    stride = min(4, height, width)
    return image.clip(0, 255).astype(np.uint8), coarse_probabilities(labels, classes, stride, seed), labels


def gaussian_matrix(features):
    return np.exp(-cdist(features, features, "sqeuclidean") / 2)


def lattice_matrix(features):
    """Slice · blur · splat as Adams, Baek and Davis state it: in d + 1 coordinates, with a dictionary."""
    count, d = features.shape
    embedding = np.array([[1] * (i + 1) + [-(i + 1)] + [0] * (d - i - 1) for i in range(d)], float)
    embedding *= (d + 1) * np.sqrt(2 / 3) / np.linalg.norm(embedding, axis=1, keepdims=True)
    splat = {}
    for pixel, point in enumerate((features[:, :, None] * embedding).sum(1)):
        nearest = np.round(point / (d + 1)).astype(int) * (d + 1)
        order = np.argsort(nearest - point, kind="stable")
        excess = nearest.sum() // (d + 1)
        nearest[order[d + 1 - excess :] if excess > 0 else order[:-excess]] -= np.sign(excess) * (d + 1)
        rank = np.argsort(np.roll(order, excess))
        corners = np.array([nearest + k - (d + 1) * (rank > d - k) for k in range(d + 1)])
        weights = np.linalg.solve(np.vstack([corners.T[:d], np.ones(d + 1)]), [*point[:d], 1])
        for corner, weight in zip(corners, weights, strict=True):
            splat.setdefault(tuple(corner), np.zeros(count))[pixel] = weight
    blurred = splat
    for step in (d + 1) * np.eye(d + 1, dtype=int) - 1:
        blurred = {
            key: value + (blurred.get(tuple(key + step), 0) + blurred.get(tuple(key - step), 0)) / 2
            for key, value in blurred.items()
        }
    return np.array(list(splat.values())).T @ np.array(list(blurred.values()))


def slow_crf(
    matrix,
    image,
    probabilities,
    iterations=10,
    spatial_weight=3,
    spatial_sigma=3,
    bilateral_weight=4,
    bilateral_sigma=49,
    colour_sigma=5,
):
    """Mean-field inference with a pixels × pixels matrix."""
    places = np.indices(image.shape[:2]).reshape(2, -1).T[:, ::-1]
    appearance = np.hstack([places / bilateral_sigma, image.reshape(-1, 3) / colour_sigma])
    pairwise = 0
    for weight, features in ((spatial_weight, places / spatial_sigma), (bilateral_weight, appearance)):
        affinity = matrix(features)
        pairwise += weight * affinity / np.sqrt(np.outer(affinity.sum(1), affinity.sum(1)))
    prior = beliefs = probabilities.reshape(len(probabilities), -1).T.astype(float)
    for _ in range(iterations):
        beliefs = prior * np.exp(pairwise @ beliefs)
        beliefs /= beliefs.sum(1, keepdims=True)
    return beliefs.T.reshape(probabilities.shape)
