"""Each way of installing gives a package that works outside the checkout."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.packaging

CHECKOUT = Path(__file__).parents[1]
HAS_ONEDNN_WHEEL = (sys.platform, platform.machine()) == ("linux", "x86_64")

USE_THE_PACKAGE = """
import sys
from pathlib import Path

import numpy as np
import onednn_ops as dnn

folder = Path(dnn.__file__).parent
assert folder.is_relative_to(sys.prefix), folder
assert (folder / "py.typed").exists()
x = np.linspace(-4, 4, 4096, dtype=np.float32)
for device in sys.argv[1:]:
    with dnn.device(device, strict=True), dnn.record() as calls:
        np.testing.assert_allclose(dnn.tanh(x), np.tanh(x), rtol=1e-5)
    assert [call.backend for call in calls] == [device]

from onednn_ops.bench.suites import SUITES

assert all(case.inputs() for case in SUITES["jit"].cases)
"""


def run(*command, cwd):
    hidden = ("ONEDNN_OPS_", "LD_", "DYLD_", "PYTHONPATH", "GIT_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """The files that a clone of the working tree would have, without its build products."""
    names = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=CHECKOUT).split("\0")
    for name in names:
        if (CHECKOUT / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, tmp_path / "source" / name)
    return tmp_path / "source"


def build(source, kind):
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", source.parent / "dist", cwd=source)
    (product,) = (source.parent / "dist").iterdir()
    return product


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *identity, "commit", "--no-gpg-sign", "--no-verify", "-m", "Snapshot", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_installs_and_works_outside_the_checkout(kind, source, tmp_path):
    requirement = git_url(source) if kind == "git" else build(source, kind)
    venv = tmp_path / "venv"
    python = venv / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", requirement, cwd=tmp_path)
    shutil.rmtree(source)

    info = json.loads(run(venv / "bin" / "onednn-ops", "info", "--json", cwd=tmp_path))
    devices = ["native"]
    if HAS_ONEDNN_WHEEL:
        assert info["onednn"], info["onednn_error"]
        assert Path(info["onednn"]["path"]).resolve().is_relative_to(venv.resolve())
        devices.append("onednn")
    run(python, "-c", USE_THE_PACKAGE, *devices, cwd=tmp_path)
    shutil.rmtree(venv)  # pytest would keep its hundreds of megabytes for three runs
