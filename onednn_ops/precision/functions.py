"""A jitted function under audit. Unlike a model, it has a graph for each feed."""

from collections.abc import Callable

from onednn_ops.base.dtypes import Array
from onednn_ops.jitting.function import Bound, Jitted
from onednn_ops.precision.models import Blueprint, Case, Model, calls_in, unpadded_in


class TracedFunction(Model):
    def __init__(self, f: Callable[..., object], feeds: object) -> None:
        f, own = (f.func, f.args) if isinstance(f, Bound) else (f, ())
        jitted = f if isinstance(f, Jitted) else Jitted(f, "fp32", (), True)
        self.cases, self.node_names = [], set()
        copies: dict[int, tuple[Array, Array]] = {}
        for args, kwargs in calls_in(feeds):
            compiled, values = jitted.traced((*own, *args), kwargs)
            if self.cases and [*compiled.outputs] != self.output_names:
                raise ValueError("audit: the function returns different outputs for these feeds")
            self.output_names = [*compiled.outputs]
            compiled.graph.outputs = [*compiled.outputs.values()]
            # The report runs them later. Weights are copied once for all feeds.
            for i, x in enumerate(values):
                if i not in compiled.weights or id(x) not in copies:
                    copies[id(x)] = x, x.copy("K")
            blueprint = Blueprint(compiled.graph, compiled.weights)
            inputs = [copies[id(x)][1] for x in values]
            self.cases.append(Case(blueprint, inputs, unpadded_in(kwargs)))
            self.node_names = {*self.node_names, *compiled.names}
