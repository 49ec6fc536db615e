"""Reading weights round protobuf gives what protobuf gives."""

import io

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from onednn_ops.onnx import wire


def serialized():
    rng = np.random.default_rng(0)
    shapes = {"small": (3,), "large": (90, 70), "tiny": (), "larger": (200, 50)}
    tensors = [numpy_helper.from_array(rng.random(s, np.float32), n) for n, s in shapes.items()]
    tensors[1].doc_string = "a field that follows the data"
    nodes = [helper.make_node("Identity", ["large"], ["y"])]
    graph = helper.make_graph(nodes, "g", [], [onnx.ValueInfoProto(name="y")], tensors)
    return helper.make_model(graph).SerializeToString()


def test_only_large_data_is_set_apart():
    model, raw = wire.parse_model(io.BytesIO(serialized()))
    assert sorted(raw) == [1, 3]
    for position, data in raw.items():
        assert not model.graph.initializer[position].raw_data
        model.graph.initializer[position].raw_data = data.tobytes()
    assert model == onnx.ModelProto.FromString(serialized())


@pytest.mark.parametrize("length", [100, 20_000, 26_000, 60_000])
def test_a_cut_inside_the_graph_is_noticed(length):
    with pytest.raises(DecodeError):
        wire.parse_model(io.BytesIO(serialized()[:length]))
