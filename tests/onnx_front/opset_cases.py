"""Calls of each standard operator, written so that they fit as many of its opsets as can be."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import onnx
from building import floats
from onnx import TensorProto, numpy_helper

F32, U8, I8, I32 = np.float32, np.uint8, np.int8, np.int32
CASES = defaultdict(list)


class Case(NamedTuple):
    inputs: tuple
    named: dict  # each an attribute or an input, whichever the opset has of that name
    outputs: int
    opsets: range
    label: str  # for one on which onnxruntime differs


def case(ops, *inputs, outputs=1, since=1, until=1000, label="", **named):
    for op in ops.split():
        CASES[op].append(Case(inputs, named, outputs, range(since, until), label))


class Items(list):
    """A sequence of tensors."""


class Maybe(NamedTuple):
    """An optional value that holds a tensor."""

    value: np.ndarray


def whole(low, high, *shape, dtype=np.int64):
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(dtype)


def text(*words):
    return np.array(words, object)


def tensor(values):
    return numpy_helper.from_array(np.asarray(values))


X, ROW, CUBE, MATRIX = floats(2, 4, 7, 10), floats(10), floats(3, 4, 5), floats(6, 5)
UNIT, POSITIVE, SCALAR = np.tanh(X) * F32(0.9), np.abs(X) + 1, F32(-0.75)
WHOLE, FLAGS, EDGES = whole(-9, 9, 4, 10), X > 0, F32([np.nan, np.inf, -np.inf, 0, -1.5, 2.5])
BYTES, WORDS = whole(0, 256, 2, 4, 7, 10, dtype=U8), text("The", "cat", "sat on", "a", "mat")

# Elementwise
case("Abs Neg Ceil Floor Round Sign Relu Sigmoid Tanh Exp Erf Expm1 Identity", X)
case("Sin Cos Atan Sinh Cosh Asinh Softplus Softsign Mish HardSwish Gelu", X)
case("Acos Asin Atanh Tan Log1p", UNIT)
case("Acosh Log Sqrt Reciprocal", POSITIVE)
case("Round IsNaN IsInf", EDGES)
case("IsInf", EDGES, detect_negative=0)
case("Elu Selu Celu LeakyRelu HardSigmoid ThresholdedRelu Swish", X, alpha=0.7)
case("Elu Selu Celu LeakyRelu HardSigmoid ThresholdedRelu Swish Shrink Gelu Mish", SCALAR)
case("Gelu", X, approximate="tanh")
case("Shrink", X, bias=0.2, lambd=0.7)
case("Add Sub Mul Div Less LessOrEqual Greater GreaterOrEqual PRelu SwiGLU", X, X[::-1])
case("GeGLU", X, X[::-1])
case("Add Sub Mul Div Mod Equal", WHOLE, whole(1, 5, 10))
case("Mod", X, ROW, fmod=1)
case("Pow", POSITIVE, ROW)
case("Pow", X, 3)
case("Max Min Sum Mean", X, X[::-1], UNIT)
case("And Or Xor", FLAGS, ROW > 0)
case("Not", FLAGS)
case("Where", FLAGS, X, ROW)
case("BitwiseAnd BitwiseOr BitwiseXor", WHOLE, WHOLE[0])
case("BitwiseNot", WHOLE)
case("BitShift", BYTES, whole(0, 8, 10, dtype=U8), direction="LEFT")
case("BitCast", X, to=TensorProto.INT32)
case("Clip", X, min=-0.5, max=0.25)
case("Clip", EDGES[1:], min=0.0, label="infinity")
case("Cast", X * 9, to=TensorProto.INT32)
case("Cast", text("100.5", "-7.9", "300", "9007199254740993"), to=TensorProto.INT64)
case("Cast", EDGES, to=TensorProto.STRING, since=9)
case("CastLike", X, np.float16(0))
case("Dropout", X)

# Reductions
REDUCTIONS = "Sum Mean Max Min Prod L1 L2 SumSquare LogSum LogSumExp"
for name in REDUCTIONS.split():
    case(f"Reduce{name}", POSITIVE, axes=[1, 3], keepdims=0)
    case(f"Reduce{name}", POSITIVE[0, 0, 0])
case("ArgMax ArgMin", np.rint(X), axis=2)
case("ArgMax ArgMin", np.rint(X), axis=-1, keepdims=0, select_last_index=1)
case("Softmax LogSoftmax Hardmax", np.rint(X))
case("Softmax LogSoftmax Hardmax", X, axis=2)
case("Softmax LogSoftmax Hardmax", CUBE, axis=0)
case("CumSum CumProd", X, 2, exclusive=1, reverse=1)
case("LogCumSumExp", X, axis=1)
case("TopK", np.rint(X), k=3, axis=2, outputs=2)
case("TopK", np.rint(X), [3], outputs=2)
case("TopK", WHOLE, [3], largest=0, outputs=2)
case("Unique", WHOLE, outputs=4)
case("Unique", whole(0, 2, 2, 9), axis=1, sorted=0, outputs=4)

# Shapes and movement
case("Constant", value=tensor(MATRIX))
case("ConstantOfShape", [2, 3], value=tensor([7]))
case("Shape Size Flatten Transpose NonZero", np.rint(X))
case("Shape", X, start=1, end=-1)
case("Flatten", X, axis=3)
case("Transpose", X, perm=[2, 0, 3, 1])
case("Reshape", X, [0, -1, 5])
case("Squeeze", X[:1, :, :1], axes=[2])
case("Unsqueeze", X, axes=[0, 3])
case("Expand", X[:, :1], [3, 1, 4, 1, 1])
case("Tile", CUBE, [2, 1, 3])
case("Concat", X, UNIT, axis=2)
case("Split", X, split=[3, 4], axis=2, outputs=2)
case("Split", X, axis=3, outputs=2, until=18)
case("Split", X, axis=2, num_outputs=3, outputs=3)
case("Slice", X, starts=[1, -4], ends=[9, -1], axes=[1, 3])
case("Slice", X, starts=[8], ends=[-99], axes=[3], steps=[-3])
for mode in ("constant", "reflect", "edge"):
    case("Pad", X, pads=[0, 0, 1, 2, 0, 0, 3, 0], mode=mode)
case("Pad", X, pads=[1, 2], axes=[-1], mode="wrap", since=19)
case("CenterCropPad", X, [4, 13], axes=[2, 3])
case("Trilu", X, -1, upper=0)
case("EyeLike", MATRIX, k=1)
case("Range", F32(1), F32(9), F32(1.5))
case("DepthToSpace", X, blocksize=2)
case("DepthToSpace", floats(1, 8, 2, 3), blocksize=2, mode="CRD")
case("SpaceToDepth", X[:, :, :6], blocksize=2)
case("ReverseSequence", CUBE, [1, 3, 2, 3])
case("ReverseSequence", CUBE, [1, 4, 2], batch_axis=0, time_axis=1)
case("Col2Im", floats(2, 8, 12), [4, 5], [2, 2])
case("Col2Im", floats(1, 4, 6), [5, 4], [2, 2], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 0])
case("Pack", BYTES % 8, bits=3)
case("Unpack", BYTES, 26, bits=3)

# Indexing
PLACES = np.argsort(MATRIX, 1)[:4, :3]
case("Gather", X, [[0, 6], [2, 2]], axis=2)
case("GatherElements", MATRIX, PLACES, axis=1)
case("GatherND", X, [[0, 1], [1, 3]])
case("GatherND", X, [[[1]], [[3]]], batch_dims=1)
case("Scatter ScatterElements", MATRIX, PLACES, floats(4, 3), axis=1)
case("ScatterElements", MATRIX, PLACES // 2, floats(4, 3), axis=1, reduction="mul")
case("ScatterND", CUBE, [[0, 1], [2, 3]], floats(2, 5))
case("ScatterND", CUBE, [[1], [1]], floats(2, 4, 5), reduction="max", since=18)
case("TensorScatter", X, floats(2, 4, 2, 10), [1, 4])
case("TensorScatter", X, floats(2, 4, 2, 10), [1, 6], mode="circular")
case("Compress", X, [True, False, True], axis=1)
case("OneHot", whole(0, 6, 3, 4), 5, F32([-1, 2]), axis=1)
case("OneHot", [-1, 2, -9], 5, F32([0, 1]), since=11)

# Layers
FILTERS, WINDOW = floats(6, 2, 3, 2), {"strides": [2, 3], "pads": [1, 0, 2, 1]}
VECTORS = floats(4), floats(4, seed=1), floats(4, seed=2), np.abs(floats(4, seed=3))
case("MatMul", X, floats(10, 3))
case("Gemm", MATRIX, floats(3, 6), floats(3), transA=1, transB=1, alpha=0.5, beta=2.0)
case("Gemm", ROW, floats(10, 3), transA=1, since=29)
case("GroupedMatMul", MATRIX, floats(3, 5, 4), whole(0, 3, 6, 2))
case("Einsum", CUBE, MATRIX, equation="abc,dc->dba")
case("Det", floats(2, 3, 3))
case("Conv", X, FILTERS, floats(6), group=2, dilations=[2, 1], **WINDOW)
case("Conv", X, FILTERS, group=2, strides=[2, 3], auto_pad="SAME_LOWER")
case("ConvTranspose", X, floats(4, 3, 3, 2), floats(6), group=2, output_padding=[1, 0], **WINDOW)
case("ConvTranspose", X, floats(4, 3, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER")
case("ConvTranspose", X, floats(4, 3, 3, 3), strides=[2, 2], output_shape=[14, 20])
case("DeformConv", X[:1, :, :3, :4], floats(2, 4, 2, 2), floats(1, 8, 2, 3), floats(2))
case("CausalConvWithState", CUBE, floats(4, 1, 3), floats(4), floats(3, 4, 2), outputs=2)
POOLS = "MaxPool AveragePool LpPool"
case(POOLS, X, kernel_shape=[3, 2], **WINDOW)
case(POOLS, X, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1)
case(POOLS, X, kernel_shape=[2, 3], dilations=[2, 2])
case(POOLS, X, kernel_shape=[2, 3], auto_pad="SAME_LOWER", pads=[1, 0, 0, 2])
case(POOLS, X, kernel_shape=[8, 3], strides=[2, 2])
case("MaxPool", np.rint(X), kernel_shape=[3, 2], outputs=2, **WINDOW)
case("MaxPool", X, kernel_shape=[3, 5], storage_order=1, outputs=2)
case("AveragePool", X, kernel_shape=[3, 2], count_include_pad=1, **WINDOW)
case("AveragePool", X, kernel_shape=[1, 1], strides=[4, 4], auto_pad="SAME_UPPER", since=19)
LINE_OF_8, SPARSE = np.arange(8, dtype=F32)[None, None], {"kernel_shape": [1], "strides": [4]}
case("MaxPool", EDGES[None, None, ::-1], kernel_shape=[3], strides=[3], outputs=2, label="NaN")
case("LpPool", LINE_OF_8[..., :7], auto_pad="SAME_LOWER", label="sparse", **SPARSE)
case("Conv", LINE_OF_8, F32([[[1]]]), auto_pad="SAME_UPPER", label="sparse", **SPARSE)
OVERHANG = {"kernel_shape": [2], "dilations": [2], "strides": [2], "ceil_mode": 1}
case("AveragePool", LINE_OF_8, count_include_pad=1, label="overhang", **OVERHANG)
case("GlobalAveragePool GlobalMaxPool GlobalLpPool", X)
case("MaxUnpool", CUBE[:1, :2, :2], [[[1, 2], [4, 7]]], kernel_shape=[2], strides=[2])
case("BatchNormalization", X, *VECTORS, epsilon=0.01)
case("BatchNormalization", CUBE, *np.abs(floats(4, 4, 5)), spatial=0)
case("BatchNormalization", X, *VECTORS, training_mode=1, outputs=3)
case("InstanceNormalization", X, *VECTORS[:2])
case("GroupNormalization", X, floats(2), floats(2, seed=1), num_groups=2, until=21)
case("GroupNormalization", X, *VECTORS[:2], num_groups=2, since=21)
case("LayerNormalization", X, floats(7, 10), ROW, axis=2, outputs=3)
case("RMSNormalization", X, ROW)
case("LpNormalization", X, axis=1, p=1)
case("MeanVarianceNormalization", X)
case("LRN", X, size=3, alpha=0.1)
LABELS = whole(0, 4, 3, 5)
case("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", CUBE, LABELS, VECTORS[3], ignore_index=1)
case("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", CUBE, LABELS, reduction="none")
for name, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
    weights = floats(2, 3 * gates, 5), floats(2, 3 * gates, 3) / 2, floats(2, 6 * gates)
    case(
        name, CUBE, *weights, I32([3, 1, 2, 3]), hidden_size=3, direction="bidirectional", outputs=2
    )
KEYS = floats(2, 2, 7, 10)
case("Attention", X, KEYS, KEYS[::-1], is_causal=1)
case("Attention", X, KEYS, KEYS[::-1], floats(7, 7), softcap=2.0)
case("RotaryEmbedding", X, floats(9, 5), floats(9, 5, seed=1), whole(0, 9, 2, 7), interleaved=1)
HEADS = {"q_num_heads": 1, "kv_num_heads": 1}
case("LinearAttention", CUBE, CUBE[::-1], CUBE, update_rule="linear", outputs=2, **HEADS)

# Quantised values
SIGNED, GRID = whole(-60, 60, 6, 2, 3, 2, dtype=I8), (F32(0.02), U8(120))
case("QuantizeLinear", X, *GRID)
case("QuantizeLinear", X, VECTORS[3] / 9, I8([0, 1, -5, 9]), since=13)
case("DequantizeLinear", BYTES, *GRID)
case("DequantizeLinear", BYTES, np.abs(floats(2, 4, 7, 3)), axis=3, block_size=4)
case("DequantizePacked", np.tile(BYTES.ravel()[:18] % 60, 2), format="gguf:q4_0", shape=[2, 32])
case("DynamicQuantizeLinear", X, outputs=3)
case("MatMulInteger", BYTES, BYTES[0, 0].T, U8(3), U8(130))
case("ConvInteger", BYTES, U8(SIGNED + 60), U8(9), U8(60), group=2, **WINDOW)
case("QLinearMatMul", BYTES, *GRID, BYTES[0, 0].T, *GRID, F32(0.37), U8(99))
case("QLinearConv", BYTES, *GRID, SIGNED, np.abs(floats(6)), I8([0] * 6), F32(3.7), U8(99), group=2)

# Images and signals
for mode in ("nearest", "linear"):
    case("Upsample Resize", X, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, until=11)
for mode in ("nearest", "linear", "cubic"):
    case("Resize", X, F32([]), F32([]), [2, 4, 19, 7], mode=mode, since=11)
case("Resize", U8([[[[0, 3]]]]), None, F32([1, 1, 1, 2]), mode="linear", since=13, label="bytes")
case("Resize", X, sizes=[3, 4], axes=[2, 3], mode="linear", antialias=1)
POINTS = floats(2, 5, 6, 2)
for padding in ("zeros", "border", "reflection"):
    case("GridSample", X, POINTS, padding_mode=padding)
    case("GridSample", X, POINTS, padding_mode=padding, mode="nearest", align_corners=1)
    case("GridSample", X, POINTS, padding_mode=padding, mode="bicubic", until=20)
    case("GridSample", X, POINTS, padding_mode=padding, mode="cubic", align_corners=1, since=20)
    case("GridSample", floats(2, 9, 3, 4, 5), floats(2, 3, 2, 4, 3), padding_mode=padding, since=20)
case("AffineGrid", floats(2, 2, 3), [2, 1, 4, 5])
BOXES = F32([[1, 1, 5, 6], [-3, 2, 14, 4.5], [2, 2, 2.2, 2.1]])
case("RoiAlign", X, BOXES, [0, 1, 1], output_height=2, output_width=3)
case("RoiAlign", X, BOXES, [1, 0, 1], mode="max", sampling_ratio=2, spatial_scale=0.5)
case("MaxRoiPool", X, np.insert(BOXES, 0, 1, axis=1), pooled_shape=[2, 3])
CORNERS = np.abs(floats(2, 9, 4))
case("NonMaxSuppression", CORNERS, floats(2, 3, 9), [4], F32([0.1]), F32([-0.5]))
case("NonMaxSuppression", CORNERS, floats(2, 3, 9), [4], F32([0.2]), center_point_box=1)
case("BlackmanWindow HannWindow", 9, periodic=0)
case("HammingWindow", 9, periodic=0, until=29)
case("HammingWindow", 9, since=29)  # its coefficients changed
case("MelWeightMatrix", 4, 32, 8000, F32(20), F32(3800))
case("DFT", floats(2, 6, 4, 1))
case("DFT", floats(2, 6, 4, 2), 8, axis=2, inverse=1)
case("DFT", floats(2, 6, 1), onesided=1)
case("STFT", floats(2, 40, 1), 5, ROW, 10)

# Random numbers, with no room for chance
case("RandomNormal", shape=[2, 3], mean=2.0, scale=1e-9)
case("RandomUniform", shape=[2, 3], low=2.0, high=2.000001)
case("RandomNormalLike", X, mean=2.0, scale=1e-9)
case("RandomUniformLike", X, low=2.0, high=2.000001)
case("Bernoulli", F32(FLAGS), label="certain")
case("Multinomial", F32([[0, 99], [99, 0]]), sample_size=3)

# Text
case("StringConcat", WORDS, text("s"))
case("StringSplit", WORDS, outputs=2)
case("StringSplit", WORDS, delimiter="a", maxsplit=1, outputs=2)
case("StringNormalizer", WORDS, case_change_action="UPPER", stopwords=["the"], locale="C")
case("RegexFullMatch", WORDS, pattern=".at")
GRAMS = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1, "ngram_counts": [0, 2]}
GRAMS |= {"ngram_indexes": [0, 1, 2, 3], "pool_int64s": [0, 2, 1, 2, 0, 0]}
for mode in ("TF", "IDF", "TFIDF"):
    case("TfIdfVectorizer", whole(0, 3, 2, 9), mode=mode, weights=[0.5, 1.0, 2.0, 3.0], **GRAMS)

# Control flow and containers
graph, ITEMS = onnx.parser.parse_graph, Items(CUBE)
case(
    "If",
    True,
    then_branch=graph("g () => (float[1] a) { a = Constant<value = float[1] {1}>() }"),
    else_branch=graph("g () => (float[1] b) { b = Constant<value = float[1] {2}>() }"),
)
TRIP = """g (int64 i, bool c, float[10] s) => (bool d, float[10] t, float[10] u)
    { d = Identity(c)  t = Add(s, s)  u = Neg(s) }"""
case("Loop", 3, True, ROW, body=graph(TRIP), outputs=2)
STEP = graph("g (float[5] s, float[5] x) => (float[5] t, float[5] u) { t = Add(s, x)  u = Neg(t) }")
case("Scan", None, MATRIX[:3], CUBE, body=STEP, num_scan_inputs=1, outputs=2, until=9)
case("Scan", MATRIX[0], MATRIX, body=STEP, num_scan_inputs=1, scan_output_axes=[1], outputs=2)
case("SequenceMap", ITEMS, body=graph("g (float[4, 5] x) => (float[4, 5] y) { y = Neg(x) }"))
case("SequenceEmpty")
case("SequenceConstruct", X, ROW)
case("SequenceLength SequenceErase", ITEMS)
case("SequenceAt SequenceErase", ITEMS, -2)
case("SequenceInsert", ITEMS, ROW, 1)
case("ConcatFromSequence", ITEMS, axis=1, new_axis=1)
case("SplitToSequence", X, 3, axis=2)
case("Optional", X)
case("OptionalHasElement OptionalGetElement", Maybe(X))

# The domain ai.onnx.ml
TABLE, FIVE = whole(-3, 4, 6, 5), floats(5).tolist()
NODES = {
    "nodes_treeids": [0, 0, 0, 1, 1, 1],
    "nodes_nodeids": [0, 1, 2] * 2,
    "nodes_featureids": [1, 0, 0, 3, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF", "BRANCH_GT", "LEAF", "LEAF"],
    "nodes_values": [0.5, 0.0, 0.0, -0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0] * 2,
    "nodes_falsenodeids": [2, 0, 0] * 2,
}


def leaves(prefix, ids, weights=(0.25, 0.125, 0.5, 0.0625)):
    fields = {"treeids": [0, 0, 1, 1], "nodeids": [1, 2] * 2, "ids": ids, "weights": [*weights]}
    return NODES | {f"{prefix}_{name}": values for name, values in fields.items()}


def both_outputs(op, x, **named):
    case(op, x, outputs=2, **named)


TREES, THREE = leaves("target", [0, 1] * 2), leaves("class", [0, 1, 2, 1])
SUPPORT = {"support_vectors": floats(15).tolist(), "kernel_params": [0.1, 1.0, 2.0]}
MACHINE = SUPPORT | {"coefficients": FIVE[:3], "rho": [0.1]}
MACHINES = SUPPORT | {"coefficients": floats(6).tolist(), "rho": FIVE[:3], "kernel_type": "RBF"}
MACHINES |= {"classlabels_ints": [3, 4, 5], "vectors_per_class": [1, 1, 1]}
LINE = {"coefficients": FIVE, "intercepts": [0.1], "classlabels_ints": [5, 8]}
for x in (MATRIX, TABLE):
    case("Scaler", x, offset=FIVE, scale=FIVE[::-1])
    for norm in ("MAX", "L1", "L2"):
        case("Normalizer", x, norm=norm)
    case("OneHotEncoder", np.abs(x), cats_int64s=[2, 0, 1])
    case("ArrayFeatureExtractor", x, [4, 0])
    case("FeatureVectorizer", x, x, inputdimensions=[3, 6])
    both_outputs("LinearClassifier", x, **LINE)
    both_outputs("TreeEnsembleClassifier", x, classlabels_int64s=[4, 5, 6], **THREE)
    both_outputs("SVMClassifier", x, **MACHINES)
case("Normalizer", F32([[-4, 2], [-4, -2], [0, 0], [-1, 0]]))
case("Normalizer", ROW, norm="L2")
case("Binarizer", MATRIX, threshold=0.5)
case("Imputer", EDGES, imputed_value_floats=[7.0], replaced_value_float=np.nan)
case("Imputer", TABLE, imputed_value_int64s=[5, 6, 7, 8, 9], replaced_value_int64=-1)
case("LabelEncoder", WORDS, classes_strings=["a", "cat"], default_int64=-5)
case("LabelEncoder", TABLE, classes_strings=["a", "cat"], default_string="?")
case("LabelEncoder", TABLE, keys_int64s=[1, 2], values_strings=["long word", "b"])
case("LabelEncoder", EDGES, keys_floats=[np.nan, 2.5], values_int64s=[3, 4], label="NaN")
SHORTS = {"values_tensor": tensor(np.int16([3, 4])), "default_tensor": tensor(np.int16([9]))}
case("LabelEncoder", WORDS, keys_tensor=tensor(WORDS[:2]), **SHORTS)
case("OneHotEncoder", WORDS, cats_strings=["cat", "a"])
case("DictVectorizer", {"b": 2.0, "c": 0.5}, string_vocabulary=["a", "b", "c"])
case("ZipMap", MATRIX[:, :2], classlabels_strings=["a", "b"])

for how in ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"):
    linear = {"coefficients": floats(15).tolist(), "intercepts": FIVE[:3], "post_transform": how}
    letters = {"classlabels_strings": ["a", "b", "c"]}
    case("LinearRegressor", MATRIX, targets=3, **linear)
    both_outputs("LinearClassifier", MATRIX, **letters, **linear)
    both_outputs("TreeEnsembleClassifier", MATRIX, post_transform=how, **letters, **THREE)
    case("TreeEnsembleRegressor", MATRIX, n_targets=2, post_transform=how, **TREES)
case("LinearRegressor", MATRIX[0], coefficients=FIVE)
case("LinearRegressor", F32([[0.975]]), coefficients=[1.0], post_transform="PROBIT", label="probit")
both_outputs("LinearClassifier", MATRIX, post_transform="LOGISTIC", **LINE)
both_outputs("LinearClassifier", MATRIX, post_transform="SOFTMAX", label="binary softmax", **LINE)

BINARY = {"classlabels_int64s": [0, 1], "base_values": [0.1]}
MARGINS = BINARY | leaves("class", [0] * 4, (0.25, -0.125, -0.5, 0.25))
both_outputs("TreeEnsembleClassifier", MATRIX, **BINARY, **leaves("class", [0] * 4))
both_outputs("TreeEnsembleClassifier", MATRIX, **MARGINS)
both_outputs("TreeEnsembleClassifier", MATRIX, post_transform="LOGISTIC", **MARGINS)
for how in ("AVERAGE", "MIN", "MAX"):
    case("TreeEnsembleRegressor", MATRIX, n_targets=2, aggregate_function=how, **TREES)
case("TreeEnsembleRegressor", MATRIX, n_targets=2, base_values=[1.5, 2.0], label="base", **TREES)
BASED = leaves("target", [0] * 4) | {"base_values_as_tensor": tensor([2.5])}
case("TreeEnsembleRegressor", np.float64(MATRIX), n_targets=1, **BASED)

for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID"):
    case("SVMRegressor", MATRIX, n_supports=3, kernel_type=kernel, **MACHINE)
case("SVMRegressor", MATRIX, n_supports=3, one_class=1, kernel_type="RBF", **MACHINE)
both_outputs("SVMClassifier", MATRIX, prob_a=FIVE[:3], prob_b=FIVE[2:], **MACHINES)
both_outputs(
    "SVMClassifier", MATRIX, classlabels_strings=["a", "b"], vectors_per_class=[1, 2], **MACHINE
)
case(
    "TreeEnsemble",
    MATRIX,
    n_targets=2,
    tree_roots=[0],
    nodes_featureids=[1],
    nodes_modes=tensor(U8([0])),
    nodes_splits=tensor(F32([0.1])),
    nodes_truenodeids=[0],
    nodes_trueleafs=[1],
    nodes_falsenodeids=[1],
    nodes_falseleafs=[1],
    leaf_targetids=[0, 1],
    leaf_weights=tensor(F32([1.5, 2.5])),
)
