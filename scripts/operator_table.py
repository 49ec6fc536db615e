"""Prints docs/operators.md from the operators' own definitions."""

import inspect

import onednn_ops as dnn
from onednn_ops.core.op import Op, Tolerance
from onednn_ops.ops.catalogue import every_operator

OPERATORS = every_operator()
HEADER = """\
# Operators

`python scripts/operator_table.py` writes this page. Every operator has a NumPy reference. The
error is the most that the device checks allow in fp32 against float64, before a bf16 result is
rounded. Compiled programs also have `sin`, `cos` and `power`, within 4 ULP.

Most elementwise operators and reductions also have native kernels for float64, integers and
booleans. A single call on `auto` uses them on large arrays, and compiled programs at every size.

| Function | What it does | Kernels | Error | Forced onto oneDNN |
|---|---|---|---|---|"""
LAYERS_HEADER = """
Only ONNX models call these. Each has a oneDNN route, a kernel and device checks.

| Operator | Runs | Error |
|---|---|---|"""
LAYERS = {
    **{
        name: f"`{name.upper()}` with its usual activations and no `clip`"
        for name in ("rnn", "gru", "lstm")
    },
    "conv_transpose": "`ConvTranspose`",
    "resample": "`Resize` of images: nearest by whole factors, or linear by powers of two",
    "integer_linear": "[int8 products](quantised.md), whose sums are exact",
    "integer_conv": "int8 convolutions, likewise",
}


def described(tolerance: Tolerance) -> str:
    if not tolerance.ulps:
        return "exact"
    text = f"{tolerance.ulps:g} ULP" + " of the largest result" * tolerance.scaled
    return text + f" or {tolerance.absolute:g}" * bool(tolerance.absolute)


def row(name: str, op: Op | None) -> str:
    function = getattr(dnn, name)
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    summary = " ".join(inspect.getdoc(function).split("\n\n")[0].split()).replace("*", r"\*")
    kernels = [backend for backend in ("onednn", "native") if op and getattr(op, backend)]
    kernels = kernels or ["none"] * bool(op)
    errors = [described(t) if t else "" for t in (op and op.tolerance, op and op.onednn_tolerance)]
    cells = [f"`{name}{inspect.Signature(bare)}`", summary, ", ".join(kernels), *errors]
    return f"| {' | '.join(cells)} |"


def page() -> str:
    exported = {name: getattr(dnn, name) for name in dnn.__all__}
    names = [
        n
        for n, f in exported.items()
        if f.__module__.endswith("layouts") or ".ops." in f.__module__
    ]
    layers = [
        f"| `{n}` | {nodes} | {described(OPERATORS[n].tolerance)} |" for n, nodes in LAYERS.items()
    ]
    return "\n".join([HEADER, *(row(n, OPERATORS.get(n)) for n in names), LAYERS_HEADER, *layers])


if __name__ == "__main__":
    print(page())
