"""Lets neighbouring cases share their references and their traced programs."""

import collections
import functools
import hashlib

import jax
import numpy as np

MAX_RESULTS, MAX_BYTES = 200, 2**30

_recent = collections.OrderedDict()  # From a call to its result and that one's size.


def _fingerprint(leaf):
    """Arrays count by their contents, since tests overwrite them between calls."""
    if not isinstance(leaf, np.ndarray | jax.Array):
        return type(leaf), repr(leaf) if isinstance(leaf, float) else leaf  # -0.0 is not 0.0.
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    contents = np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()
    return type(leaf), str(leaf.dtype), leaf.shape, hashlib.sha256(contents).digest()


def _share(result):
    """Makes its arrays read-only, and counts their bytes."""
    leaves = jax.tree.leaves(getattr(result, "__dict__", result))
    arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
    for array in arrays:
        array.flags.writeable = False
    return sum(array.nbytes for array in arrays)


def remembered(function):
    """Like `functools.lru_cache`, for pytrees of arrays, and with a limit on the memory."""

    @functools.wraps(function, updated=())
    def call(*arguments, **options):
        leaves, tree = jax.tree.flatten((arguments, options))
        key = function, tree, *map(_fingerprint, leaves)
        if key not in _recent:
            result = function(*arguments, **options)
            _recent[key] = result, _share(result)
        _recent.move_to_end(key)
        result, _ = _recent[key]
        while len(_recent) > MAX_RESULTS or sum(size for _, size in _recent.values()) > MAX_BYTES:
            _recent.popitem(last=False)
        return result

    return call
