"""onnx.reference's classes for the domain ai.onnx.ml, with their faults mended."""

from typing import Any

import numpy as np
from onnx.reference.ops.aionnxml import (
    op_dict_vectorizer,
    op_svm_classifier,
    op_svm_regressor,
    op_tree_ensemble_classifier,
    op_tree_ensemble_regressor,
)

from onednn_ops.base.dtypes import F32, F64, Array
from onednn_ops.onnx.converters.tabular import labels_of, transformed, two_scores

LEAST_CHANCE = 1e-7


def _rows(x: Array) -> Array:
    """Scores are summed in the input's dtype, so that must not be an integer."""
    return np.atleast_2d(x if x.dtype == F64 else x.astype(F32))


def _given(attrs: dict[str, Any], name: str) -> Array:
    """A tree ensemble's numbers, which may come as a list or as a tensor."""
    forms = (
        np.ravel(x) for x in (attrs.get(name), attrs.get(f"{name}_as_tensor")) if x is not None
    )
    return next(forms, np.zeros(1))


def _without_finish(attrs: dict[str, Any]) -> dict[str, Any]:
    return attrs | {"base_values": None, "base_values_as_tensor": None, "post_transform": "NONE"}


class TreeEnsembleRegressor(op_tree_ensemble_regressor.TreeEnsembleRegressor):
    def _run(self, x: Array, **attrs: Any) -> tuple[Array]:
        (y,) = super()._run(_rows(x), **_without_finish(attrs))
        if attrs["aggregate_function"] in ("MIN", "MAX"):
            y[np.abs(y) == np.finfo(y.dtype).max] = 0  # no leaf had that target
        y = (y + _given(attrs, "base_values")).astype(F32)
        return (transformed(y, attrs["post_transform"]),)


class TreeEnsembleClassifier(op_tree_ensemble_classifier.TreeEnsembleClassifier):
    def _run(self, x: Array, **attrs: Any) -> tuple[Array, Array]:
        labels = labels_of(attrs["classlabels_int64s"] or (), attrs["classlabels_strings"] or ())
        if labels.size < 2:
            return super()._run(x, **attrs)
        how, base, classes = (
            attrs["post_transform"],
            _given(attrs, "base_values"),
            attrs["class_ids"],
        )
        binary = labels.size == 2 and len({*classes}) == 1
        summed = _without_finish(attrs) | {"class_ids": [0] * len(classes) if binary else classes}
        _, scores = super()._run(_rows(x), **summed)
        if binary:
            are_chances = _given(attrs, "class_weights").min() >= 0 and how in ("NONE", "PROBIT")
            scores = two_scores(scores[:, 1:] + base[-1], are_chances)
        else:
            scores = scores + base
        return labels[scores.argmax(1)], transformed(scores.astype(F32), how)


class SVMRegressor(op_svm_regressor.SVMRegressor):
    def _run(self, x: Array, **attrs: Any) -> tuple[Array]:
        (y,) = super()._run(_rows(x), **attrs | {"post_transform": "NONE"})
        return (transformed(y, attrs["post_transform"]),)


def _coupled(wins: Array) -> Array:
    """Each class's chance, from those of its beating each other: Wu, Lin and Weng's iteration."""
    count = len(wins)
    q = np.diag((wins**2).sum(0)) - wins.T * wins
    p = np.full(count, 1 / count)
    for _ in range(max(100, count)):
        if np.abs(q @ p - p @ q @ p).max() < 0.005 / count:  # where LIBSVM stops
            break
        for i in range(count):
            p[i] += (p @ q @ p - q[i] @ p) / q[i, i]
            p /= p.sum()
    return p


class SVMClassifier(op_svm_classifier.SVMClassifier):
    def _run(self, x: Array, **attrs: Any) -> tuple[Array, Array]:
        labels = labels_of(attrs["classlabels_ints"] or (), attrs["classlabels_strings"] or ())
        numbered = {"classlabels_ints": [*range(labels.size)], "classlabels_strings": None}
        best, scores = super()._run(_rows(x), **attrs | numbered)
        return labels[best], scores

    def _probabilities(self, scores: Array, count: int) -> Array:
        margins = scores * self._svm.atts.prob_a + self._svm.atts.prob_b
        chances = np.exp(-np.logaddexp(0, margins.astype(F64))).clip(LEAST_CHANCE, 1 - LEAST_CHANCE)
        wins, pairs = np.zeros((count, count)), np.triu_indices(count, 1)
        wins[pairs], wins.T[pairs] = chances, 1 - chances
        return _coupled(wins)


class DictVectorizer(op_dict_vectorizer.DictVectorizer):
    def _run(self, x: object, **attrs: Any) -> tuple[Array]:
        return (np.atleast_2d(*super()._run(x, **attrs)),)


CORRECTED = [
    DictVectorizer,
    TreeEnsembleRegressor,
    TreeEnsembleClassifier,
    SVMRegressor,
    SVMClassifier,
]
