"""Tells whether two evaluations were scored against the same truth."""

import hashlib
from collections.abc import Sequence

import numpy as np

from segrepro.files import digest
from segrepro.metrics.scores import TRUE
from segrepro.store.results import Protocol


def fingerprinted(protocol: Protocol, ids: Sequence[str], counts: np.ndarray | None) -> Protocol:
    """The protocol, with a hash of the images' ids and of each one's true pixels by class.

    What the model was given stays out, so that an RGB model, an RGB-D model and a folder of masks that
    were all scored on one split can be compared.
    """
    truth = hashlib.sha256(b"" if counts is None else np.ascontiguousarray(counts[:, TRUE], "<i8").data)
    return protocol.model_copy(update={"fingerprint": digest([list(ids), truth.hexdigest()])})
