"""Small models to compare, and the reading of a failure's report."""

import re
import runpy
import shlex

import numpy as np
import onnx
import onnx.parser
import pytest

from onednn_ops.cli.main import main

RNG = np.random.default_rng(0)
X = {"x": RNG.standard_normal((5, 32), np.float32)}
W, V, U = RNG.standard_normal((3, 32, 32), np.float32) / 6
IN_OUT = "(float[n, 32] x) => (float[n, 32] y)"
LAYERS = """a = MatMul(x, w) b = LeakyRelu<alpha = 0.1>(a) c = MatMul(b, v) d = Tanh(c)
    e = Add(d, x) y = MatMul(e, u)"""


def build(body=LAYERS, signature=IN_OUT, more="", opset=20, named=True, **weights):
    header = f'<ir_version: 9, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }} {more}")
    for name, array in ({"w": W, "v": V, "u": U} | weights).items():
        if re.search(rf"\b{name}\b", body):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    for node in model.graph.node if named else ():
        node.name = f"make_{node.output[0]}"
    return model


def save(model, path="m.onnx", **options):
    onnx.save(model, path, **options)
    return path


def culprit(report):
    found = re.search(r"first node to diverge is '(.*?)'", report)
    assert found, report
    return found[1]


def reproduced(report, capsys):
    """The reproducer's models, once they have proved valid and its command has failed alike."""
    *_, files, command = report.splitlines()
    program, *arguments = shlex.split(command)
    if program == "python":
        with pytest.raises(AssertionError) as caught:
            runpy.run_path(*arguments)
        again = str(caught.value)
    else:
        assert (program, main(arguments)) == ("onednn-ops", 1)
        again = capsys.readouterr().out
    assert report.splitlines()[1] in again
    paths = files.split()[1:-1]
    for path in paths:
        onnx.checker.check_model(path, full_check=True)
    return [onnx.load(path).graph for path in paths]
