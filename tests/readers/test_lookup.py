import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segrepro.errors import InputError
from segrepro.readers.io.lookup import Lookup


@given(st.dictionaries(st.integers(-3, 500), st.integers(-1, 4), min_size=1), st.data())
def test_a_lookup_equals_its_dictionary_both_ways(table, data):
    ids = data.draw(st.lists(st.sampled_from(sorted(table)), min_size=1))
    array, lookup = np.array([ids]), Lookup(table, 5)
    labels = lookup.to_indices(array, "a.png")
    assert labels.dtype == np.int16 and labels.tolist() == [[table[own] for own in ids]]
    assert array.tolist() == [ids]
    assert np.array_equal(lookup.to_indices(lookup.to_ids(labels), "a.png"), labels)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(3, "u1"), (256, "u2"), (65535, "u2"), (-1, "i1"), (2**32, "i8"), (2**64 - 1, "u8")],
)
def test_an_id_out_of_range_is_named(value, dtype):
    ids = np.zeros((300, 300), dtype)
    ids[-1, -1] = value
    with pytest.raises(
        InputError, match=f"a.png holds the id {value}, but the classes are 0 to 2 and void is 255"
    ):
        Lookup(None, 3).to_indices(ids, "a.png")


def test_255_is_a_class_where_there_are_that_many():
    assert Lookup(None, 300).to_indices(np.uint16([[255, 65535]]), "a").tolist() == [[255, -1]]
