"""Every benchmark suite. A new family is one module with a `SUITES` list, named here.

Every worker imports these modules, so they import a peer only inside its set-up functions.
"""

from onednn_ops.bench.suites import (
    cross,
    decoding,
    jit_decoding,
    jit_programs,
    jitted,
    namespace,
    new_sizes,
    npbench,
    operators,
    other_files,
    overheads,
    recurrent,
    routes,
    torch_compile,
    whole_models,
)

_MODULES = (
    operators,
    overheads,
    namespace,
    cross,
    jitted,
    jit_programs,
    jit_decoding,
    npbench,
    whole_models,
    other_files,
    new_sizes,
    decoding,
    recurrent,
    routes,
    torch_compile,
)
SUITES = {suite.name: suite for module in _MODULES for suite in module.SUITES}
