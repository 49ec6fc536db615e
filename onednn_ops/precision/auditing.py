"""Measures a model in a narrow format against itself in fp32."""

from collections.abc import Iterable
from typing import Any, Literal, overload

from onednn_ops.base import output
from onednn_ops.base.formats import SCHEMES
from onednn_ops.precision.report import Comparison, Report, compared_with
from onednn_ops.precision.scores import L2, Measure, Metric
from onednn_ops.precision.subject import Progress, Subject, read_model

AUDITED = (*(name for name, scheme in SCHEMES.items() if scheme.narrows), "all")


@overload
def audit(model: Any, feeds: Any, *, precision: Literal["all"], **options: Any) -> Comparison: ...
@overload
def audit(model: Any, feeds: Any, *, precision: str = ..., **options: Any) -> Report: ...
def audit(  # type: ignore[misc]
    model: Any,
    feeds: Any,
    *,
    precision: str = "bf16",
    metric: Metric | None = None,
    keep_fp32: Iterable[str] = (),
    logits: Iterable[str] | None = None,
    labels: Any = None,
    progress: Progress | bool | None = None,
) -> Report | Comparison:
    """What `precision` does to a model on these feeds: one dict of inputs, or several.

    `model` is a path, bytes, a ModelProto or an InferenceSession. Or it is a PyTorch module or a
    function that `jit` can trace, whose feed is a tuple of arguments or a dict of keywords.
    A `precision` of "all" gives a comparison of the formats, in place of a report on one.

    `metric(reference, outputs)` takes two lists of outputs and gives a number, lower being better;
    its worst feed counts. `logits` names the outputs that get KL and top-1 agreement, and `labels`
    has a class for each of their rows. `progress(stage, done, total)` is called as the work goes
    on; True shows a bar.
    """
    if not isinstance(precision, str) or precision not in AUDITED:
        raise ValueError(f"audit: precision must be one of {', '.join(AUDITED)}, got {precision!r}")
    if isinstance(progress, bool | None):
        progress = output.ProgressBar() if progress else lambda stage, done, total: None
    metric = L2 if metric is None else metric
    for label, function in (("metric", metric), ("progress", progress)):
        if not (callable(function) or isinstance(function, Measure)):
            raise TypeError(f"audit: {label} must be a function, got {function!r}")
    schemes = [SCHEMES[name] for name in compared_with(precision)]
    subject = Subject(read_model(model, feeds), schemes, metric, logits, labels)
    kind = Comparison if precision == "all" else Report
    return kind(subject, precision, subject.checked(keep_fp32), progress)
