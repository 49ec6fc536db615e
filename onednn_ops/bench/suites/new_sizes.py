"""ONNX models at sizes that their session has not seen, beside onnxruntime."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TypeVar

import numpy as np

from onednn_ops.bench import engines, models, networks
from onednn_ops.bench.case import OURS, Case, Series, Suite, normal
from onednn_ops.bench.engines import ENGINES, ONNXRUNTIME, Feeds, Load, Source

T = TypeVar("T")
Runs = tuple[Source, list[Feeds], list[Feeds]]  # a model, the feeds to warm it up, and those timed

WARM_UP = 3

_SMALL_TRIPS = """
    g (int64 trips, float[n] x, float[n] w) => (float[n] y, int64 total) {
        zero = Constant<value = int64 {0}>()
        y, total = Loop(trips, "", x, zero) <body = trip (int64 i, bool on, float[n] h, int64 sum)
                => (bool still, float[n] next, int64 more) {
            still = Identity(on)  a = Mul(h, w)  b = Add(a, x)  next = Tanh(b)  more = Add(sum, i)
        }>
    }"""
_GROWING = """
    g (int64 trips, float[1, n] x, float[n] w) => (float[m, n] y) {
        last, y = Loop(trips, "", x, x) <body =
                trip (int64 i, bool on, float[1, n] h, float[?, n] rows)
                => (bool still, float[1, n] next, float[?, n] more) {
            still = Identity(on)  a = Mul(h, w)  b = Add(a, x)  next = Tanh(b)
            more = Concat<axis = 0>(rows, next)
        }>
    }"""


def _warmed_up(load: Load, source: Source, warm_up: list[Feeds], timed: list[Feeds]) -> Series:
    model = load(source)
    for feeds in warm_up:
        model(feeds)
    return Series([partial(model, feeds) for feeds in timed])


def _case(name: str, inputs: Callable[[], Runs], judge: Load = engines.reference) -> Case:
    return Case(
        name,
        inputs,
        {side: partial(_warmed_up, ENGINES[side]) for side in (OURS, ONNXRUNTIME)},
        reference=lambda *runs: _warmed_up(judge, *runs)(),
        tolerance=1e-4,
        timing="unseen",
    )


def _drawn(source: Source, feeds: Callable[[T], Feeds], sizes: Iterable[T], timed: int) -> Runs:
    """Runs at some of the sizes, shuffled, and none of them twice."""
    choices = [*sizes]
    order = np.random.default_rng(0).permutation(len(choices))
    runs = [feeds(choices[i]) for i in order[: WARM_UP + timed]]
    return source, runs[:WARM_UP], runs[WARM_UP:]


def _text(name: str, shortest: int, longest: int, timed: int = 60) -> Runs:
    lengths = range(shortest, longest + 1)
    return _drawn(models.path(name), lambda n: models.feeds(name, 1, n, seed=n), lengths, timed)


def _speech() -> Runs:
    return _drawn(models.path("piper"), models.phonemes, range(15, 80), timed=10)


def _images(source: Source, name: str, sides: range) -> Runs:
    return _drawn(source, lambda size: {name: normal((1, 3, *size))}, product(sides, sides), 16)


def _resnet() -> Runs:
    return _images(models.path(models.ANY_SIZE_RESNET), "pixel_values", range(160, 321))


def _network(build: Callable[[], bytes], smallest: int, largest: int) -> Runs:
    return _images(build(), "image", range(smallest, largest + 1, networks.MULTIPLE))


def _loop(graph: str, trips: int, shapes: list[tuple[int, ...]]) -> Runs:
    """A short run at the first shape warms up."""
    import onnx.parser

    def feeds(trips: int, shape: tuple[int, ...]) -> Feeds:
        return {"trips": np.array(trips), "x": normal(shape), "w": normal(shape[-1:], seed=1) / 4}

    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    timed = [feeds(trips, shape) for shape in shapes[1:]]
    return model.SerializeToString(), [feeds(20, shapes[0])], timed


def _new_length(name: str, middle: int, reach: int, timed: int) -> Case:
    inputs = partial(_text, name, middle - reach, middle + reach, timed)
    case = _case(f"new length {name} 1x{middle}", inputs)
    return replace(case, timing="first-extra")


SUITES = [
    Suite(
        "changing-shapes",
        "a run at a size not seen before, against onnxruntime",
        [
            _case("minilm, 8 to 128 tokens", partial(_text, "minilm", 8, 128)),
            _case("piper, 15 to 79 phonemes", _speech, engines.in_float64),
            _case("resnet-50, sides of 160 to 320", _resnet),
            _case("u-net, sides of 128 to 320", partial(_network, networks.unet, 128, 320)),
            _case("detector, sides of 320 to 640", partial(_network, networks.detector, 320, 640)),
        ],
        against=[ONNXRUNTIME],
        mean_speedup=1.2,
        floor_speedup=1.0,
        only_when_named=True,
    ),
    Suite(
        "new-length",
        "what the first run at a new length, near the one named, takes over the second",
        [
            _new_length("minilm", 24, reach=20, timed=38),
            _new_length("minilm", 128, reach=32, timed=62),
            _new_length("distilgpt2", 24, reach=8, timed=14),
        ],
        against=[],  # a difference may be zero or less, so a ratio of two says nothing
        most_seconds=0.3e-3,
        only_when_named=True,
    ),
    Suite(
        "loop",
        "ONNX's Loop, against onnxruntime",
        [
            _case("100,000 small trips", partial(_loop, _SMALL_TRIPS, 100_000, [(8,), (16,)])),
            replace(
                _case(
                    "500 trips that each add a row",
                    partial(_loop, _GROWING, 500, [(1, n) for n in range(56, 73)]),
                ),
                counts=False,
            ),
        ],
        against=[ONNXRUNTIME],
        floor_speedup=1.0,
        only_when_named=True,
    ),
]
