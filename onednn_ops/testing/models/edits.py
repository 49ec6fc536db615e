"""In words, how two versions of a few nodes differ."""

from collections.abc import Iterator, Sequence

from onnx import AttributeProto, NodeProto, TensorProto, helper

from onednn_ops.base.distance import relative_error
from onednn_ops.base.dtypes import Array
from onednn_ops.onnx import npz, schemas, structure
from onednn_ops.testing.models.pieces import Piece, same_array

_MAX_LISTED = 8
_FOLDED = 1e-6  # how far apart two exporters leave a weight that they have worked out


def listed(nodes: Sequence[NodeProto]) -> str:
    names = [f"{node.name!r} ({node.op_type})" for node in nodes[:_MAX_LISTED]]
    more = f" and {len(nodes) - len(names)} more" if len(nodes) > len(names) else ""
    return ", ".join(names) + more


def _shown(attribute: AttributeProto | None) -> str | None:
    """None if it is too large to show."""
    if attribute is None:
        return "not given"
    if attribute.ByteSize() > 60 or attribute.HasField("g") or attribute.HasField("t"):
        return None
    value = helper.get_attribute_value(attribute)
    return f"{value:.7g}" if isinstance(value, float) else repr(value).removeprefix("b")


def _attributes(node: NodeProto, model: Piece) -> dict[str, AttributeProto]:
    """With the defaults, which some exporters spell out."""
    domain = structure.domain_of(node)
    schema = schemas.standard_schema(node.op_type, domain, model.opsets.get(domain, 0))
    defaults = [a.default_value for a in schema.attributes.values()] if schema else []
    return {a.name: a for a in (*defaults, *node.attribute) if a.type}


def _weight_edit(name: str, x: Array, y: Array) -> str | None:
    if max(x.size, y.size) <= 4:
        return None if same_array(x, y) else f"the constant {name!r} is {x}, against {y}"
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        return f"the weight {name!r} is {npz.describe(x)}, against {npz.describe(y)}"
    apart = 0 if same_array(x, y) else relative_error(x, y)
    return f"the weight {name!r} differs by a relative {apart:.2g}" if apart > _FOLDED else None


def _edits(node: NodeProto, other: NodeProto, models: tuple[Piece, Piece]) -> Iterator[str]:
    """Between two nodes of one operator."""
    ours, theirs = _attributes(node, models[0]), _attributes(other, models[1])
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            now, before = _shown(ours.get(name)), _shown(theirs.get(name))
            values = f"is {now}, against {before}" if now and before else "differs"
            yield f"the attribute {name!r} {values}"
    for name, counterpart in zip(node.input, other.input, strict=False):
        x, y = models[0].constants.get(name), models[1].constants.get(counterpart)
        if x is not None and y is not None and (edit := _weight_edit(name, x, y)):
            yield edit


def changed(
    ours: Sequence[NodeProto], theirs: Sequence[NodeProto], models: tuple[Piece, Piece]
) -> tuple[list[NodeProto], list[NodeProto]]:
    """On each side, the nodes that have no equal on the other; but for sizes, if others do."""
    left, right = [], list(theirs)
    for node in ours:
        alike = (x for x in right if x.op_type == node.op_type)
        if (equal := next((x for x in alike if not any(_edits(node, x, models))), None)) is None:
            left.append(node)
        else:
            right.remove(equal)
    main = [
        [node for node in nodes if model.elements.get(node.output[0]) != TensorProto.INT64]
        for nodes, model in zip((left, right), models, strict=True)
    ]
    return (main[0], main[1]) if any(main) else (left, right)


def described(
    ours: Sequence[NodeProto], theirs: Sequence[NodeProto], models: tuple[Piece, Piece]
) -> str:
    """For what `changed` gives, of pieces that are not the same."""
    if ours and [node.op_type for node in ours] == [node.op_type for node in theirs]:
        pairs = zip(ours, theirs, strict=True)
        edits = [edit for pair in pairs for edit in _edits(*pair, models)]
        return f"In the candidate, {'; '.join(edits[:_MAX_LISTED])}."
    if ours and theirs:
        doubt = " Any of them may be the cause." * (len(ours) > 1)
        return f"The candidate has {listed(ours)} where the reference has {listed(theirs)}.{doubt}"
    if ours or theirs:
        return f"Only the {'candidate' if ours else 'reference'} has {listed(ours or theirs)}."
    now, before = (model.opsets.get("") for model in models)
    if now != before:
        return f"The candidate has opset {now}, against {before}."
    return "The two versions have the same operators here, but connect them differently."
