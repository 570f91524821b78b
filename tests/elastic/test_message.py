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
    for message in packed, packed.copy(), _message.from_bytes(packed.to_bytes()):
        assert message.header == HEADER
        assert_same_bits(message.unpack(arrays), arrays)


def test_a_large_array_is_sent_in_place_unless_it_is_copied():
    packed = _message.pack(HEADER, [SMALL, LARGE])
    assert np.shares_memory(packed.unpack([SMALL, LARGE])[1], LARGE)
    assert not np.shares_memory(packed.copy().unpack([SMALL, LARGE])[1], LARGE)
