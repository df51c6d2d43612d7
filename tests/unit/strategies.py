"""What Hypothesis draws from."""

from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from lockstep_proto._tensors import DTYPES

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)
TENSORS = arrays.arrays(st.sampled_from(sorted(DTYPES)), SHAPES)


def made_of(*words):
    return st.lists(st.sampled_from(words) | st.characters(), max_size=9).map("".join)
