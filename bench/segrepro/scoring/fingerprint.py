"""Tells whether two evaluations were scored against the same truth."""

import hashlib
from collections.abc import Sequence

import numpy as np

from segrepro.files import digest
from segrepro.metrics.counts import Counts, entries_of
from segrepro.store.results import Protocol


def fingerprinted(protocol: Protocol, ids: Sequence[str], counts: Counts | None) -> Protocol:
    """The protocol, with a hash of the images' ids and of each one's true pixels by class.

    What the model was given stays out, so that an RGB model, an RGB-D model and a folder of masks that
    were all scored on one split can be compared.
    """
    truth = hashlib.sha256()
    if counts is not None:
        entries = entries_of(counts)
        for held in np.split(entries, entries[:, 0].searchsorted(np.arange(1, len(ids)))):
            true_pixels = np.zeros(counts.shape[2], "<i8")
            true_pixels[held[:, 1]] = held[:, -1]
            truth.update(true_pixels.data)
    return protocol.model_copy(update={"fingerprint": digest([list(ids), truth.hexdigest()])})
