# /// script
# dependencies = [
#     "gguf>=0.17,<1", "huggingface_hub>=1,<3", "ml_dtypes>=0.5,<1", "safetensors>=0.5,<1"
# ]
# ///
"""Downloads a SmolLM2 or SmolLM3 model and writes it as GGUF. See docs/testing.md."""

import argparse
import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (It teaches numpy bfloat16, the type of the weights.)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

# For each `model_type`: llama.cpp's name for its pre-tokenizer, and whether it comes in shards.
KINDS = {"llama": ("smollm", False), "smollm3": ("smaug-bpe", True)}


def read_json(model, name):
    return json.loads(Path(hf_hub_download(model, name)).read_bytes())


def add_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer, config, tokenizer, pre_tokenizer):
    added = tokenizer["added_tokens"]
    vocabulary = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = {
        token["content"]: gguf.TokenType.CONTROL
        if token["special"]
        else gguf.TokenType.USER_DEFINED
        for token in added
    }
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def add_weights(writer, config, path):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    with safe_open(path, "numpy") as shard:
        for name in shard.keys():  # noqa: SIM118  (A shard cannot be iterated.)
            stored = shard.get_tensor(name)
            weights = stored.astype(np.float32 if stored.ndim == 1 else np.float16)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # Transformers rotates the two halves of a head, and llama.cpp rotates neighbours.
                halves = weights.reshape(-1, 2, head_size // 2, weights.shape[1])
                weights = halves.swapaxes(1, 2).reshape(weights.shape)
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    model, output = arguments.model, arguments.output
    output.parent.mkdir(parents=True, exist_ok=True)
    config = read_json(model, "config.json")
    pre_tokenizer, sharded = KINDS[config["model_type"]]
    shards = ["model.safetensors"]
    if sharded:
        shards = sorted({*read_json(model, "model.safetensors.index.json")["weight_map"].values()})

    writer = gguf.GGUFWriter(output, config["model_type"])
    add_shape(writer, config)
    add_tokenizer(writer, config, read_json(model, "tokenizer.json"), pre_tokenizer)
    for shard in shards:
        add_weights(writer, config, hf_hub_download(model, shard))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
