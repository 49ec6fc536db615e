"""The guests' Python: Debian's interpreter, and PyPI's wheels for it."""

import importlib.util
import shutil
import sys
from pathlib import Path
from typing import Any

from emulation import debian
from emulation.host import CHECKOUT, EmulationError, cached, call, write

VERSION = "3.13"
NAME = f"python{VERSION}"
PACKAGES = [NAME, f"lib{NAME}-dev", "libgomp1", "libstdc++6"]
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


def project() -> dict[str, Any]:
    import tomllib  # new in Python 3.11, which Debian 12 has; --help and the tests need none

    return dict(tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"])


def root(arch: str) -> Path:
    extra = {"amd64": ["busybox-static"], "arm64": ["libdnnl3.6"]}[arch]
    return debian.root(f"python-{arch}", [*PACKAGES, *extra], arch)


def run_natively(*arguments: str | Path, **options: Any) -> str:
    """Run the guests' version of Python without an emulator."""
    return call(*debian.program(root("amd64"), f"usr/bin/{NAME}"), "-I", *arguments, **options)


def precompile(folder: Path) -> None:
    """Bytecode is the same on every CPU, and compiling it is most of an emulated import."""
    # Unlike the command, the function lets a file with a syntax error wait for its importer.
    code = "import compileall, sys; compileall.compile_dir(sys.argv[1], quiet=2)"
    run_natively("-c", code, folder)


def interpreter(arch: str) -> Path:
    """The root, with its standard library compiled."""
    folder = root(arch)
    cached(f"bytecode-{arch}", folder.name, lambda _: precompile(folder / "usr/lib" / NAME))
    return folder


def pip(action: str, arch: str, *arguments: str | Path) -> None:
    if not importlib.util.find_spec("pip"):
        raise EmulationError(f"pip is needed to fetch wheels, and {sys.executable} has none")
    tags = ["manylinux1", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 42))]
    call(
        *(sys.executable, "-m", "pip", action, "--quiet"),
        *("--only-binary=:all:", f"--python-version={VERSION}"),
        *(f"--platform={tag}_{MACHINES[arch]}" for tag in tags),
        *arguments,
    )


def site(arch: str) -> Path:
    """What the package and its tests import. oneDNN comes apart, since there are several."""
    extras = project()["optional-dependencies"]
    wanted = [*project()["dependencies"], *extras["test"], *extras["onnx"], "setuptools"]
    wanted = [requirement for requirement in wanted if not requirement.startswith("onednn")]

    def make(folder: Path) -> None:
        pip("install", arch, "--no-compile", "--target", folder, *wanted)
        for tests in [*folder.glob("numpy/**/tests"), *folder.glob("scipy/**/tests")]:
            shutil.rmtree(tests, ignore_errors=True)
        precompile(folder)

    return cached(f"site-{arch}", (VERSION, wanted), make)


def rewrite_plugins() -> None:
    """pytest keeps bytecode of its own for Hypothesis, which it could not write to Bochs's CD."""
    packages = site("amd64")

    def make(folder: Path) -> None:
        write(folder / "pytest.ini", "")
        write(folder / "test_imports.py", "import hypothesis.extra.numpy\ndef test(): pass\n")
        code = "import sys; sys.path.append(sys.argv.pop()); import pytest; sys.exit(pytest.main())"
        run_natively("-c", code, packages, cwd=folder)

    cached("bytecode-pytest", packages.name, make)
