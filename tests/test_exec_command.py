"""`onednn-ops exec` runs a program as `python` does, on our sessions."""

import os
import subprocess
import sys
import textwrap
import zipfile

import pytest

REPORT = """
import atexit, os, pickle, sys
class Kept: pass
print(__name__, sys.argv, os.path.abspath(sys.path[0]), sys.path[1:], os.path.abspath(__file__))
print(sys.modules["__main__"].Kept is Kept, input())
"""


def start(folder, *args):
    paths = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(
        [sys.executable, *args], cwd=folder, env=env, input="typed", capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr


def execute(folder, *args):
    return start(folder, "-m", "onednn_ops", "exec", *args)


@pytest.mark.parametrize(
    ("ending", "args"),
    [
        ("atexit.register(lambda: print(pickle.dumps(Kept())))", "app/main.py -h --precision -- x"),
        ("sys.stdout.close()", "app/main.py -- -m"),
        ("raise ValueError('mine')", "app/main.py"),
        ("def (", "app/main.py"),
        ("sys.exit(7)", "-m app.main -m a"),
        ("sys.exit('why')", "app.zip a"),
    ],
)
def test_it_is_as_under_python(tmp_path, ending, args):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/main.py").write_text(source := f"{REPORT}{ending}\n")
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", source)
    assert execute(tmp_path, *args.split()) == start(tmp_path, *args.split())


def test_sessions_are_switched_or_logged(tmp_path):
    script = """
        from onnxruntime import InferenceSession
        import numpy as np, onnx.parser
        text = '<ir_version: 10, opset_import: ["": 17]> g (float[1, 1] x) => (y) { %s }'
        for call in ("w = Constant <value = float[1, 1] {3}> ()  y = MatMul(x, w)", "y = Det(x)"):
            session = InferenceSession(onnx.parser.parse_model(text % call).SerializeToString())
            print(session.run(None, {"x": np.float32([[3]])})[0].item())
            print(hasattr(session, "explain") and session.explain()[-1].precision[:4])
    """
    (tmp_path / "app.py").write_text(textwrap.dedent(script))
    code, out, err = execute(tmp_path, "--precision", "bf16", "app.py")
    assert (code, out.split()) == (0, ["9.0", "bf16", "3.0", "False"])
    assert err == "onednn_ops: a model stays on onnxruntime: Det would run in onnx.reference\n"


@pytest.mark.parametrize(
    ("args", "message"), [("", "script"), ("no.py", "no.py"), ("--precision fp7 app.py", "fp7")]
)
def test_its_own_errors(tmp_path, args, message):
    (tmp_path / "app.py").touch()
    code, _, err = execute(tmp_path, *args.split())
    assert code == 2 and message in err and err.count("\n") == 1
