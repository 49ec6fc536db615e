"""Models from ONNX's text form, in which each node is named after its first output."""

import numpy as np
import onnx
from onnx import numpy_helper

LOWEST = np.finfo(np.float32).min


def _name_nodes(graph):
    for node in graph.node:
        node.name = node.output[0]
        for attribute in node.attribute:
            _name_nodes(attribute.g) if attribute.HasField("g") else None


def named_model(text, **constants):
    made = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 20]> g ' + text)
    _name_nodes(made.graph)
    for name, value in constants.items():
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        made.graph.initializer.append(numpy_helper.from_array(array, name))
    return made


def drawn(*shape, seed=0, scale=1.0):
    return scale * np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
