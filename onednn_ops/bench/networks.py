"""Small convolutional networks with seeded weights."""

from typing import Literal

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.base.sizes import ceil_div

Layers = Literal["elementwise", "dense", "convolution"]
MULTIPLE = 32  # of heights and widths, so that enlarged maps fit those that they are joined to


class _Network:
    """Each method adds nodes, and gives the name of their result."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._constants: dict[str, Array] = {}
        self._channels = {"image": 3}
        self._rng = np.random.default_rng(0)

    def node(self, op: str, *inputs: str | Array, channels: int = 0) -> str:
        result, names = f"v{len(self._lines)}", []
        for i, x in enumerate(inputs):
            names.append(x if isinstance(x, str) else f"{result}_{i}")
            if not isinstance(x, str):
                self._constants[names[-1]] = x
        self._lines.append(f"{result} = {op}({', '.join(names)})")
        self._channels[result] = channels or self._channels[names[0]]
        return result

    def width(self, x: str) -> int:
        return self._channels[x]

    def conv(self, x: str, channels: int, size: int = 3, stride: int = 1, groups: int = 1) -> str:
        w = self._rng.standard_normal((channels, self.width(x) // groups, size, size), np.float32)
        w *= (2 / w[0].size) ** 0.5
        bias = self._rng.standard_normal(channels, np.float32) / 10
        op = f"Conv<pads = {[size // 2] * 4}, strides = {[stride] * 2}, group = {groups}>"
        return self.node(op, x, w, bias, channels=channels)

    def join(self, coarse: str, fine: str, mode: str) -> str:
        enlarged = self.node(f'Resize<mode = "{mode}">', coarse, "", np.array([1, 1, 2, 2], "f"))
        channels = self._channels[coarse] + self._channels[fine]
        return self.node("Concat<axis = 1>", enlarged, fine, channels=channels)

    def model(self, result: str, axes: str, image: str = "height, width") -> bytes:
        import onnx
        import onnx.parser

        model = onnx.parser.parse_model(f"""
            <ir_version: 9, opset_import: ["": 18]>
            g (float[batch, 3, {image}] image) => (float[{axes}] {result}) {{
                {" ".join(self._lines)}
            }}""")
        for name, x in self._constants.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(x, name))
        return model.SerializeToString()


def unet() -> bytes:
    """Three levels down by pooling, and up again by bilinear enlargement, to a mask."""
    net = _Network()

    def block(x: str, channels: int) -> str:
        for _ in range(2):
            x = net.node("Relu", net.conv(x, channels))
        return x

    x, skips = "image", {}
    for channels in (16, 32, 64):
        skips[channels] = block(x, channels)
        x = net.node("MaxPool<kernel_shape = [2, 2], strides = [2, 2]>", skips[channels])
    x = block(x, 128)
    for channels, skip in reversed(skips.items()):
        x = block(net.join(x, skip, "linear"), channels)
    return net.model(net.node("Sigmoid", net.conv(x, 1, size=1)), "batch, 1, height, width")


def detector() -> bytes:
    """A strided backbone with SiLU, a feature pyramid, and the boxes of three scales joined."""
    net = _Network()

    def unit(x: str, channels: int, size: int = 3, stride: int = 1) -> str:
        y = net.conv(x, channels, size, stride)
        return net.node("Mul", y, net.node("Sigmoid", y))

    x, maps = unit("image", 16, stride=2), []
    for channels in (32, 64, 128, 256):
        x = unit(x, channels, stride=2)
        x = net.node("Add", x, unit(unit(x, channels // 2, size=1), channels))
        maps.append(x)
    pyramid = [x]
    for fine, channels in ((maps[2], 128), (maps[1], 64)):
        joined = net.join(pyramid[-1], fine, "nearest")
        pyramid.append(unit(unit(joined, channels, size=1), channels))
    boxes = [net.node("Reshape", net.conv(x, 84, size=1), np.array([0, 84, -1])) for x in pyramid]
    return net.model(net.node("Concat<axis = 2>", *boxes), "batch, 84, boxes")


# MobileNetV3-Large: each block's filter size, inner and outer channels, stride, activation, and
# whether it has a squeeze-and-excite gate.
_MOBILE_BLOCKS = (
    (3, 16, 16, 1, "Relu", False),
    (3, 64, 24, 2, "Relu", False),
    (3, 72, 24, 1, "Relu", False),
    (5, 72, 40, 2, "Relu", True),
    *[(5, 120, 40, 1, "Relu", True)] * 2,
    (3, 240, 80, 2, "HardSwish", False),
    (3, 200, 80, 1, "HardSwish", False),
    *[(3, 184, 80, 1, "HardSwish", False)] * 2,
    (3, 480, 112, 1, "HardSwish", True),
    (3, 672, 112, 1, "HardSwish", True),
    (5, 672, 160, 2, "HardSwish", True),
    *[(5, 960, 160, 1, "HardSwish", True)] * 2,
)


def mobile() -> bytes:
    """A classifier of depthwise convolutions and hard-swish, for images of 224 by 224."""
    net = _Network()

    def gated(x: str) -> str:
        squeezed = net.conv(
            net.node("GlobalAveragePool", x), ceil_div(net.width(x), 32) * 8, size=1
        )
        gate = net.conv(net.node("Relu", squeezed), net.width(x), size=1)
        return net.node("Mul", x, net.node("HardSigmoid<alpha = 0.1666667>", gate))

    x = net.node("HardSwish", net.conv("image", 16, stride=2))
    for size, inner, outer, stride, activation, has_gate in _MOBILE_BLOCKS:
        y = x if inner == net.width(x) else net.node(activation, net.conv(x, inner, size=1))
        y = net.node(activation, net.conv(y, inner, size, stride, groups=inner))
        y = net.conv(gated(y) if has_gate else y, outer, size=1)
        x = net.node("Add", x, y) if (stride, outer) == (1, net.width(x)) else y
    x = net.node("GlobalAveragePool", net.node("HardSwish", net.conv(x, 960, size=1)))
    x = net.conv(net.node("HardSwish", net.conv(x, 1280, size=1)), 1000, size=1)
    return net.model(net.node("Flatten", x), "batch, 1000", image="224, 224")


def deep(kind: Layers, nodes: int) -> bytes:
    """So many nodes with so little work that loading them is all there is to time."""
    net, x, rng = _Network(), "image", np.random.default_rng(0)
    for _ in range(nodes // 3):
        vector, matrix = (rng.standard_normal(shape, np.float32) / 4 for shape in (16, (16, 16)))
        if kind == "convolution":
            x = net.node("Tanh", net.node("Add", x, net.conv(x, 3, size=1)))
        else:
            scaled = (
                net.node("MatMul", x, matrix) if kind == "dense" else net.node("Mul", x, matrix[0])
            )
            x = net.node("Tanh", net.node("Add", scaled, vector))
    return net.model(x, "batch, 3, 16, 16", image="16, 16")
