"""The programs of tests/released. tests/support/save_released.py saves them.

Each function draws its inputs, and returns them after the program. A program's first argument
stands for the library, so that it also runs in plain JAX and in float64. A name that ends in
`_mesh` marks a program for several devices.
"""

from tests.support.released_programs import (
    v1,
    v2_dense,
    v2_parallel,
    v2_programmable,
    v2_serving,
    v2_top_k,
)

# By release, and then by the suffix of their files' names. A release saves only what is new in it.
PROGRAMS = {
    "v1": v1.PROGRAMS,
    "v2": {
        **v2_dense.PROGRAMS,
        **v2_programmable.PROGRAMS,
        **v2_serving.PROGRAMS,
        **v2_top_k.PROGRAMS,
        **v2_parallel.PROGRAMS,
    },
}
CHECKPOINTS = {"v1": ("nnx", "linen"), "v2": ()}
