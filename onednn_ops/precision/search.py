"""Looks for a small set of steps to keep in fp32."""

from collections.abc import Callable, Sequence

from onednn_ops.precision.subject import Progress

Test = Callable[[Sequence[str]], bool]


def small_set(ranked: Sequence[str], is_enough: Test, progress: Progress) -> list[str] | None:
    """None if all of them are not enough. It is known that none at all are not."""
    if not is_enough(ranked):
        return None
    failing, enough, rounds = 0, len(ranked), 0
    while enough - failing > 1:
        middle = min(2 * failing or 1, (failing + enough) // 2)  # few are the usual answer
        failing, enough = (failing, middle) if is_enough(ranked[:middle]) else (middle, enough)
        rounds += 1
        progress("searching", rounds, rounds + (enough - failing - 1).bit_length())
    # A step may rank high and yet not be needed, once the others are kept.
    chosen = [*ranked[:enough]]
    for done, name in enumerate(chosen[::-1], 1):
        if is_enough(rest := [other for other in chosen if other != name]):
            chosen = rest
        progress("pruning", done, enough)
    return chosen
