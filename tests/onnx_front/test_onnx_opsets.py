"""Each operator that we support, in each of its versions, beside onnxruntime."""

from collections import defaultdict
from functools import cache

import numpy as np
import onnx
import pytest
from building import ML, peer
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from opset_cases import CASES, Items, Maybe

from onednn_ops.onnx import InferenceSession, coverage
from onednn_ops.onnx.schemas import OLDEST_OPSET
from onednn_ops.onnx.types import describe, type_of

REFERENCE = "onnx.reference's answer"
# Where onnxruntime departs from the specification: in which opsets, why, and the right answer.
DISAGREEMENTS = {
    "AveragePool overhang": ({19, 22}, "ONNX's own test counts it", [np.float32([[[1, 3, 5, 3]]])]),
    "Bernoulli certain": ({15, 22}, "a 1 comes with probability p, not 1 - p", REFERENCE),
    "Clip infinity": ({13}, "the schema's function applies only the bounds given", REFERENCE),
    "Conv sparse": ({7, 11, 22}, "no negative padding is specified for it", REFERENCE),
    "LabelEncoder NaN": ({2}, "a key of NaN matches any NaN", [np.int64([3, -1, -1, -1, -1, 4])]),
    "LinearClassifier binary softmax": ({1}, "post_transform applies to any scores", REFERENCE),
    "LinearRegressor probit": (
        {1},
        "it only approximates the quantile",
        [np.float32([[1.959964]])],
    ),
    "LpPool sparse": ({7, 11, 18, 22}, "both ends share a padding of -2", [np.float32([[[1, 5]]])]),
    "MaxPool NaN": (
        {8, 10, 11, 12, 22},
        "unspecified; NaN wins, as in Max and in PyTorch",
        [np.float32([[[2.5, np.nan]]]), np.int64([[[0, 5]]])],
    ),
    "Resize bytes": (
        {13, 18, 19},
        "no rounding is specified; it truncates 0.75, and we round as onnx.reference does",
        REFERENCE,
    ),
    "TreeEnsembleRegressor base": ({1, 3, 5}, "a target with no leaf has its base", REFERENCE),
}
REFUSED = {"CastMap", "CategoryMapper"}
UNCHECKED = {"ImageDecoder"}  # onnxruntime lacks it, and ONNX's node tests cover it
# Each has a case that is newer than onnxruntime, and is held to onnx.reference.
WITHOUT_PEER = {"DequantizePacked", "Expm1", "GeGLU", "Gemm", "GroupedMatMul", "HammingWindow"}
WITHOUT_PEER |= {"Log1p", "LogCumSumExp", "Pack", "SwiGLU", "Unpack"}


@cache
def versions():
    """The schemas of each operator, with the first opset from ours on that has each."""
    found = defaultdict(dict)
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        if schema.domain in ("", ML):
            opset = max(schema.since_version, 1 if schema.domain else OLDEST_OPSET)
            found[schema.name][opset] = schema
    return found


def typed(value):
    """What is fed for a case's input, and its type."""
    if isinstance(value, Maybe):
        return value.value, helper.make_optional_type_proto(type_of(value.value))
    if isinstance(value, Items):
        return list(value), type_of(list(value))
    if isinstance(value, dict):
        number = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
        return value, helper.make_map_type_proto(onnx.TensorProto.STRING, number)
    array = np.asarray(value)
    if array.dtype == float and not isinstance(value, np.ndarray):
        array = array.astype(np.float32)
    return np.array(array, order="C"), type_of(array)


def built(case, schema, opset):
    """A model and its feeds, unless the case does not fit this version."""
    formals = [formal.name for formal in schema.inputs]
    attrs = {name: x for name, x in case.named.items() if name in schema.attributes}
    given = dict(enumerate(case.inputs))
    for name in case.named.keys() - attrs.keys():
        if name not in formals:
            return None
        given[formals.index(name)] = case.named[name]
    inputs = {i: typed(x) for i, x in given.items() if x is not None}
    count = max(inputs, default=-1) + 1
    required = {name for name, attribute in schema.attributes.items() if attribute.required}
    if not (
        opset in case.opsets
        and schema.min_input <= count <= schema.max_input
        and case.outputs <= schema.max_output
        and required <= attrs.keys()
        and all(
            isinstance(x, dict) or describe(kind) in schema.inputs[min(i, len(formals) - 1)].types
            for i, (x, kind) in inputs.items()
        )
    ):
        return None
    names = [f"x{i}" if i in inputs else "" for i in range(count)]
    results, fed = [f"y{i}" for i in range(case.outputs)], sorted(inputs)[:1]
    graph = helper.make_graph(
        [helper.make_node(schema.name, names, results, domain=schema.domain, **attrs)],
        schema.name,
        [helper.make_value_info(names[i], inputs[i][1]) for i in fed],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(x, names[i]) for i, (x, _) in inputs.items() if i not in fed],
    )
    opsets = [helper.make_opsetid(*pair) for pair in ({"": 17} | {schema.domain: opset}).items()]
    made = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return made, {names[i]: inputs[i][0] for i in fed}


def agree(a, b):
    if isinstance(b, list):
        return isinstance(a, list) and len(a) == len(b) and all(map(agree, a, b))
    if isinstance(b, dict):
        return a == b
    b = np.asarray(b)
    if b.dtype.kind in "OU":
        return a.dtype == object and a.tolist() == b.tolist()
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return np.allclose(a, b, 2e-5, 2e-5, True) if b.dtype.kind == "f" else np.array_equal(a, b)


def is_missing(error):
    """onnxruntime has no kernel for this version, as against refusing the node."""
    return any(
        why in str(error) for why in ("NOT_IMPLEMENTED", "is deprecated", "official support")
    )


@pytest.mark.filterwarnings("ignore:this model will mostly run in onnx.reference")
@pytest.mark.parametrize("op", sorted(versions().keys() - REFUSED - UNCHECKED))
def test_each_version(op):
    """A version that onnxruntime lacks is held to its answer for the version before."""
    theirs, wrong, without_peer, used = {}, [], False, set()
    for opset, schema in versions()[op].items():
        models = {i: x for i, case in enumerate(CASES[op]) if (x := built(case, schema, opset))}
        assert models, f"no case fits opset {opset}"
        used.update(models)
        for i, (made, feeds) in models.items():
            try:
                theirs[i] = peer(made).run(None, feeds)
            except Exception as error:
                if not is_missing(error):
                    raise
            name = f"{op} {CASES[op][i].label}"
            without_peer |= i not in theirs
            opsets, _, settled = DISAGREEMENTS.get(name, ((), "", None))
            right = settled if opset in opsets else theirs.get(i, REFERENCE)
            if right is REFERENCE:
                right = ReferenceEvaluator(made).run(None, feeds)
            if opset in opsets:
                assert not agree(theirs[i], right), f"{name} now agrees in opset {opset}"
            if not agree(InferenceSession(made).run(None, feeds), right):
                wrong.append((opset, i))
    assert wrong == []
    assert len(used) == len(CASES[op]), "a case fits no version"
    assert op in WITHOUT_PEER or not without_peer


def test_no_operator_is_left_out():
    lacking = {
        op
        for op, schemas in versions().items()
        for opset, schema in schemas.items()
        if not coverage._can_run(op, schema.domain, opset)
    }
    assert lacking == REFUSED
    assert CASES.keys() == versions().keys() - REFUSED - UNCHECKED
    labelled = {f"{op} {case.label}" for op in CASES for case in CASES[op] if case.label}
    assert labelled == DISAGREEMENTS.keys()
