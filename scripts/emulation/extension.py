"""Builds csrc/ for a guest, as setup.py describes it."""

import hashlib
import json
import os
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from emulation import debian, python
from emulation.host import cached, call, require

RECIPE = Path(__file__).with_name("recipe.py")
# What setuptools would add from Python's own build.
PYTHON_FLAGS = ["-fPIC", "-fno-strict-overflow", "-DNDEBUG"]

Command = Sequence[str | Path]


def compiler(arch: str) -> Command:
    if arch == "amd64":
        return [require("gcc", purpose="to compile csrc/")]
    # From the system's own release, so that it runs on the system's C library.
    packages = ["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"]
    root = debian.root("gcc-arm64", packages, suites=[debian.own_suite()], without=["libc6"])
    libraries = f"LD_LIBRARY_PATH={root}/usr/lib/x86_64-linux-gnu"
    return ["env", libraries, root / "usr/bin/aarch64-linux-gnu-gcc", f"--sysroot={root}"]


def compile_and_link(gcc: Command, recipe: dict[str, Any], tree: Path, folder: Path) -> None:
    """Build the module below `folder`, from the sources in `tree`."""
    flags = [*PYTHON_FLAGS, *shlex.split(os.environ.get("CFLAGS", "")), *recipe["compile"]]
    objects = [folder / f"{number}.o" for number, _ in enumerate(recipe["sources"])]

    def compile_one(source: str, target: Path) -> None:
        call(*gcc, *flags, "-c", source, "-o", target, cwd=tree)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, recipe["sources"], objects))
    module = folder / f"{recipe['module'].replace('.', '/')}.so"
    call(*gcc, "-shared", *objects, *recipe["link"], "-o", module)
    for path in objects:
        path.unlink()


def build(arch: str, tree: Path) -> Path:
    """A folder whose onednn_ops/ holds the generated files, to be laid over the package."""
    gcc = compiler(arch)
    headers = python.root(arch) / "usr/include"
    # Both machines are 64-bit and little-endian, so NumPy's headers for one serve the other.
    site = python.site("amd64")

    def make(folder: Path) -> None:
        python.run_natively(RECIPE, folder, site, cwd=tree)
        recipe = json.loads((folder / "recipe.json").read_text())
        includes = [f"-I{headers / python.NAME}", f"-idirafter{headers}"]
        compile_and_link([*gcc, *includes], recipe, tree, folder)

    files = [tree / "setup.py", *sorted(p for p in tree.glob("csrc/**/*") if p.is_file())]
    sources = {str(p.relative_to(tree)): hashlib.sha256(p.read_bytes()).digest() for p in files}
    inputs = (sources, gcc, headers, site, PYTHON_FLAGS, os.environ.get("CFLAGS", ""))
    return cached(f"extension-{arch}", inputs, make)
