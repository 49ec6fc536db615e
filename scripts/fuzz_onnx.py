"""Loads and runs mutations of small ONNX models: each must give a result or a clear error.

    python scripts/fuzz_onnx.py 20000 [--first SEED]
    python scripts/fuzz_onnx.py --show SEED      # the model, and the traceback

Cases run in children with bounded time and memory, so that a crash names its seed. Linux only.
"""

import argparse
import math
import multiprocessing
import random
import resource
import signal
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx.reference  # once, not in every child
from onnx import helper, numpy_helper

import onednn_ops as dnn
from onednn_ops.onnx import InferenceSession
from onednn_ops.onnx.converters.registry import FOREIGN
from onednn_ops.onnx.examples import example_feeds

# ImportError is for an operator that needs an optional package, such as Pillow.
CLEAR = (ValueError, TypeError, IndexError, NotImplementedError, OSError, MemoryError, ImportError)
CPU_SECONDS, SPARE_BYTES, MOST_FED = 5, 1 << 30, 1 << 20
INTS = [0, 1, 2, 3, 4, 5, 7, 65, -1, -2, -3, -9, 2**31, 2**32 + 1, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 2.0, 1e-40, 3e38, math.inf, -math.inf, math.nan]
TEXTS = ["", "x", "SAME_UPPER", "VALID", "reflect", "linear", "max", "bidirectional", "ij,j->", "é"]
SCHEMAS = sorted((s for s in onnx.defs.get_all_schemas() if not s.domain), key=lambda s: s.name)
# Whatever has a converter with a `domain` is tried in place of other nodes.
OWN_SCHEMAS = [FOREIGN[key].schema for key in sorted(FOREIGN)]
LOCAL = '<domain: "local", opset_import: ["": 18, "local": 1]>'

