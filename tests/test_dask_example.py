"""The Dask example: right embeddings, one load on each worker, and no more threads than cores."""

import importlib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import onednn_ops as dnn
from onednn_ops.bench import models

distributed = pytest.importorskip("distributed")


@pytest.mark.slow
def test_the_corpus_is_embedded_on_a_cluster(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    example = importlib.import_module("dask_embeddings")

    # Nested, so that they are sent to the workers by value.
    def count_loads(dask_worker):
        from onednn_ops.onnx import session

        def load(*args, original=session.import_model):
            dask_worker.loads += 1
            return original(*args)

        dask_worker.loads, session.import_model = 0, load

    def facts(dask_worker):
        import threadpoolctl

        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        return dask_worker.loads, dask_worker.state.nthreads * max(dnn.get_num_threads(), *pools)

    with example.local_cluster() as cluster, distributed.Client(cluster) as client:
        client.run(count_loads)
        vectors = example.embed_corpus(client, example.CORPUS)
        loads, threads = zip(*client.run(facts).values(), strict=True)
    assert set(loads) == {1}
    assert sum(threads) <= dnn.get_num_threads()
    peer = onnxruntime.InferenceSession(models.path("minilm"))
    expected = example.embed(peer, example.load_tokenizer(), example.CORPUS)
    assert vectors.shape == (len(example.CORPUS), 384)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
