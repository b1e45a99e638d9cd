"""Abstract operands of a head, and the memory of a program compiled for them."""

import jax

from tests.platforms import one_device


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def head_arrays(tokens, hidden, words, dtype="float32"):
    x, kernel = array(tokens, hidden, dtype=dtype), array(hidden, words, dtype=dtype)
    return x, kernel, array(tokens, dtype="int32")


def temporary_bytes(f, *arrays):
    with one_device():
        return jax.jit(f).lower(*arrays).compile().memory_analysis().temp_size_in_bytes
