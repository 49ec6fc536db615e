"""llama.cpp as a peer: a Llama checkpoint written as GGUF in bf16, and greedy steps on it."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import onednn_ops as dnn
from onednn_ops.bench import exports
from onednn_ops.bench.case import Side

LLAMA_CPP = Side("llama.cpp", "llama_cpp")
Step = Callable[[Sequence[int]], int]  # takes the tokens that are new, and gives the likeliest next


def _write_gguf(repository: str, target: Path) -> None:
    """Without the vocabulary, since only token numbers are passed."""
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    head = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for source, w in load_file(hf_hub_download(repository, "model.safetensors")).items():
        if source.endswith(("q_proj.weight", "k_proj.weight")):
            # The checkpoint rotates the halves of a head together; llama.cpp, neighbouring values.
            w = w.reshape(-1, 2, head // 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
        name = names.get_name(source, try_suffixes=[".weight"])
        if w.ndim == 1:
            writer.add_tensor(name, w.astype(np.float32))
        else:
            bits = w.astype(dnn.bfloat16).view(np.uint16)
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def greedy(repository: str) -> Step:
    import llama_cpp

    path = exports.cache() / f"{repository.rpartition('/')[2]}-bf16.gguf"
    exports.made_once(path, partial(_write_gguf, repository))
    threads = dnn.get_num_threads()
    model = llama_cpp.Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False)

    def step(tokens: Sequence[int]) -> int:
        model.eval(tokens)  # and not generate(), whose sampler would be timed too
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())

    return step
