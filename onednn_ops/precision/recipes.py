"""Python that gives a PyTorch module a precision, with some steps in fp32.

PyTorch sets a dtype for a module at a time, so a module that has any kept operation stays in fp32.
"""

from collections.abc import Iterable, Mapping, Sequence
from pprint import pformat
from textwrap import indent

from torch import nn

from onednn_ops.base.dtypes import BF16
from onednn_ops.base.formats import Scheme
from onednn_ops.compiler.explain import Source
from onednn_ops.compiler.passes.integer_weights import INT4_BLOCK
from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.torch.modules import Operation

_NARROWING = """\
import torch
from torch.utils._pytree import tree_map_only

# These steps stay in fp32, with what reads them and the modules that they are in.
kept = {kept}
# These modules run in {dtype}, and hand their results on as fp32.
narrowed = {paths}


def cast(tree, dtype):
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


for path in narrowed:
    module = model.get_submodule(path).to({dtype})
    module.register_forward_pre_hook(lambda _, *call: cast(call, {dtype}), with_kwargs=True)
    module.register_forward_hook(lambda _, args, result: cast(result, torch.float32))
"""

_ROUNDING = """\
import torch

# These steps keep their weights as they are.
kept = {kept}
# These weights are rounded, and stay fp32 tensors. Each has the axis of its outputs.
weights = {paths}


def rounded(w):
{body}


for path, axis in weights.items():
    owner, _, name = path.rpartition(".")
    module = model.get_submodule(owner)
    w = rounded(getattr(module, name).detach().movedim(axis, 0)).movedim(0, axis)
    setattr(module, name, torch.nn.Parameter(w.contiguous()))
"""

_INPUTS_TOO = """\
    # So are the inputs of their modules. The products within attention are out of a hook's reach.
    module.register_forward_pre_hook(lambda _, args: (*map(rounded, args[:1]), *args[1:]))
"""

_AS_FP8 = """\
    scale = w.abs().max().clamp(min=1e-35) / 448
    return (w / scale).to(torch.float8_e4m3fn).float() * scale"""

_AS_INTEGERS = """\
    turned = w.movedim(1, -1)
    blocks = turned.flatten(1).split({block}, 1)
    scales = [block.abs().amax(1, keepdim=True).clamp(min=1e-35) / {most} for block in blocks]
    rows = torch.cat([(block / scale).round() * scale for block, scale in zip(blocks, scales)], 1)
    return rows.view(turned.shape).movedim(-1, 1)"""


def _rounding_of(scheme: Scheme) -> str:
    if scheme.integers:
        block = INT4_BLOCK if scheme.bits == 4 else "w[0].numel()"
        return _AS_INTEGERS.format(block=block, most=2 ** (scheme.bits - 1) - 1)
    return _AS_FP8 if scheme.fp8 else "    return w.bfloat16().float()"


def _narrowed(root: nn.Module, operations: Mapping[str, Operation], wide: set[str]) -> list[str]:
    """The largest modules with no `wide` operation, and no tensor that one outside them reads."""
    blocked = {path for name in wide for path in operations[name].scopes}
    while True:
        homes = {
            name: next((path for path in each.scopes if path not in blocked), None)
            for name, each in operations.items()
        }
        outside = {
            x for name, home in homes.items() if home is None for x in operations[name].tensors
        }
        paths = [path for path in dict.fromkeys(homes.values()) if path is not None]
        held = {path: _tensors_of(root.get_submodule(path)) for path in paths}
        narrow = {x for tensors in held.values() for x in tensors}
        borrowing = {homes[name] for name, each in operations.items() if each.tensors - narrow}
        if not (more := {path for path in paths if held[path] & outside or path in borrowing}):
            return paths
        blocked |= more


def _tensors_of(module: nn.Module) -> set[int]:
    return {id(x) for x in (*module.parameters(), *module.buffers())}


def _literal(names: Iterable[str] | dict[str, int]) -> str:
    value = names if isinstance(names, dict) else [*names]
    if "\n" not in (text := pformat(value, width=92, compact=True, sort_dicts=False)):
        return text
    return f"{text[0]}\n{indent(' ' + text[1:-1], '   ')}\n{text[-1]}"


def recipe(
    root: nn.Module,
    operations: Mapping[str, Operation],
    precision: Precision,
    steps: Sequence[Source],
) -> str:
    scheme, named = precision.scheme, precision.keep_fp32
    kept_steps = {step.name for step in steps if not named.isdisjoint(step.nodes)}
    wide = named.union(*(step.nodes for step in steps if step.name in kept_steps))
    kept = _literal(name for name in operations if name in wide)
    if scheme.results:
        # A step reads a kept result as it is, which a narrow module cannot.
        wide = wide.union(*(s.nodes for s in steps if not kept_steps.isdisjoint(s.operands)))
        wide |= {name for name, each in operations.items() if each.takes_angles}
        paths = _literal(_narrowed(root, operations, operations.keys() & wide))
        dtype = "torch.bfloat16" if scheme.results == BF16 else "torch.float16"
        return _NARROWING.format(kept=kept, paths=paths, dtype=dtype)
    weights = [w for name, each in operations.items() if name not in wide for w in each.weights]
    paths = _literal({weight.path: int(weight.by_columns) for weight in weights})
    code = _ROUNDING.format(kept=kept, paths=paths, body=_rounding_of(scheme))
    return code + _INPUTS_TOO * scheme.fp8
