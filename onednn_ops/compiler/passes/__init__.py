"""The passes, in their order. They run as a model loads, and most run again on each stage: shapes
show constants, duplicates and harmless reshapes that could not be seen before."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from onednn_ops.base.formats import FP32, Scheme
from onednn_ops.compiler.graph import Graph
from onednn_ops.compiler.passes import decoders, epilogues, patterns, quantised, simplify, weights


class Pass(NamedTuple):
    name: str
    run: Callable[[Graph], None]
    at_load: bool = True
    on_stages: bool = True
    joins: bool = False  # it makes one node of several of the source's


_PASSES = (
    Pass("drop_dead", simplify.drop_dead, on_stages=False),  # a stage always drops its own
    Pass("merge_duplicates", simplify.merge_duplicates),
    Pass("keep_integers", quantised.find_products, on_stages=False),
    Pass("keep_integers", simplify.fold_widened),
    Pass("recognise", decoders.straighten_views, at_load=False),
    Pass("recognise", patterns.recognise, joins=True),
    Pass("recognise", decoders.recognise, at_load=False),
    Pass("keep_integers", quantised.fuse_endings, at_load=False),
    Pass("fold_batch_norm", epilogues.fold_batch_norm, on_stages=False, joins=True),
    Pass("fuse_epilogues", epilogues.split_broadcasts, at_load=False),
    Pass("fuse_epilogues", epilogues.fuse_epilogues, joins=True),
    Pass("pack_weights", weights.freeze_weights, on_stages=False),
)
# What can be turned off. The last two are done in lowering.
PASSES = (*dict.fromkeys(each.name for each in _PASSES), "fuse_chains", "reuse_buffers")


def prepare(graph: Graph, disabled: Collection[str] = (), scheme: Scheme = FP32) -> Graph:
    """Run the passes that need no shapes, in place."""
    if unknown := set(disabled) - set(PASSES):
        raise ValueError(f"unknown passes {sorted(unknown)}; choose from {', '.join(PASSES)}")
    parts = [*graph.nested()]
    for each in _PASSES:
        runs = each.at_load and each.name not in disabled and not (each.joins and scheme.every_op)
        for part in parts if runs else ():
            each.run(part)
    return graph


def refine(graph: Graph, disabled: Collection[str]) -> None:
    """Run the passes on a stage."""
    simplify.drop_dead(graph)
    for each in _PASSES:
        if each.on_stages and each.name not in disabled:
            each.run(graph)
