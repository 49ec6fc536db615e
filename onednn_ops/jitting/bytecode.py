"""The names that a function's code mentions, and what it does with each."""

import dis
from functools import lru_cache
from itertools import dropwhile
from types import CodeType

# What may stand between the load and the += in `count += 1` and `counts[0] += 1`.
PASSING = ("LOAD_CONST", "LOAD_SMALL_INT", "COPY", "DUP_TOP", "BINARY_SUBSCR")


def _only_adds(after: list[dis.Instruction]) -> bool:
    if after and after[0].argval == "append":
        return True
    rest = [*dropwhile(lambda i: i.opname.startswith(PASSING) or i.argrepr == "[]", after)]
    return bool(rest) and (rest[0].argrepr == "+=" or rest[0].opname == "INPLACE_ADD")


@lru_cache(maxsize=1024)
def compares_types(code: CodeType) -> bool:
    """Whether it has the like of `type(x) is np.ndarray`, which no stand-in can pass."""
    steps = [*dis.get_instructions(code)]
    for n, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL" and step.argval == "type":
            after = steps[n + 1 : n + 12]
            for end, other in enumerate(after):
                if other.opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
                    if any(str(i.argval).startswith(("ndarray", "float")) for i in after[:end]):
                        return True
                    break
    return any(compares_types(c) for c in code.co_consts if type(c) is CodeType)


@lru_cache(maxsize=1024)
def mentions(code: CodeType) -> tuple[tuple[str, str, bool], ...]:
    """Each instruction with a name, in nested functions too, and whether it reads the value."""
    steps = [*dis.get_instructions(code)]
    found = []
    for n, step in enumerate(steps):
        if type(step.argval) is str and "FAST" not in step.opname:
            loads = "LOAD" in step.opname and step.opname not in ("LOAD_CLOSURE", "LOAD_CONST")
            found.append((step.opname, step.argval, loads and not _only_adds(steps[n + 1 : n + 9])))
    nested = (m for c in code.co_consts if type(c) is CodeType for m in mentions(c))
    return (*found, *nested)
