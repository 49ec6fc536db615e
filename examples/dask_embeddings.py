"""Embeds a corpus with MiniLM on a Dask cluster. It downloads the model once.

The session is pickled to each worker, so the workers need no copy of its file.
Needs onnx, dask[distributed], huggingface_hub and tokenizers<1.
"""

import itertools
from typing import Any

import numpy as np
from dask.distributed import Client, LocalCluster, WorkerPlugin, get_worker
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onednn_ops as dnn
from onednn_ops.bench import models
from onednn_ops.onnx import InferenceSession

PEOPLE = ["The baker", "A tired nurse", "Our neighbour", "The harbour pilot"]
DEEDS = [
    "mended a bicycle",
    "missed the last train home",
    "planted beans and onions",
    "read the whole contract twice",
]
TIMES = ["before dawn.", "during the storm.", "on a quiet Sunday in March."]
CORPUS = [" ".join(words) for words in itertools.product(PEOPLE, DEEDS, TIMES)]
BATCH = 8


def load_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer.from_file(hf_hub_download(models.MINILM, "tokenizer.json"))
    tokenizer.enable_padding()  # to the longest sentence of a batch
    return tokenizer


def embed(session: Any, tokenizer: Tokenizer, sentences: list[str]) -> np.ndarray:
    """Unit vectors: the mean of each sentence's token vectors."""
    encoded = tokenizer.encode_batch(sentences)
    mask = np.array([e.attention_mask for e in encoded])
    feeds = {
        "input_ids": np.array([e.ids for e in encoded]),
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(mask),
    }
    totals = (session.run(None, feeds)[0] * mask[..., None].astype(np.float32)).sum(axis=1)
    return totals / np.linalg.norm(totals, axis=1, keepdims=True)


class Embedder(WorkerPlugin):
    """Dask unpickles a plugin once on each worker, including those that join later."""

    name = "embedder"

    def __init__(self, session: InferenceSession, tokenizer: Tokenizer, threads: int) -> None:
        self.session, self.tokenizer, self.threads = session, tokenizer, threads

    def setup(self, worker: Any) -> None:
        dnn.set_num_threads(self.threads)


def embed_on_worker(sentences: list[str]) -> np.ndarray:
    embedder = get_worker().plugins[Embedder.name]
    return embed(embedder.session, embedder.tokenizer, sentences)


def local_cluster() -> LocalCluster:
    """Each worker runs one task at a time, which brings its own threads."""
    return LocalCluster(
        n_workers=min(2, dnn.get_num_threads()),
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        env={"TOKENIZERS_PARALLELISM": "false"},
    )


def embed_corpus(client: Client, corpus: list[str]) -> np.ndarray:
    # These workers share one machine, so they share out its cores.
    threads = max(1, dnn.get_num_threads() // sum(client.nthreads().values()))
    session = InferenceSession(models.path("minilm"))
    client.register_plugin(Embedder(session, load_tokenizer(), threads))
    batches = [corpus[i : i + BATCH] for i in range(0, len(corpus), BATCH)]
    return np.concatenate(client.gather(client.map(embed_on_worker, batches)))


def main() -> None:
    query = "Somebody was gardening in the rain."
    with local_cluster() as cluster, Client(cluster) as client:
        vectors = embed_corpus(client, [*CORPUS, query])
    print(f"{len(CORPUS)} sentences. The nearest to {query!r}:")
    scores = vectors[:-1] @ vectors[-1]
    for i in np.argsort(-scores)[:3]:
        print(f"  {scores[i]:.2f}  {CORPUS[i]}")


if __name__ == "__main__":
    main()
