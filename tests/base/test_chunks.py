import jax.numpy as jnp
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from jaxops._base.chunks import Grouping, scan_chunks
from jaxops._testing.compiling import quick_jit


@settings(max_examples=12)
@given(length=st.integers(1, 600), most=st.sampled_from([1, 7, 128, 256]), axis=st.integers(-1, 0))
@example(length=20, most=7, axis=-1)
def test_a_walk_visits_each_position_once(length, most, axis):
    def step(total, chunk):
        assert chunk.size <= most
        part = chunk.take(jnp.arange(1, length + 1), axis)
        return total + chunk.zero_overlap(part, axis).sum(), -part

    total, joined = quick_jit(lambda: scan_chunks(step, jnp.int32(0), length, most, axis))()
    assert total == length * (length + 1) // 2
    assert_array_equal(joined, -np.arange(1, length + 1))


@settings(max_examples=12)
@given(
    shape=st.lists(st.sampled_from([1, 3, 4, 6, 8]), max_size=3).map(tuple),
    devices=st.sampled_from([1, 4, 8]),
    most=st.integers(1, 40),
)
@example(shape=(4, 4), devices=4, most=8)
def test_groups_keep_within_the_chunk_and_merge_back(shape, devices, most):
    grouping = Grouping.of(shape, devices, most)
    assert np.prod(grouping.groups) <= most
    x = np.arange(2 * np.prod(shape, dtype=int)).reshape(*shape, 2)
    assert_array_equal(quick_jit(lambda x: grouping.merge(grouping.split(x, -2), -2))(x), x)
