"""Our declarations of oneDNN's C API, compiled against the real headers."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

INCLUDE = Path(sys.prefix, "include")
OURS = (Path(__file__).parents[1] / "csrc/dnnl_abi.h").read_text()


def compile_against_headers(declarations):
    _, types, constants, functions = re.split(
        r"/\* (?:Types|Constants|Functions) \*/", declarations
    )
    lines = ["#include <stddef.h>", "#include <dnnl.h>", "#include <dnnl_debug.h>", functions]
    lines.append(re.sub(r"\b(dnnl_\w+_t)\b", r"our_\1", types))
    claims = [f"{name} == {value}" for name, value in re.findall(r"(\w+) = (\d+)", constants)]
    claims += [f"sizeof({t}) == sizeof(our_{t})" for t in re.findall(r"\bdnnl_\w+_t\b", types)]
    claims += [
        f"offsetof(dnnl_version_t, {field}) == offsetof(our_dnnl_version_t, {field})"
        for field in ("major", "minor", "patch", "cpu_runtime")
    ]
    lines += [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    command = ["cc", "-fsyntax-only", f"-I{INCLUDE}", "-xc", "-"]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)


@pytest.mark.skipif(not (INCLUDE / "dnnl.h").exists(), reason="oneDNN's headers are not installed")
def test_declarations_match_the_headers():
    result = compile_against_headers(OURS)
    assert result.returncode == 0, result.stderr
    assert compile_against_headers(OURS.replace("dnnl_f32 = 3", "dnnl_f32 = 4")).returncode
    assert compile_against_headers(OURS.replace("float, unsigned", "unsigned, float")).returncode
