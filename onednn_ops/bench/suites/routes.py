"""Each route of each operator, to show where the routing table is off on this machine."""

import math
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

import onednn_ops as dnn
from onednn_ops.backends.onednn import library
from onednn_ops.backends.onednn.primitive import is_reference
from onednn_ops.base.dtypes import BF16, F32, U8, Array, DType
from onednn_ops.base.grids import Grid
from onednn_ops.base.spec import Ints
from onednn_ops.bench.case import OURS, Call, Case, Ran, Side, Suite, normal, shape_name
from onednn_ops.core.op import Op, Sample
from onednn_ops.core.table import MARGIN
from onednn_ops.ops.catalogue import every_operator
from onednn_ops.ops.integer_products import UNFINISHED
from onednn_ops.ops.matmul import ACTIVATIONS
from onednn_ops.ops.quantising import scrambled
from onednn_ops.runtime.packed import Packed

ROUTES = [Side(name, "onednn_ops") for name in ("onednn", "native", "numpy")]
# A gap under this is the cost of choosing a route, and no fault of the table's.
SLACK_SECONDS = 3e-6
SQUARE, IMAGES = (768, 768), (2, 64, 56, 56)


def _remark(op: Op, ran: Mapping[str, Ran], seconds: Mapping[str, float]) -> str | None:
    """By the table's rule: oneDNN within the margin of the fastest route, or else one that is."""
    times = {side.name: seconds[side.name] for side in ROUTES if side.name in seconds}
    if op.onednn_tolerance or any(is_reference(kernel) for _, kernel in ran.get("onednn", ())):
        times.pop("onednn", None)  # it is less accurate, or only a reference
    if not times or not ran.get(OURS.name):
        return None
    taken, best = ran[OURS.name][0][0], min(times, key=times.__getitem__)
    if taken != "onednn" and times.get("onednn", math.inf) <= MARGIN * times[best]:
        return f"OFF: onednn takes {times['onednn'] / times[best]:.2f}x the fastest"
    if times.get(taken, 0) > MARGIN * times[best] + SLACK_SECONDS:
        return f"OFF: {taken} takes {times[taken] / times[best]:.2f}x as long as {best}"
    return None


def _on(device: str, op: Op, packed: bool, attrs: Mapping[str, Hashable], *inputs: Array) -> Call:
    args = [Packed(x) if packed and i and i in op.weights else x for i, x in enumerate(inputs)]

    def call() -> Array:
        with dnn.device(device, strict=True):
            made = op(*args, **attrs)
        return made[0] if op.results > 1 else made

    return call


def _case(
    name: str, sample: Sample, note: str = "", dtype: DType = F32, packed: bool = False
) -> Case:
    op, operands, attrs = every_operator()[name], sample.operands, sample.attrs

    def draw(i: int, shape: Ints) -> Array:
        x = normal(shape, F32, i) / (16 if i in op.weights else 1)
        return (abs(x) + 0.01 if sample.positive else x).astype(dtype)

    has = {"onednn": op.onednn and library.LIBRARY, "native": op.native, "numpy": True}
    sides = {OURS: "auto"} | {side: side.name for side in ROUTES if has[side.name]}
    shapes = [shape_name(x) for x in operands[:2] if type(x) is tuple and x]
    words = name, "bf16" * (dtype == BF16), "packed" * packed, ", ".join(shapes), note
    return Case(
        " ".join(filter(None, words)),
        lambda: [draw(i, x) if type(x) is tuple else x for i, x in enumerate(operands)],
        {side: partial(_on, device, op, packed, attrs) for side, device in sides.items()},
        reference=lambda *given: _on("numpy", op, False, attrs, *given)(),
        tolerance=2**-7 if dtype == BF16 else 1e-4,
        remark=partial(_remark, op),
    )


def _products() -> Iterator[Case]:
    for dtype in F32, BF16:
        for m in 4, 128:
            layer = Sample((m, 768), (768, 1536), (1536,), None, activation=None)
            yield _case("linear", layer, dtype=dtype, packed=True)
        for m, k, n in (256, 256, 256), (1024, 1024, 1024), (8, 1024, 1024):
            yield _case("matmul", Sample((m, k), (k, n)), dtype=dtype)
    yield _case("matmul", Sample((48, 128, 32), (48, 32, 128)))
    yield _case("matmul", Sample((2000, 2000), (2000,)))
    for name in "relu", "gelu":
        layer = Sample((128, 384), (384, 1536), (1536,), None, activation=ACTIVATIONS[name])
        yield _case("linear", layer, name)
    gated = Sample((128, 384), (384, 1024), None, (128, 1024), activation=ACTIVATIONS["silu"])
    yield _case("gated_linear", gated, packed=True)
    q = normal((128, 12, 32)).swapaxes(0, 1)  # interleaved, as in a model
    yield _case("attention", Sample(q, q.mT, q, (128,), scale=0.125, axis=-1, zero_nan=False))


