"""Random ONNX models whose inputs' sizes are free, and whose shapes follow from those sizes."""

import random

import numpy as np
import onnx
from onnx import numpy_helper

WIDTH = 8
INPUTS = {"x": ("a", "b", WIDTH), "y": ("a", "c", WIDTH), "z": ("c", "b")}
SIZES = (0, 1, 1, 2, 2, 3, 3, 5, WIDTH, 13, 30)


def feeds(seed, smallest=0):
    pick, rng = random.Random(seed), np.random.default_rng(seed)
    sizes = {name: max(pick.choice(SIZES), smallest) for name in "abc"}
    shapes = {name: [sizes.get(n, n) for n in shape] for name, shape in INPUTS.items()}
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def sized_model(seed, steps=12):
    maker = _Maker(seed)
    made = [maker.step() for _ in range(steps)]
    # Half of the models do not say which of their inputs' sizes are equal.
    declared = {
        name: ", ".join(str(n) if seed % 2 or n == WIDTH else "?" for n in shape)
        for name, shape in INPUTS.items()
    }
    inputs = ", ".join(f"float[{shape}] {name}" for name, shape in declared.items())
    outputs = ", ".join(f"float[{','.join('?' * len(maker.shapes[y]))}] {y}" for y in made[-3:])
    text = f"g ({inputs}) => ({outputs}) {{ {chr(10).join(maker.lines)} }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(maker.constants)
    return model


class _Maker:
    """A size is a number, or a name for an expression. Equal names are equal sizes."""

    def __init__(self, seed):
        self.pick, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.shapes, self.lines, self.constants = dict(INPUTS), [], []

    def step(self):
        x = self.pick.choice([*self.shapes][-4:])
        moves = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        while not (made := self.pick.choice(moves)(x, self.shapes[x])):
            pass
        self.shapes[made[0]] = tuple(made[1])
        return made[0]

    def node(self, op, *inputs):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.lines.append(f"v{len(self.lines)} = {op}({', '.join(names)})")
        return f"v{len(self.lines) - 1}"

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def size(self, x, axis):
        return self.node("Gather", self.node("Shape", x), axis)

    def other(self, fits):
        found = [name for name, shape in self.shapes.items() if fits(shape)]
        return self.pick.choice(found) if found else None

    def axis(self, shape):
        return self.pick.randrange(len(shape))

    def do_unary(self, x, shape):
        return self.node(self.pick.choice(["Tanh", "Relu", "Sigmoid", "Neg", "Cos"]), x), shape

    def do_binary(self, x, shape):
        def fits(own):
            pairs = zip(own[::-1], shape[::-1], strict=False)
            return len(own) <= len(shape) and all(n in (1, m) for n, m in pairs)

        return self.node(self.pick.choice(["Add", "Mul", "Sub", "Max"]), x, self.other(fits)), shape

    def do_transpose(self, x, shape):
        order = self.pick.sample(range(len(shape)), len(shape))
        return self.node(f"Transpose<perm={order}>", x), [shape[i] for i in order]

    def do_merge(self, x, shape):
        if len(shape) == 3:
            rows = self.node("Mul", self.size(x, [0]), self.size(x, [1]))
            sizes = self.node("Concat<axis=0>", rows, self.size(x, [2]))
            return self.node("Reshape<allowzero=1>", x, sizes), (
                f"({shape[0]}*{shape[1]})",
                shape[2],
            )

    def do_concat(self, x, shape):
        i = self.axis(shape)
        y = self.other(
            lambda own: (len(own), own[:i], own[i + 1 :]) == (len(shape), shape[:i], shape[i + 1 :])
        )
        joined = _with(shape, i, f"({shape[i]}+{self.shapes[y][i]})")
        return self.node(f"Concat<axis={i}>", x, self.node("Tanh", y)), joined

    def do_slice(self, x, shape):
        i, (start, end, step) = (
            self.axis(shape),
            self.pick.choice([(1, 99, 1), (0, -1, 2), (-3, 99, 1)]),
        )
        cut = _with(shape, i, f"{shape[i]}[{start}:{end}:{step}]")
        return self.node("Slice", x, [start], [end], [i], [step]), cut

    def do_pad(self, x, shape):
        i = self.axis(shape)
        return self.node("Pad", x, [1, 2], "", [i]), _with(shape, i, f"({shape[i]}+3)")

    def do_linear(self, x, shape):
        if shape[-1] == WIDTH:
            product = self.node("MatMul", x, self.rng.standard_normal((WIDTH, WIDTH)) / 3)
            return self.node("Relu", self.node("Add", product, self.rng.random(WIDTH))), shape

    def do_attention(self, x, shape):
        y = self.other(lambda own: len(own) == 3 and own[::2] == shape[::2])
        if y and len(shape) == 3:
            scores = self.node("MatMul", x, self.node("Transpose<perm=[0,2,1]>", y))
            return self.node("MatMul", self.node("Softmax", scores), y), shape

    def do_sum(self, x, shape):
        i = self.axis(shape)
        return self.node("Tanh", self.node("ReduceSum", x, [i])), _with(shape, i, 1)

    def do_mask(self, x, shape):
        rows, columns = (self.node("Range", 0, self.size(x, i), 1) for i in (-2, -1))
        below = self.node("LessOrEqual", columns, self.node("Unsqueeze", rows, [1]))
        return self.node("Where", below, x, 0.5), shape

    def do_reverse(self, x, shape):
        last = self.node("Sub", self.size(x, i := self.axis(shape)), 1)
        return self.node(f"Gather<axis={i}>", x, self.node("Range", last, -1, -1)), shape

    def do_scale(self, x, shape):
        length = self.node("Cast<to=1>", self.node("Add", self.size(x, self.axis(shape)), 1))
        return self.node("Div", x, self.node("Sqrt", length)), shape

    def do_branch(self, x, shape):
        long, n = self.node("Greater", self.size(x, self.axis(shape)), 2), len(self.lines)
        arms = [
            f"{arm}_branch = {arm}{n} () => ({arm}{n}) {{ {arm}{n} = {op}({x}) }}"
            for arm, op in (("then", "Abs"), ("else", "Tanh"))
        ]
        return self.node(f"If<{', '.join(arms)}>", long), shape

    def do_select(self, x, shape):
        """How many rows it keeps depends on values."""
        if shape[0] == "c":
            kept = self.node("Greater", self.node("ReduceSum<keepdims=0>", "z", [1]), 0.5)
            places = self.node("Squeeze", self.node("NonZero", kept), [0])
            return self.node("Gather", x, places), ("kept", *shape[1:])


def _with(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])
