import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from segrepro.metrics.boundary import boundary_counts
from slow_scores import blocks, mask_pairs


def test_boundaries_are_each_mask_less_its_erosion():
    generator = np.random.default_rng(0)
    truth, prediction = (blocks(generator, (90, 120), [0, 1, 2], side).astype(np.int16) for side in (15, 17))

    def band(mask):
        # 2% of the diagonal of 150 pixels.
        return mask & ~ndimage.binary_erosion(mask, np.ones((3, 3)), iterations=3, border_value=0)

    bands = [(band(truth == c), band(prediction == c)) for c in range(3)]
    expected = [[(true & predicted).sum(), predicted.sum(), true.sum()] for true, predicted in bands]
    assert boundary_counts(truth, prediction, 3).T.tolist() == expected


def test_the_edge_of_the_image_is_a_boundary():
    whole = np.zeros((4, 5), np.int16)
    assert boundary_counts(whole, whole, 1).ravel().tolist() == [14, 14, 14]


@given(mask_pairs(), st.permutations(range(5)))
def test_renumbering_only_moves_the_counts(masks, order):
    renumbered = (np.array([*order, -1], np.int16)[mask] for mask in masks)
    assert np.array_equal(boundary_counts(*renumbered, 5)[:, order], boundary_counts(*masks, 5))


@given(mask_pairs())
def test_what_is_predicted_on_void_does_not_matter(masks):
    truth, anything = masks
    correct, predicted, true = boundary_counts(truth, np.where(truth < 0, anything, truth), 5)
    assert correct.tolist() == predicted.tolist() == true.tolist()