# A model's nodes, from x to y; x's shape; and its initializers: a tuple is a shape, and a list or
# an array is values. `ms.` stands for onnxruntime's domain.
MLP = "h = Gemm<alpha=0.5, transB=1>(x, w, b) r = Relu(h) m = MatMul(r, w) y = Softmax<axis=1>(m)"
FILTERS = np.arange(-126, 126, 7, dtype=np.int8).reshape(2, 2, 3, 3)
GRIDS = {"k": (), "z": np.uint8(9), "s": (2,), "o": np.int8([0, 3])}
CODES = np.arange(0, 240, 5, dtype=np.uint8).reshape(3, 16)
MODELS = {
    "mlp": (MLP, "N,4", {"w": (3, 4), "b": (3,)}),
    "large": (MLP, "N,64", {"w": (65, 64), "b": (65,)}),
    "external": (MLP, "N,4", {"w": (3, 4), "b": (3,)}),
    "conv": (
        """c = Conv<pads=[1,1,1,1], strides=[1,1], dilations=[1,1], group=2>(x, w, b)
        n = BatchNormalization<epsilon=9.0>(c, b, b, b, b) r = Relu(n)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) t = ConvTranspose<strides=[2,2]>(p, w)
        a = AveragePool<kernel_shape=[2,2], pads=[0,0,1,1]>(t) l = LRN<size=3>(a)
        g = GlobalAveragePool(l) y = Flatten<axis=1>(g)""",
        "N,4,6,6",
        {"w": (4, 2, 3, 3), "b": (4,)},
    ),
    "attention": (
        """e = Gather(w, ids) s = Add(x, e) n = LayerNormalization<axis=-1>(s, b, b)
        h = Reshape(n, heads) q = Transpose<perm=[0,2,1,3]>(h) k = Transpose<perm=[0,2,3,1]>(h)
        l = MatMul(q, k) c = Constant<value=float {2}>() d = Div(l, c) p = Softmax<axis=-1>(d)
        o = MatMul(p, q) z = Shape(x) y = Reshape(o, z)""",
        "N,3,4",
        {"w": (5, 4), "b": (4,), "ids": [0, 4, 2], "heads": [0, 3, 2, 2]},
    ),
    "movement": (
        """p = Pad<mode="edge">(x, pads) s = Slice(p, one, four, one, one) t = Tile(s, two)
        a, b = Split<axis=1, num_outputs=2>(t) c = Concat<axis=0>(a, b) v, i = TopK(c, one)
        g = GatherElements<axis=1>(c, i) r = Resize<mode="linear">(g, "", "", two)
        u = Unsqueeze(r, one) f = ConstantOfShape(two) m = ReduceSum(f, one) y = Mul(u, m)""",
        "2,3",
        {"pads": [0, 1, 0, 1], "one": [1], "four": [4], "two": [2, 2]},
    ),
    "recurrent": (
        """o, h = LSTM<hidden_size=1>(x, w, r) s = SplitToSequence(o)
        c = ConcatFromSequence<axis=0>(s) q = QuantizeLinear(c, k) y = DequantizeLinear(q, k)""",
        "3,N,2",
        {"w": (1, 4, 2), "r": (1, 4, 1), "k": ()},
    ),
    "control": (
        """m = ReduceMax<keepdims=0>(x) c = Greater(m, k) n = Size(x)
        i = If<then_branch = t () => (float[2,3] p) { p = Neg(x) },
               else_branch = e () => (float[2,3] q) { q = Add(x, k) }>(c)
        l, all = Loop<body = b (int64 j, bool go, float[2,3] s) => (bool on, s2, s3)
            { on = Identity(go) s2 = Add(s, x) s3 = Relu(s) }>(n, "", i)
        z, y = Scan<num_scan_inputs=1, body = a (float[2,3] u, float[2,3] v) => (u2, v2)
            { u2 = Mul(u, v) v2 = Tanh(u) }>(l, all)""",
        "2,3",
        {"k": ()},
    ),
    "functions": (
        f"""h = local.F<slope=0.5>(x, w) s = HardSwish(h) y = local.G(s) }}
        {LOCAL} F <slope> (a, b) => (c)
            {{ m = MatMul(a, b) l = LeakyRelu<alpha: float = @slope>(m) c = local.G(l) }}
        {LOCAL} G (a) => (c) {{ c = MeanVarianceNormalization<axes=[1]>(a)""",
        "N,4",
        {"w": (4, 3)},
    ),
    "encoder": (
        """e, n = ms.EmbedLayerNormalization(ids, ids, t, t, t, g, g, ids) s = ms.BiasAdd(x, g, e)
        a, p = ms.Attention<num_heads=2, unidirectional=1>(s, w, b, n)
        h = ms.SkipLayerNormalization<epsilon=0.1>(a, s, g, g, g) f = ms.BiasGelu(h, g)
        m = ms.MultiHeadAttention<num_heads=2, scale=0.5>(f, h, a, b, ids)
        u = ms.FusedMatMul<alpha=0.5, transB=1>(m, t) q = ms.QuickGelu(u) y = ms.FastGelu(q)""",
        "2,3,4",
        {"ids": np.int32([[1, 1, 0], [1, 0, 0]]), "t": (3, 4), "g": (4,), "w": (4, 12), "b": (12,)},
    ),
    "decoder": (
        """n = SimplifiedLayerNormalization<axis=-1>(x, g) r = ms.RotaryEmbedding(n, at, c, c)
        a, k, v = ms.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1,
            local_window_size=2>(r, "", "", past, past, last, total, c, c)
        j = Concat<axis=2>(a, a) s, "", "", t = ms.SkipSimplifiedLayerNormalization(j, x, g)
        y = ms.BiasSplitGelu(t, g)""",
        "2,1,16",
        {"g": (16,), "at": [2], "c": (6, 2), "past": (2, 1, 3, 4), "last": [3, 1], "total": [4]},
    ),
    "int8": (
        """q = QuantizeLinear(x, k, z) c = QLinearConv<pads=[1,1,1,1]>(q, k, z, w, s, o, k, z, b)
        a = ms.QLinearAdd(c, k, z, q, k, z, k, z) p = MaxPool<kernel_shape=[2,2]>(a)
        d = DequantizeLinear(p, k, z) u = DequantizeLinear<axis=0>(w, s, o) v = Conv(d, u)
        r = QuantizeLinear(v, k, z) g = ms.QLinearGlobalAveragePool(r, k, z, k, z) f = Flatten(g)
        j = ms.QLinearConcat<axis=0>(k, z, f, k, z, f, k, z)
        m = QLinearMatMul(j, k, z, t, s, o, k, z)
        n = ms.QLinearSoftmax<opset=13>(m, k, z, k, z) y = ms.QGemm(n, k, z, t, s, o, b)""",
        "N,2,4,4",
        {"w": FILTERS, "t": FILTERS[..., 0, 0], "b": np.int32([7, -7]), **GRIDS},
    ),
    "dynamic": (
        """q, a, u = DynamicQuantizeLinear(x) c = ConvInteger<group=2>(q, w, u, o)
        f = Cast<to=1>(c) m = Mul(f, a) g = ms.DynamicQuantizeMatMul(m, t, s, o, s)
        p, b, v = DynamicQuantizeLinear(g) i = MatMulInteger(p, t, v, o) y = Cast<to=1>(i)""",
        "N,2,4,4",
        {"w": FILTERS[:, :1], "t": FILTERS[..., 0, 0], **GRIDS},
    ),
    "blocks": (
        """e = ms.GatherBlockQuantized<block_size=16>(t, ids, s, z) a = Add(x, e)
        h = ms.MatMulNBits<K=32, N=3, block_size=16, accuracy_level=4>(a, w, s, z)
        y = ms.MatMulNBits<K=3, N=3, bits=8, block_size=16>(h, t, b, b, "", b)""",
        "N,2,32",
        {
            "t": CODES,
            "w": CODES.reshape(3, 2, 8),
            "z": CODES[:, :1],
            "s": (3, 2),
            "b": (3,),
            "ids": [2, 0],
        },
    ),
    "fused": (
        """c = ms.FusedConv<activation="Clip", activation_params=[0.0, 6.0], pads=[1,1,1,1]>
            (x, w, b, x)
        h = ms.NhwcConv<pads=[1,1,1,1]>(c, w) n = ms.GroupNorm<groups=3, activation=1>(h, b, b)
        s, t = ms.SkipGroupNorm<groups=1, activation=0>(n, b, b, h, b) f = Flatten<axis=3>(s)
        y = ms.FusedGemm<activation="Elu", activation_alpha=0.5, transB=1>(f, f)""",
        "N,3,3,3",
        {"w": (3, 3, 3, 3), "b": (3,)},
    ),
}


