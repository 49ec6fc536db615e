"""Quantised, fp16 and optimised files, against onnxruntime on the same file."""

from functools import partial
from pathlib import Path

from onednn_ops.base.dtypes import Array
from onednn_ops.bench import derived, engines, models
from onednn_ops.bench.case import OURS, Case, Suite
from onednn_ops.bench.engines import ENGINES, ONNXRUNTIME, Feeds

# Rounding to bytes moves the results of these random inputs by a fifth, in any runtime. So each
# side only has to come near the fp32 model here; the tests hold us to onnxruntime's own distance.
ROUNDED = 0.3
MINILM_SHAPES = (1, 16), (1, 128), (8, 128)


def _case(name: str, batch: int, length: int = 0, tolerance: float = ROUNDED) -> Case:
    source = "minilm" if length else "resnet-50"
    find = derived.path if name in derived.DERIVED else models.path

    def reference(path: Path, feeds: Feeds) -> list[Array]:
        return engines.reference(models.path(source) if tolerance == ROUNDED else path)(feeds)

    return Case(
        f"{name} {batch}x{length}" if length else f"{name} batch {batch}",
        lambda: (find(name), models.feeds(source, batch, length)),
        {side: partial(engines.warm, ENGINES[side]) for side in (OURS, ONNXRUNTIME)},
        reference,
        tolerance,
    )


_TOLERANCES = {
    "minilm-fp16": 5e-3,
    "minilm-optimised": 1e-4,
    "minilm-4-bit": 1e-4,
    "minilm-4-bit-level-4": 0.05,
}
SUITES = [
    Suite(
        "int8",
        "int8 files, against onnxruntime",
        [_case("minilm-int8", *shape) for shape in MINILM_SHAPES]
        + [_case(f"resnet-50-{form}", batch) for form in ("qdq", "qoperator") for batch in (1, 8)],
        against=[ONNXRUNTIME],
        mean_speedup=1.0,
        floor_speedup=0.85,
        only_when_named=True,
    ),
    Suite(
        "converted",
        "fp16, optimised and 4-bit files, against onnxruntime",
        [
            _case(name, *shape, limit)
            for name, limit in _TOLERANCES.items()
            for shape in MINILM_SHAPES
        ],
        against=[ONNXRUNTIME],
        mean_speedup=1.15,
        floor_speedup=0.9,
        only_when_named=True,
    ),
]
