"""What importing the package does, and how it finds, refuses or does without oneDNN."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import needs_onednn, python

import onednn_ops as dnn
from onednn_ops.backends.onednn import library

REPORT = """
    import json, warnings, numpy as np
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import onednn_ops as dnn
        x = np.full((300, 300), -2, np.float32)
        with dnn.record() as calls:
            for device in ("auto", "native", "onednn"):
                with dnn.device(device):
                    assert (dnn.matmul(dnn.abs(x), x) == -1200).all()
    print(json.dumps({
        **dnn.info(),
        "warnings": [[w.category.__name__, str(w.message)] for w in caught],
        "backends": [call.backend for call in calls],
        "reason": calls[-1].reason,
    }))
"""
FAKE_LIBRARY = """
static const struct { int major, minor, patch; const char *hash; unsigned cpu, gpu; }
    version = {%d, %d, 0, "", %d, 0};
const void *dnnl_version(void) { return &version; }
"""
OPENMP_RUNTIME, SYCL_RUNTIME = 2, 512


def report(**options):
    return json.loads(python(REPORT, **options))


def import_error(library):
    code = """
        try:
            import onednn_ops
        except ImportError as error:
            print(error)
    """
    message = python(code, ONEDNN_OPS_LIBRARY=library)
    assert str(library) in message
    return message.replace(str(library), "")


def test_a_normal_import_is_silent():
    result = report()
    assert len(result["warnings"]) == 0 or result["onednn"] is None


def test_none_turns_onednn_off_without_a_warning():
    result = report(ONEDNN_OPS_LIBRARY="none")
    assert (result["onednn"], result["warnings"]) == (None, [])
    assert "onednn" not in result["backends"]
    assert "onednn" in result["reason"].lower()


def test_strict_onednn_without_the_library_is_unsupported():
    code = """
        import numpy as np, onednn_ops as dnn
        try:
            with dnn.device("onednn", strict=True):
                dnn.relu(np.ones(3, np.float32))
        except dnn.UnsupportedError as error:
            print(error)
    """
    assert python(code, ONEDNN_OPS_LIBRARY="none").startswith("relu")


@needs_onednn
def test_a_named_library_is_the_one_loaded(tmp_path):
    link = tmp_path / "libchosen.so"
    link.symlink_to(dnn.info()["onednn"]["path"])
    result = report(ONEDNN_OPS_LIBRARY=link)
    assert result["onednn"]["path"] in (str(link), str(link.resolve()))
    assert result["backends"][-2:] == ["onednn", "onednn"]


def test_a_named_library_that_does_not_load_is_an_import_error(tmp_path):
    text = tmp_path / "libtext.so"
    text.write_text("not a library")
    another_library = np.random.mtrand.__file__
    for path in (tmp_path / "missing.so", tmp_path, text, another_library):
        assert "ONEDNN_OPS_LIBRARY" in import_error(path)


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
@pytest.mark.parametrize(
    ("version", "explanation"),
    [
        ((2, 6, OPENMP_RUNTIME), "2.6"),
        ((3, 13, SYCL_RUNTIME), "SYCL"),
        ((3, 2, OPENMP_RUNTIME), "dnnl_"),
    ],
    ids=["old API", "SYCL build", "missing functions"],
)
def test_an_unusable_build_is_refused_with_the_reason(tmp_path, version, explanation):
    source, library = tmp_path / "fake.c", tmp_path / "libfake.so"
    source.write_text(FAKE_LIBRARY % version)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    assert explanation in import_error(library)


@pytest.mark.parametrize("broken", [False, True], ids=["absent", "fails to load"])
def test_without_a_library_the_package_warns_once_and_works(tmp_path, broken):
    # The installed packages, less oneDNN's own.
    for entry in Path(np.__file__).parents[1].iterdir():
        if not entry.name.startswith("onednn"):
            (tmp_path / entry.name).symlink_to(entry)
    (tmp_path / "onednn_ops").symlink_to(Path(dnn.__file__).parent)
    if broken:
        (tmp_path / "libdnnl.so.3").write_text("not a library" * 100)
    result = report(
        flags=["-S"], PYTHONPATH=tmp_path, LD_LIBRARY_PATH=tmp_path, ONEDNN_OPS_LIBRARY=None
    )
    if result["onednn"] is not None:
        pytest.skip("oneDNN is installed beside the interpreter")
    [(category, message)] = result["warnings"]
    assert category == "RuntimeWarning"
    assert "oneDNN" in message
    assert result["onednn_error"]
    assert "onednn" not in result["backends"]


def test_portable_kernels_can_be_chosen():
    result = report(ONEDNN_OPS_KERNELS="portable")
    assert result["kernels"] == "portable"
    assert result["backends"][2:4] == ["native", "native"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the C library's environment")
@pytest.mark.parametrize("spin_count", [None, "12345"])
def test_the_import_leaves_the_environment_as_it_was(spin_count):
    code = """
        import os, subprocess, numpy
        def environment():
            return dict(os.environ), sorted(subprocess.check_output("env").splitlines())
        before = environment()
        import onednn_ops
        onednn_ops.gelu(numpy.ones(100_000, numpy.float32))
        print(environment() == before)
    """
    assert python(code, GOMP_SPINCOUNT=spin_count) == "True"


def test_the_import_brings_in_nothing_heavy():
    code = """
        import sys
        before = set(sys.modules)
        import onednn_ops
        print(*{name.split(".")[0] for name in set(sys.modules) - before})
    """
    imported = set(python(code).split())
    heavy = "torch jax scipy onnx onnxruntime openvino transformers dask hypothesis pytest"
    assert "onednn_ops" in imported
    assert not imported & {*heavy.split(), "pycparser", "setuptools"}


@needs_onednn
def test_a_library_with_only_its_minor_version_in_its_name_is_found(tmp_path):
    """Debian's is so."""
    (tmp_path / "libdnnl.so.3.6").symlink_to(dnn.info()["onednn"]["path"])
    code = """
        from onednn_ops.backends.onednn import library
        print(*library.candidates(), sep="\\n")
    """
    assert str(tmp_path / "libdnnl.so.3.6") in python(code, LD_LIBRARY_PATH=tmp_path).split("\n")


@pytest.mark.parametrize(("machine", "warns"), [("x86_64", True), ("aarch64", False)])
def test_no_library_warns_only_where_pip_has_one(machine, warns, monkeypatch, recwarn):
    monkeypatch.delenv("ONEDNN_OPS_LIBRARY", raising=False)
    monkeypatch.setattr(library, "candidates", lambda: ["/nowhere/libdnnl.so.3"])
    monkeypatch.setattr(library.platform, "machine", lambda: machine)
    found, reason = library.load()
    assert (found, "/nowhere" in reason) == (None, True)
    assert len(recwarn) == (warns and sys.platform == "linux")


def test_a_strict_program_is_not_run_on_other_kernels_without_the_library():
    code = """
        import numpy as np, onednn_ops as dnn
        with dnn.device("onednn", strict=True):
            try:
                dnn.jit(lambda x: np.tanh(x * 2) + 1, strict=True)(np.ones(99, np.float32))
            except dnn.UnsupportedError as error:
                print(error)
    """
    assert "not on onednn: oneDNN is turned off" in python(code, ONEDNN_OPS_LIBRARY="none")
