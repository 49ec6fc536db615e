"""Runs ONNX's own node tests. As a script, it prints the counts and every case that fails."""

import warnings
from collections import Counter
from copy import deepcopy

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import onednn_ops as dnn
from onednn_ops.onnx import InferenceSession
from onednn_ops.onnx.importer import RANDOM


def cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _same(actual, expected, case):
    if expected is None or actual is None:
        return actual is expected
    if isinstance(expected, list):
        same_length = isinstance(actual, list) and len(actual) == len(expected)
        return same_length and all(map(_same, actual, expected, [case] * len(actual)))
    actual, expected = np.asarray(actual), np.asarray(_plain(expected))
    if expected.dtype.kind in "OU":
        return actual.tolist() == expected.tolist()
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind in "biu":
        return np.array_equal(actual, expected)
    # The tolerances of onnx.backend.test.Runner.
    rtol = max(case.rtol, 2**-6) if expected.dtype == dnn.bfloat16 else case.rtol
    return np.allclose(actual.astype(float), expected.astype(float), rtol, case.atol, True)


def _passes(runner, case):
    """The answers are right, and the feeds are as they were."""
    names = [info.name for info in case.model.graph.input]
    for inputs, expected in case.data_sets:
        feeds = [deepcopy(_plain(x)) for x in inputs]
        results = runner.run(None, dict(zip(names, feeds, strict=False)))
        if not _same([*results, *feeds], [*expected, *inputs], case):
            return False
    return True


def outcome(case):
    """One of "ours", "reference" (with its help), "random", "wrong", "both wrong", or the error."""
    if any(node.op_type.startswith(RANDOM) for node in case.model.graph.node):
        return "random"  # the expected result is one draw, which a runtime repeats only by chance
    with warnings.catch_warnings(action="ignore"):
        try:
            with dnn.record() as calls:
                if _passes(InferenceSession(case.model), case):
                    helped = any(call.backend == "onnx.reference" for call in calls)
                    return "reference" if helped else "ours"
        except (ValueError, TypeError, IndexError, NotImplementedError, ImportError) as error:
            return repr(error)
        try:
            return "wrong" if _passes(ReferenceEvaluator(case.model), case) else "both wrong"
        except Exception:
            return "both wrong"


if __name__ == "__main__":
    outcomes = {case.name: outcome(case) for case in cases()}
    for name, result in outcomes.items():
        if result != "ours":
            print(name, result[:200])
    print(Counter(result if "(" not in result else "refused" for result in outcomes.values()))
