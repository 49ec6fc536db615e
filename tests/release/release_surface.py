"""Describes the package's public surface, through public entry points alone."""

import dataclasses
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from release_cases import W1, Scaler, X, layer, overflowing, two_layers

import onednn_ops as dnn
from onednn_ops import precision
from onednn_ops.onnx import InferenceSession, backend
from onednn_ops.workspace import Net, Operator, Workspace

PARTS = ("numpy", "onnx", "onnx.backend", "testing", "testing.strategies", "workspace", "precision")
MODULES = ("onednn_ops", *(f"onednn_ops.{part}" for part in PARTS))
PROTOCOLS = ("__call__", "__array__", "__contains__")
# These lack an underscore because the package's other modules use them. No manual names them.
INTERNAL = {
    "packed weights": {"array", "derived", "form", "token", "weak"},
    "jitted function": {"traced"},
    "session input": {"of"},
}
# Each setting, and the key of `info` that shows it. None where the CPU decides what is shown.
ENVIRONMENT = {
    **{f"ONEDNN_OPS_DEVICE={name}": "device" for name in ("auto", "onednn", "native", "numpy")},
    "ONEDNN_OPS_KERNELS=portable": "kernels",
    "ONEDNN_OPS_KERNELS=avx2": None,
    "ONEDNN_OPS_KERNELS=auto": None,
    "ONEDNN_OPS_LIBRARY=none": "onednn",
    "ONEDNN_OPS_LIBRARY=no-such-library.so": None,
    "OMP_NUM_THREADS=1": "threads",
    "OMP_THREAD_LIMIT=1": "threads",
}
JSON_COMMANDS = (
    "info --json",
    "check relu --json",
    "check relu --isa --json",
    "run layers.onnx --inputs x.npz --explain --check --json",
    "run tanh.onnx --device native --check --tolerance 0 --json",
    "run layers.onnx --trace out.json",
    "audit layers.onnx --inputs x.npz --budget 0.001 --json",
    "audit overflowing.onnx --inputs x.npz --json out.json",
    "bench call --list --json",
    "bench call -k exp --json",
)


def parameters(function):
    """Each as `name kind` or `name kind default`."""
    return [
        f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" {p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "onednn_ops"


def _members(value):
    """Parameters for each method, and None for other attributes. Foreign bases add nothing."""
    kind = value if isinstance(value, type) else type(value)
    names = {name for base in kind.__mro__ if _is_ours(base) for name in vars(base)}
    names.update(getattr(value, "__dict__", ()))
    return {
        name: parameters(member) if inspect.isroutine(member := getattr(value, name)) else None
        for name in sorted(names)
        if name in PROTOCOLS or not name.startswith("_")
    }


def _bases(kind):
    """Those that `isinstance` and `except` may rely on."""
    named = (base for base in kind.__mro__[:-1] if not _is_ours(base))
    return [base.__name__ for base in named if base.__name__ not in ("Generic", "partial")]


def _export(value):
    if inspect.ismodule(value):
        return {}
    if not isinstance(value, type):
        return {"parameters": parameters(value)}
    if not _is_ours(value):
        return {"bases": [value.__name__]}
    own = {"parameters": parameters(value)} if "__init__" in vars(value) else {}
    return own | {"bases": _bases(value), "members": _members(value)}


def exports(name, among=None):
    module = importlib.import_module(name)
    theirs = np.__all__ if name == "onednn_ops.numpy" else ()
    names = [x for x in module.__all__ if x not in theirs and (among is None or x in among)]
    return {x: _export(getattr(module, x)) for x in names}


@cache
def objects():
    """One of each kind of object that the public functions give."""
    session, jitted = InferenceSession(two_layers()), dnn.jit(layer)
    report = precision.audit(overflowing(), {"x": X})
    with dnn.record() as calls:
        dnn.relu(X)
    operator = Operator("relu", "x", "y")
    return {
        "session": session,
        "session input": session.get_inputs()[0],
        "session metadata": session.get_modelmeta(),
        "session explanation": session.explain({"x": X}),
        "session step": session.explain({"x": X})[0],
        "prepared model": backend.prepare(two_layers()),
        "jitted function": jitted,
        "jitted method": Scaler(2).apply,
        "jit explanation": jitted.explain(X),
        "jit step": jitted.explain(X)[0],
        "packed weights": dnn.pack(W1),
        "recorded call": calls[0],
        "report": report,
        "report output": report.outputs[0],
        "report step": report.nodes[0],
        "report nonfinite": report.nonfinite,
        "report saturated": report.saturated[0],
        "report mode": report.modes[0],
        "operator": operator,
        "net": Net([operator], "x", "y"),
        "workspace": Workspace(),
    }


def returned(name):
    value = objects()[name]
    fields = getattr(value, "_fields", ())
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
    return {
        "bases": _bases(type(value)),
        "fields": [field for field in fields if not field.startswith("_")],
        "members": {x: v for x, v in _members(value).items() if x not in INTERNAL.get(name, ())},
    }


def command(line, cwd=None, **settings):
    env = os.environ | {"COLUMNS": "1000", "NO_COLOR": "1"} | settings
    if "PYTHONPATH" in env:  # it may be relative to the folder that we leave
        paths = map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep))
        env["PYTHONPATH"] = os.pathsep.join(paths)
    arguments = [sys.executable, "-m", "onednn_ops", *line.split()]
    return subprocess.run(arguments, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)


def output(line):
    done = command(line)
    assert done.returncode == 0, done.stderr
    return done.stdout


def options(name):
    """For each flag of a command: how many values it takes, and its whole entry in the help."""
    found = {}
    for entry in re.findall(r"^  (-.*(?:\n {3,}.*)*)", output(f"{name} --help"), re.M):
        forms = re.split(r"\s{2,}", entry)[0].split(", ")
        value = forms[-1].partition(" ")[2]
        takes = "many" if "..." in value else "optional" if value.startswith("[") else "one"
        found |= {form.split()[0]: (takes if value else "none", entry) for form in forms}
    return found


def suites():
    return [*json.loads(output("bench all --list --json"))["suites"]]


def checked_operators():
    """The public operators that `check` offers in place of an unknown one."""
    return sorted(set(re.findall(r"\w+", command("check no-such").stderr)) & set(dnn.__all__))


def effect(setting):
    done = command("info --json", **dict([setting.split("=")]))
    if done.returncode:
        return "refused"
    return json.loads(done.stdout)[key] if (key := ENVIRONMENT[setting]) else "accepted"


def keys(value, prefix=""):
    """The path to every key, as in `steps[].op`."""
    if isinstance(value, list):
        return {path for item in value for path in keys(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    paths = {f"{prefix}.{key}".lstrip("."): item for key, item in value.items()}
    return set(paths).union(*(keys(item, path) for path, item in paths.items()))


def json_of(source):
    """What one of JSON_COMMANDS writes, or one of the functions that give such a dict."""
    if source == "info()":
        return dnn.info()
    if source == "to_json()":
        return objects()["report"].to_json()
    rounding = two_layers()  # no two tanh routines agree in every bit of so many values
    rounding.graph.node[2].op_type = "Tanh"
    rounding.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1000
    models = {"layers": two_layers(), "overflowing": overflowing(), "tanh": rounding}
    with tempfile.TemporaryDirectory() as folder:
        for name, model in models.items():
            onnx.save(model, f"{folder}/{name}.onnx")
        np.savez(f"{folder}/x.npz", x=X)
        done = command(source, folder)
        assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
        written = "out.json" in source
        return json.loads(Path(folder, "out.json").read_text() if written else done.stdout)
