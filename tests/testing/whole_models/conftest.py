import tempfile

import numpy as np
import pytest

from onednn_ops.compiler.lowering import Lowering


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def plant(monkeypatch):
    """Makes our runtime change the result of the step that holds a node."""
    emit = Lowering._emit

    def at(name, change=lambda y: np.multiply(y, 1.01, out=y)):
        def faulty(self, node, *how):
            emit(self, node, *how)
            if name in node.names:
                self.b.emit_host(change, [self.memory[node.outputs[0]]])

        monkeypatch.setattr(Lowering, "_emit", faulty)

    return at
