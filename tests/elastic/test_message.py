import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ampgrad.elastic import _message
from tests.support import assert_same_bits, normal

HEADER = _message.Header(1, 2, 3, 4, 5, is_live=True)
LARGE, SMALL, EMPTY = normal(0, 7, 5001), jnp.bfloat16([1, 2, 3]), np.zeros((0, 2), np.int8)


@pytest.mark.parametrize(
    "arrays",
    [[], [EMPTY], [LARGE], [SMALL, LARGE, LARGE.T, EMPTY, SMALL], [LARGE, EMPTY], [EMPTY, LARGE]],
)
def test_large_small_and_empty_arrays_come_back_in_any_order(arrays):
    packed = _message.pack(HEADER, arrays)
    assert sum(map(len, packed.parts)) == _message.count_bytes(arrays)
    for message in packed, _message.from_bytes(packed.to_bytes()):
        assert message.header == HEADER
        assert_same_bits(message.unpack(arrays), arrays)


def test_a_large_array_is_sent_in_place_and_outlives_a_step_that_it_is_donated_to():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    array = step(jnp.zeros(LARGE.shape))
    packed = _message.pack(HEADER, array)
    assert packed.unpack(LARGE).ctypes.data == array.unsafe_buffer_pointer()
    assert (step(step(array)) == 3).all()
    assert (packed.unpack(LARGE) == 1).all()
