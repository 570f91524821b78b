import jax.numpy as jnp
import pytest


@pytest.fixture(params=["float16", "bfloat16"])
def dtype(request):
    return jnp.dtype(request.param)
