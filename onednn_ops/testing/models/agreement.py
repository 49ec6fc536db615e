"""Comparing the outputs of two sides, and saying where they part."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onednn_ops.base.distance import relative_error
from onednn_ops.base.dtypes import is_float
from onednn_ops.onnx.feeds import Input
from onednn_ops.testing.closeness import check_tolerances
from onednn_ops.testing.models import reproducer
from onednn_ops.testing.models.alignment import Trial
from onednn_ops.testing.models.probe import Probe
from onednn_ops.testing.models.reproducer import Folder
from onednn_ops.testing.models.runtimes import Side, sides_of
from onednn_ops.testing.models.search import Fault, Search
from onednn_ops.testing.models.tolerances import Rounding, Tolerance, Values, arrays_in, between
from onednn_ops.testing.models.verdicts import Agreement, Divergence, blameless, blaming, one_line


def _counts(outputs: Values) -> Counter[str]:
    counts = Counter[str]()
    for x in (x for value in outputs.values() for x in arrays_in(value)):
        if is_float(x.dtype):
            counts.update(real=x.size, finite=int(np.isfinite(x).sum()))
        else:
            counts.update(other=x.size)
    return counts


class Comparison:
    def __init__(
        self, candidate: Side, reference: Side, tolerance: Tolerance, folder: Folder = None
    ) -> None:
        self.sides, self.tolerance, self.folder = (candidate, reference), tolerance, folder
        self.runtimes = candidate.runtime, reference.runtime
        self.rounding = Rounding(between(candidate.runtime.precision, reference.runtime.precision))
        self.largest_error = 0.0
        self._cleared = 0.0  # the largest error that a search has put down to rounding

    def run(self, all_feeds: list[Values]) -> Agreement | Divergence:
        counts = Counter[str]()
        for i, feeds in enumerate(all_feeds):
            actual, expected = (side.run(side.taken(feeds)) for side in self.sides)
            if actual.keys() != expected.keys():
                names = f"the candidate gives {list(actual)}, the reference {list(expected)}"
                return Divergence([f"the outputs have different names: {names}"])
            errors = {name: relative_error(actual[name], x) for name, x in expected.items()}
            self.largest_error = max(self.largest_error, *errors.values())
            if found := self._look(feeds, actual, expected, max(errors.values())):
                problems = self.tolerance.problems(actual, expected, self.rounding)
                return self._headed(found, problems, errors, f" on feed {i}" * (len(all_feeds) > 1))
            counts += _counts(expected)
        if not counts["finite" if counts["real"] else "other"]:
            what = "real numbers are all NaN or infinite" if counts["real"] else "outputs are empty"
            return Divergence([f"nothing finite was compared: on both sides, the {what}"])
        return Agreement(len(all_feeds), counts["finite"] + counts["other"], self.largest_error)

    def _look(
        self, feeds: Values, actual: Values, expected: Values, error: float
    ) -> Divergence | None:
        """Coarse rounding can hide a fault, so there the nodes are checked even if outputs pass."""
        beyond = partial(self.tolerance.problems, actual, expected)
        if not (apart := beyond(Rounding())):
            return None
        try:
            whole = self._read(feeds)
            self.rounding = whole.rounding(self.rounding.relative)
            failing = beyond(self.rounding)
            if not (failing or (self.rounding.is_coarse and error > 2 * self._cleared)):
                return None
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                search = Search(Probe(self.runtimes, whole), self.tolerance, failing or apart)
                found = search.culprit() if failing else search.lone_fault()
        except Exception as stop:  # the outputs decide, whatever a runtime makes of the search
            if beyond(self.rounding):
                return Divergence([f"The search for the node at fault stopped: {one_line(stop)}"])
            warnings.warn(f"only the outputs were compared: {one_line(stop)}", stacklevel=4)
            return None
        if isinstance(found, Fault):
            return self._with_reproducer(found)
        if failing:
            return Divergence([blameless(found, search.probe.refusals)])
        self._cleared = max(self._cleared, error)
        return None

    def _read(self, feeds: Values) -> Trial:
        ours, theirs = (side.read(feeds) for side in self.sides)
        declared = {**ours.inputs, **theirs.inputs}
        return Trial.of(ours, theirs, {x: Input(x, declared[x])(feeds.get(x)) for x in declared})

    def _with_reproducer(self, fault: Fault) -> Divergence:
        found = blaming(fault)
        try:
            found.reproducer = files = reproducer.write(self.runtimes, fault, self.folder)
        except (OSError, TypeError) as stop:
            found.lines.append(f"No reproducer could be written: {one_line(stop)}")
        else:
            found.lines += [f"Reproducer: {' '.join(dict.fromkeys(files[:3]))}", files.command]
        return found

    def _headed(
        self, found: Divergence, problems: dict[str, str], errors: dict[str, float], on: str
    ) -> Divergence:
        name = next(iter(problems), max(errors, key=errors.__getitem__))
        problem = problems.get(name, f"relative error {errors[name]:.2g}, not all of it rounding")
        ours, theirs = (runtime.label for runtime in self.runtimes)
        sides = f"the candidate ({ours}) and the reference ({theirs})"
        found.lines.insert(0, f"{sides} differ{on} in output {name!r}: {problem}")
        if found.kind != "output":
            return found
        limit = self.tolerance.limit(self.rounding)
        return replace(found, name=name, error=errors[name], tolerance=limit)


def _checked_feeds(feeds: Any, sides: tuple[Side, Side]) -> list[Values]:
    several = isinstance(feeds, Iterable) and not isinstance(feeds, Mapping | str | np.ndarray)
    listed = list(feeds) if several else [feeds]
    if not listed:
        raise ValueError("assert_models_agree: feeds is empty, so there is nothing to compare")
    for each in listed:
        if not isinstance(each, Mapping):
            raise TypeError(
                "assert_models_agree: feeds must be a dict of inputs by name, or several, got"
                f" {type(each).__name__}"
            )
        if unknown := [name for name in each if all(name not in side.inputs for side in sides)]:
            raise ValueError(f"assert_models_agree: neither model has an input {unknown[0]!r}")
    return [dict(each) for each in listed]


def assert_models_agree(
    candidate: object,
    reference: object,
    feeds: Mapping[str, object] | Iterable[Mapping[str, object]],
    *,
    tolerance: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    folder: Folder = None,
) -> Agreement:
    """Fail unless two runtimes, or two versions of a model, give the same outputs.

    Each side is a session, ours or onnxruntime's, or the path of an ONNX file, which we run.
    `feeds` is a dict of inputs, or several. `tolerance` bounds each output's relative L2 error, or
    `rtol` and `atol` that of each item; by default it follows from what the two sides round.

    A failure names the first node that diverges beyond what its inputs explain, and writes a small
    model and feed that show it into a new folder: under `folder`, or else among the temporary
    files. Returns what was compared, and the largest error.
    """
    __tracebackhide__ = True
    check_tolerances("assert_models_agree", tolerance=tolerance, rtol=rtol, atol=atol)
    if tolerance is not None and (rtol, atol) != (None, None):
        raise ValueError(
            f"assert_models_agree: give tolerance={tolerance} or rtol and atol, not both"
        )
    sides = sides_of(candidate, reference)
    comparison = Comparison(*sides, Tolerance(rtol, atol, tolerance), folder)
    verdict = comparison.run(_checked_feeds(feeds, sides))
    if isinstance(verdict, Divergence):
        raise AssertionError("assert_models_agree: " + "\n".join(verdict.lines))
    return verdict
