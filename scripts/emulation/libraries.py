"""The builds of oneDNN for x86. Each function gives a folder whose lib/ holds libdnnl."""

import os
import shutil
from pathlib import Path

from emulation import python
from emulation.host import cached, call, require, scratch


def from_pypi() -> Path:
    wheel = "onednn-cpu-gomp==2023.2.*"

    def make(folder: Path) -> None:
        with scratch() as work:  # "pip install --target" would drop the library
            python.pip("download", "amd64", "--no-deps", "--dest", work, wheel)
            shutil.unpack_archive(next(work.glob("*.whl")), work, "zip")
            (folder / "lib").mkdir()
            shutil.move(next(work.rglob("libdnnl.so.3.*")), folder / "lib")

    return cached("onednn-pypi", wheel, make)


def from_conda_forge() -> Path:
    package = "onednn=3.13.*=omp*"

    def make(folder: Path) -> None:
        purpose = "to fetch oneDNN 3.13; or choose --onednn 3.2"
        conda = require("micromamba", "mamba", "conda", purpose=purpose)
        with scratch() as work:
            call(
                *(conda, "create", "--yes", "--quiet", "--prefix", work / "environment"),
                *("--override-channels", "--channel", "conda-forge", package),
                env=dict(os.environ, CONDA_PKGS_DIRS=str(work / "downloads")),
            )
            (work / "environment/lib").rename(folder / "lib")

    return cached("onednn-conda", package, make)


VERSIONS = {"3.2": from_pypi, "3.13": from_conda_forge}
