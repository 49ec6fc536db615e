"""Wrote the files in stored/. Run it only at release 0.1.0 (commit 054fbcb).

They stand for what users of that release hold, so a later package must never write them again.
"""

import json
import pickle
import re
import sys
import tempfile
from pathlib import Path

import cloudpickle
import numpy as np
import onnx
import onnxruntime
import release_cases as cases
import release_surface as surface
from release_cases import W1, X

import onednn_ops as dnn
import onednn_ops.numpy
from onednn_ops import precision, testing, workspace
from onednn_ops.core.op import OPERATORS
from onednn_ops.onnx import InferenceSession, backend
from onednn_ops.workspace import Net, Operator, Workspace
from onednn_ops.workspace.scopes import IN_SCOPE
from onednn_ops.workspace.translations import functions

STORED = Path(__file__).parent / "stored"
# Compiled from text, so that its pickle names no file.
BY_VALUE = """
import numpy as np
import onednn_ops as dnn
from onednn_ops import relu

@dnn.jit(precision="bf16-weights")
def f(x):
    return relu(dnn.matmul(x, w)) + np.float32(1)
"""


def flags(command):
    def choices(entry):
        listed = re.match(r"\S+ \{(.*?)\}", entry)
        return listed[1].split(",") if listed else []

    found = surface.options(command)
    return {flag: {"takes": n, "choices": choices(entry)} for flag, (n, entry) in found.items()}


def described():
    commands = re.search(r"\{(.*?)\}", surface.output("--help"))[1].split(",")
    sources = ("info()", "to_json()", *surface.JSON_COMMANDS)
    return {
        "modules": {name: surface.exports(name) for name in surface.MODULES},
        "objects": {name: surface.returned(name) for name in surface.objects()},
        "workspace types": sorted([*functions(), *IN_SCOPE]),
        "commands": {name: flags(name) for name in commands},
        "suites": surface.suites(),
        "checked operators": surface.checked_operators(),
        "environment": {setting: surface.effect(setting) for setting in surface.ENVIRONMENT},
        "json": {source: sorted(surface.keys(surface.json_of(source))) for source in sources},
    }


def sessions(folder):
    path, plain = f"{folder}/model.onnx", onnxruntime.SessionOptions()
    onnx.save(cases.two_layers(), path, save_as_external_data=True, location="w", size_threshold=0)
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = cases.two_layers()
    return {
        "session_fp32": InferenceSession(model),
        "session_bf16": InferenceSession(model, precision="bf16", keep_fp32=["second"]),
        "session_external": InferenceSession(path, device="numpy"),
        "session_unoptimised": InferenceSession(model, plain),
        "prepared": backend.prepare(model),
    }


def jitted():
    kept = [step.name for step in dnn.jit(cases.layer).explain(X)]
    return {
        "by reference": cases.decorated,
        "wrapped": dnn.jit(cases.layer),
        "bf16": dnn.jit(cases.layer, precision="bf16"),
        "kept": dnn.jit(cases.layer, precision="bf16", keep_fp32=kept),
        "strict": dnn.jit(cases.untraceable, strict=True),
        "method": cases.Scaler(2).apply,
        "decorator": dnn.jit(precision="bf16"),
    }


def nets():
    product = Operator("MatMul", ["x", "w"], "h", device="numpy")
    net = Net([product, Operator("softmax", "h", "y", axis=0)], ["x", "w"], "y")
    body = Net([Operator("Add", ["a", "a"], "b")], ["i", "go", "a"], ["go", "b"])
    loop = Operator("ONNXWhile", ["n", "", "x"], "z", body=body, has_trip_count=True)
    loop.attrs["save_scopes"] = True
    parent = Workspace()
    parent.feed("w", dnn.pack(W1))
    parent.feed("n", 3)
    child = parent.child()
    child.feed("x", X)
    child.run(loop)
    return {"net": net, "loop": loop, "parent": parent, "child": child}


def results():
    session = InferenceSession(cases.two_layers(), device="numpy")
    with dnn.device("numpy"), dnn.record() as calls:
        dnn.relu(X)
    report = precision.audit(cases.overflowing(), {"x": X})  # only its rows pickle
    rows = ("outputs", "nodes", "nonfinite", "saturated", "modes")
    return {
        "explanation": session.explain({"x": X}),
        "inputs": session.get_inputs(),
        "metadata": session.get_modelmeta(),
        "calls": calls,
        **{name: getattr(report, name) for name in rows},
        "unsupported": dnn.UnsupportedError("relu: not on native"),
        "missed budget": missed_budget(),
    }


def missed_budget():
    report = precision.audit(cases.two_layers(), {"x": X}, metric=lambda reference, outputs: 1)
    try:
        report.keep_fp32(0.5)
    except ValueError as error:
        return error
    raise AssertionError("the budget was met")


def public_names():
    modules = dnn, onednn_ops.onnx, backend, testing, testing.strategies, workspace, precision
    found = {f"{m.__name__}:{x}": getattr(m, x) for m in modules for x in m.__all__}
    ours = [x for x, f in vars(onednn_ops.numpy).items() if type(f).__name__ == "StandIn"]
    found |= {f"onednn_ops.numpy:{x}": getattr(onednn_ops.numpy, x) for x in ours}
    return {name: value for name, value in found.items() if callable(value)}


def each(values):
    """Pickled apart, so that one lost name fails one test."""
    return {name: pickle.dumps(value, 4) for name, value in values.items()}


def main():
    if dnn.__version__ != "0.1.0" or any(STORED.iterdir()):
        sys.exit("only release 0.1.0 writes these files, into an empty stored/")
    (STORED / "surface.json").write_text(json.dumps(described(), indent=1) + "\n")
    dnn.save(STORED / "arrays.safetensors", cases.SAVED)
    with tempfile.TemporaryDirectory() as folder:
        for name, value in {
            **sessions(folder),
            "packed_fp32": dnn.pack(W1),
            "packed_bf16": dnn.pack(W1.astype(dnn.bfloat16)),
            "jitted": each(jitted()),
            "workspace": nets(),
            "results": each(results()),
            "names": each(public_names()),
            "ops": each(OPERATORS),
        }.items():
            (STORED / f"{name}.pickle").write_bytes(pickle.dumps(value, 4))
    scope = {"__name__": "__main__", "w": np.array(W1)}
    exec(compile(BY_VALUE, "<by value>", "exec"), scope)
    name = f"jitted_{sys.implementation.cache_tag}.cloudpickle"
    (STORED / name).write_bytes(cloudpickle.dumps(scope["f"], 4))


if __name__ == "__main__":
    main()
