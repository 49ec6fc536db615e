"""What both kinds of guest are given: a copy of the checkout, and an environment to run it in."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from emulation import extension, python
from emulation.host import CACHE, CHECKOUT, call, write


def copy_checkout(arch: str, tree: Path) -> None:
    """Copy the files that git does not ignore, as they are now, and add the extension."""
    listed = call("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=CHECKOUT)
    for name in set(listed.split("\0")):
        source = CHECKOUT / name
        if source.is_file() and not source.is_relative_to(CACHE):  # deleted files are listed too
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, tree / name)
    built = extension.build(arch, tree)
    shutil.copytree(built / "onednn_ops", tree / "onednn_ops", dirs_exist_ok=True)
    python.precompile(tree / "onednn_ops")


def write_environment(
    folder: Path, root: Path, imports: Iterable[Path], library: Path | None = None
) -> None:
    """A virtual environment but for bin/python. The other paths are as the guest sees them."""
    project = python.project()
    site = folder / "lib" / python.NAME / "site-packages"
    write(folder / "pyvenv.cfg", f"home = {root / 'usr/bin'}\n")
    write(site / "guest.pth", "".join(f"{path}\n" for path in imports))
    if library:  # else the package has to find the system's
        (folder / "lib" / library.name).symlink_to(library)

    # pytest finds the package's plugin through its metadata.
    metadata = site / f"{project['name']}-{project['version']}.dist-info"
    write(metadata / "METADATA", f"Name: {project['name']}\nVersion: {project['version']}\n")
    plugins = project["entry-points"]["pytest11"].items()
    entries = "".join(f"{name} = {module}\n" for name, module in plugins)
    write(metadata / "entry_points.txt", f"[pytest11]\n{entries}")

    for name, module in {"onednn-ops": "onednn_ops", "pytest": "pytest"}.items():
        script = f'#!/bin/sh\nexec "${{0%/*}}/python" -P -m {module} "$@"\n'
        write(folder / "bin" / name, script, 0o755)
    (folder / "bin/python3").symlink_to("python")


def variables() -> dict[str, str]:
    passed = ("ONEDNN_", "DNNL_", "OMP_")
    own = {name: value for name, value in os.environ.items() if name.startswith(passed)}
    return {"LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1"} | own