def _convolutions() -> Iterator[Case]:
    # The side of the image, the channels in and out, the side of the kernel, its stride, groups.
    for side, inputs, outputs, k, stride, groups in [
        (224, 3, 64, 7, 2, 1),
        (56, 24, 144, 1, 1, 1),
        (28, 512, 128, 1, 1, 1),
        (28, 128, 128, 3, 1, 1),
        (56, 128, 128, 3, 2, 1),
        (56, 144, 144, 3, 1, 144),
        (56, 128, 128, 3, 1, 32),
    ]:
        layer = Sample(
            *((1, side, side, inputs), (outputs, inputs // groups, k, k), (outputs,), None),
            strides=(stride, stride),
            pads=((k // 2, k // 2),) * 2,
            dilations=(1, 1),
            groups=groups,
            channels_last=True,
            activation=ACTIVATIONS["relu"],
        )
        yield from (_case("conv", layer, f"stride {stride}", dtype, True) for dtype in (F32, BF16))
    for k in 4, 3:
        operands = (1, 128, 32, 32), (1, k, k, 128, 64), (64,)
        layer = Sample(*operands, strides=(2, 2), dilations=(1, 1), cuts=((1, 1),) * 2)
        yield _case("conv_transpose", layer, packed=True)


def _integers() -> Iterator[Case]:
    """With weights so small that no sum of a pair saturates, which is oneDNN's best."""
    ending: dict[str, Any] = UNFINISHED | {"grid": Grid(1.0, 0, U8)}
    grids = np.array(9, U8), None, np.array(2**-10, F32), None, None
    x, w = scrambled((128, 768), np.uint8), scrambled((768, 1536), np.int8, 2)
    yield _case("integer_linear", Sample(x, w, *grids, **ending), packed=True)
    images = scrambled((1, 28, 28, 256), np.uint8).transpose(0, 3, 1, 2)
    for k, groups in (1, 1), (3, 1), (3, 256):
        w = scrambled((256, 256 // groups, k, k), np.int8, 2)
        window: dict[str, Any] = {
            "strides": (1, 1),
            "pads": "same_upper",
            "dilations": (1, 1),
            "groups": groups,
        }
        yield _case(
            "integer_conv",
            Sample(images, w, *grids, **ending | window),
            shape_name(w.shape),
            packed=True,
        )


def _others() -> Iterator[Case]:
    for name, gates in ("rnn", 1), ("gru", 3), ("lstm", 4):
        for batch, size in (1, 128), (16, 256), (1, 512):
            weights = (1, size, gates * size), (1, gates, size, size), (1, gates, size)
            layer = Sample((50, batch, size), *weights, *[None] * 4, backwards=False)
            yield _case(name, layer, packed=True)
    for name in "max_pool", "avg_pool":
        yield _case(name, _grown(every_operator()[name].samples[2], (2, 56, 56, 64)))
    for linear in False, True:
        yield _case("resample", Sample(IMAGES, factors=(2, 2), linear=linear), "linear" * linear)
    for name in "sum", "mean", "max", "min", "argmax", "argmin":
        yield _case(name, Sample(SQUARE, axis=1, keepdims=False))
    for name in "softmax", "log_softmax", "cumsum":
        yield _case(name, Sample(SQUARE, axis=1))
    for name in "layer_norm", "rms_norm":
        yield _case(name, Sample(SQUARE, SQUARE[1:], SQUARE[1:], eps=1e-5, axis=-1))
    for name in "nchw_to_nhwc", "nhwc_to_nchw", "concatenate":
        yield _case(name, _grown(every_operator()[name].samples[0], IMAGES))
    yield _case("convert_layout", Sample((8, 3, 224, 224), axes=(0, 2, 3, 1)))
    yield _case("transpose", Sample(SQUARE, axes=None))
    yield _case("flatten", Sample(IMAGES, axis=1))
    yield _case("astype", Sample(SQUARE, dtype=BF16, saturate=False), "to bf16")
    yield _case("cross", Sample((200_000, 3), (200_000, 3), axis=-1))


def _grown(sample: Sample, shape: Ints) -> Sample:
    operands = (shape if type(x) is tuple else x for x in sample.operands)
    return Sample(*operands, positive=sample.positive, **sample.attrs)


def _cases() -> list[Case]:
    """An operator that has none above gets its first sample, made large if it is elementwise."""
    cases = [*_products(), *_convolutions(), *_integers(), *_others()]
    covered = {case.name.split()[0] for case in cases}
    for name, op in every_operator().items():
        if op.samples and (op.native or op.onednn) and name not in covered:
            sample = op.samples[0 if op.formula else -1]
            grows = op.formula and not any(type(x) is np.ndarray for x in sample.operands)
            cases.append(_case(name, _grown(sample, SQUARE) if grows else sample))
    return cases


SUITES = [
    Suite(
        "routes",
        "`auto` against the fastest route; OFF marks where the table misses its rule here",
        _cases(),
        against=ROUTES,
        only_when_named=True,
    )
]