def build(name, folder):
    nodes, shape, weights = MODELS[name]
    head = '<ir_version: 10, opset_import: ["": 18, "local": 1, "com.microsoft": 1]>'
    nodes = nodes.replace(" ms.", " com.microsoft.")
    model = onnx.parser.parse_model(f"{head} g (float[{shape}] x) => (y) {{ {nodes} }}")
    rng = np.random.default_rng(0)
    for key, w in weights.items():
        array = np.asarray(rng.random(w), np.float32) if type(w) is tuple else np.array(w)
        model.graph.initializer.append(numpy_helper.from_array(array, key))
    if name == "external":
        onnx.save(
            model, folder / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
        )
    return model


def parts(message):
    """The message and all those inside it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from parts(part)


def some_tensor(rng, name="", types=()):
    shape = rng.choice([(), (0,), (1,), (2,), (4,), (2, 2), (1, 0, 3), (1, 2, 2, 2)])
    kinds = [("int64", INTS, "i8"), ("int64", INTS[:6], "i8"), ("int32", INTS[:12], "i4")]
    kinds += [("float", FLOATS, "f4"), ("uint8", INTS[:8], "u1"), ("bool", INTS[:2], "?")]
    kinds += [("int8", INTS[:12], "i1"), ("float16", FLOATS[:4], "f2")]
    _, values, dtype = rng.choice([k for k in kinds if f"tensor({k[0]})" in types] or kinds)
    array = np.array(rng.choices(values, k=math.prod(shape)), dtype).reshape(shape)
    return numpy_helper.from_array(array, name)


def some_attribute(rng, name, kind=None):
    values = {
        "INT": rng.choice(INTS),
        "INTS": rng.choices(INTS[: rng.choice([4, 99])], k=rng.randint(1, 4)),
        "FLOAT": rng.choice(FLOATS),
        "FLOATS": rng.choices(FLOATS, k=2),
        "STRING": rng.choice(TEXTS),
        "STRINGS": rng.choices(TEXTS, k=2),
        "TENSOR": some_tensor(rng),
        "GRAPH": onnx.GraphProto(),
    }
    return helper.make_attribute(name, values.get(kind, rng.choice([*values.values()])))


def mutate_field(rng, model, names):
    """Any field of any message: dims, dtypes, opsets, names, and lists of nodes or of inputs."""
    message = rng.choice([part for part in parts(model) if part.ListFields()])
    field, value = rng.choice(message.ListFields())
    choices = {int: [*INTS, *range(28)], float: FLOATS, str: [*names, "", "-1", "9" * 20]}
    choices[bytes] = [text.encode() for text in TEXTS]
    if type(value) in choices:
        setattr(message, field.name, rng.choice(choices[type(value)]))
    elif hasattr(value, "ListFields") or rng.random() < 0.05:
        message.ClearField(field.name)
    elif (action := rng.randrange(5)) == 0:
        del value[rng.randrange(len(value))]
    elif action == 1:
        value.append(rng.choice(value))
    elif action == 2 or field.message_type:
        value.sort(key=lambda _: rng.random())
    else:
        value[rng.randrange(len(value))] = rng.choice(choices[type(value[0])])


def mutate_node(rng, model, names):
    """An attribute of any value, or another operator altogether."""
    node = rng.choice([part for part in parts(model) if type(part) is onnx.NodeProto])
    schemas = (
        s for s in SCHEMAS + OWN_SCHEMAS if (s.domain, s.name) == (node.domain, node.op_type)
    )
    schema = next(schemas, None)
    if swapped := schema is None or not schema.attributes or rng.random() < 0.5:
        schema = rng.choice(SCHEMAS if rng.random() < 0.8 else OWN_SCHEMAS)
        count = rng.randint(schema.min_input, min(schema.max_input, schema.min_input + 3))
        node.input[:] = [*node.input, *rng.choices(["x", "x", ""], k=count)][:count]
        for i, formal in enumerate(schema.inputs[:count]):  # types that fit get past the door
            if "tensor(float)" not in formal.types or rng.random() < 0.2:
                node.input[i] = f"c{len(model.graph.initializer)}"
                types = () if schema in OWN_SCHEMAS else formal.types  # these name no dtypes
                model.graph.initializer.append(some_tensor(rng, node.input[i], types))
        node.op_type, node.domain = schema.name, schema.domain
        node.ClearField("attribute")
        model.opset_import[0].version = max(schema.since_version, 18)
    attributes = {a.name: a for a in node.attribute}
    for name, described in sorted(schema.attributes.items()):
        if (swapped and described.required) or rng.random() < 1 / (
            len(schema.attributes) + swapped
        ):
            kind = described.type.name if rng.random() < 0.9 else None
            attributes[name] = some_attribute(rng, name, kind)
    node.ClearField("attribute")
    node.attribute.extend(attributes.values())


def mutate_constant(rng, model, names):
    """Any other, or one that nearly fits."""
    tensor = rng.choice(model.graph.initializer)
    if rng.random() < 0.4 or not tensor.dims or tensor.external_data:
        return tensor.CopyFrom(some_tensor(rng, tensor.name))
    array = numpy_helper.to_array(tensor).copy()
    if rng.random() < 0.3:
        array.flat[rng.randrange(array.size)] = np.array(rng.choice(INTS)).astype(array.dtype)
    else:
        shape, axis = list(array.shape), rng.randrange(array.ndim)
        shape[axis : axis + 1] = rng.choice([[], [0], [1], [shape[axis] + 1], [1, shape[axis]]])
        array = np.resize(array, shape)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def mutated(seed, models):
    rng, model = random.Random(seed), onnx.ModelProto()
    model.CopyFrom(rng.choice(models))
    if rng.random() < 0.25:
        data = bytearray(model.SerializeToString())
        for _ in range(rng.choice([1, 1, 2, 4])):  # near the ends, to miss large weights
            at = rng.randrange(-min(len(data), 1200), min(len(data), 1200)) % len(data)
            data[at : at + rng.choice([1, 1, 1, 1, 0, 4])] = rng.randbytes(rng.choice([1, 1, 1, 0]))
        return bytes(data)
    names = ["x", *(name for node in model.graph.node for name in (*node.input, *node.output))]
    mutations = [mutate_field, mutate_node, mutate_constant]
    for mutate in rng.choices(mutations, [5, 5, 2], k=rng.choice([1, 1, 2, 3])):
        try:
            mutate(rng, model, names)
        except (ValueError, IndexError, KeyError, TypeError):  # an earlier one may have broken it
            continue
    if rng.random() < 0.1:
        del model.opset_import[:1]
        model.opset_import.add(version=rng.randint(7, onnx.defs.onnx_opset_version()))
    return model.SerializeToString()


def attempt(data, folder):
    (folder / "model.onnx").write_bytes(data)
    session = InferenceSession(folder / "model.onnx")
    session.get_outputs()
    sizes = ([n or 1 for n in x.shape if type(n) is int] for x in session.get_inputs())
    if any(math.prod(shape) > MOST_FED for shape in sizes):
        return "loaded"
    session.run(None, example_feeds(session))
    return "ran"


def outcome(data, folder):
    try:
        return attempt(data, folder)
    except BaseException as error:
        if str(error) and (kind := next((k for k in CLEAR if isinstance(error, k)), None)):
            return kind.__name__
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"FAULT {Path(place.filename).name}:{place.lineno} {error!r:.150}"


def child(seeds, models, folder, pipe):
    warnings.simplefilter("ignore")
    dnn.set_num_threads(1)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        signal.alarm(20 * CPU_SECONDS)
        pipe.send(outcome(mutated(seed, models), folder))


def fuzz(seeds):
    """Each seed with its outcome. A new child takes over where one dies."""
    with tempfile.TemporaryDirectory() as name:
        folder, context = Path(name), multiprocessing.get_context("fork")
        models = [build(name, folder) for name in MODELS]
        while seeds:
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=child, args=(seeds, models, folder, writer))
            process.start()
            writer.close()
            try:
                while seeds:
                    seed, seeds = seeds[0], seeds[1:]
                    yield seed, reader.recv()
            except EOFError:
                process.join()
                late = -process.exitcode in (signal.SIGPROF, signal.SIGALRM)
                yield seed, "FAULT out of time" if late else f"FAULT crash {process.exitcode}"
            process.join()


def show(seed):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = mutated(seed, [build(name, folder) for name in MODELS])
        print(onnx.printer.to_text(onnx.ModelProto.FromString(data))[:4000], flush=True)
        print(attempt(data, folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int, nargs="?", default=20000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--show", type=int)
    args, counts = parser.parse_args(), Counter()
    if args.show is not None:
        return show(args.show)
    for seed, result in fuzz(range(args.first, args.first + args.count)):
        counts[result.split()[0]] += 1
        if result.startswith("FAULT"):
            print(f"seed {seed}: {result}", flush=True)
    print(dict(counts.most_common()))
    return counts["FAULT"] > 0


if __name__ == "__main__":
    raise SystemExit(main())
