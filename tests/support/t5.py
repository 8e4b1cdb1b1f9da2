"""Random T5 checkpoints with the published configs' keys and tensor names, written without transformers."""

import json
import shutil

import torch

from tests.support.fixtures import FIXTURES

CONFIG = {
    "architectures": ["T5ForConditionalGeneration"],
    "model_type": "t5",
    "is_encoder_decoder": True,
    "d_model": 64,
    "d_kv": 16,
    "d_ff": 96,
    "num_heads": 3,
    "num_layers": 2,
    "relative_attention_num_buckets": 32,
    "vocab_size": 577,
    "decoder_start_token_id": 0,
    "pad_token_id": 0,
    "eos_token_id": 571,
}
FLAN = {
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 11,
}


def write_t5(folder, **changes):
    """As transformers 4 saved them: in a `.bin` file, with the embedding under all its names. Returns the tensors."""
    config, generator = CONFIG | changes, torch.Generator().manual_seed(0)
    width, inner, heads = config["d_model"], config["d_ff"], config["num_heads"]
    is_gated = config.get("is_gated_act", "gated" in config.get("feed_forward_proj", ""))
    tensors = {}

    def add(name, *shape, mean=0, spread=0.15):
        tensors[f"{name}.weight"] = mean + spread * torch.randn(shape, generator=generator)

    add("shared", config["vocab_size"], width, spread=1)
    for name in ("encoder.embed_tokens", "decoder.embed_tokens", "lm_head"):
        tensors[f"{name}.weight"] = tensors["shared.weight"]
    if not config.get("tie_word_embeddings", True):
        add("lm_head", config["vocab_size"], width)
    for stack, depth, attentions in [
        ("encoder", config["num_layers"], ["SelfAttention"]),
        ("decoder", config.get("num_decoder_layers", config["num_layers"]), ["SelfAttention", "EncDecAttention"]),
    ]:
        add(f"{stack}.final_layer_norm", width, mean=1)
        buckets = config["relative_attention_num_buckets"]
        for index, kind in enumerate(attentions):  # the first releases saved one for cross-attention too
            add(f"{stack}.block.0.layer.{index}.{kind}.relative_attention_bias", buckets, heads, spread=1.5)
        for block in (f"{stack}.block.{number}.layer" for number in range(depth)):
            for index, kind in enumerate(attentions):
                for part in "qkv":
                    add(
                        f"{block}.{index}.{kind}.{part}",
                        heads * config["d_kv"],
                        width,
                        spread=0.3 if part == "v" else 0.1,
                    )
                add(f"{block}.{index}.{kind}.o", width, heads * config["d_kv"])
            for part in ("wi_0", "wi_1") if is_gated else ("wi",):
                add(f"{block}.{len(attentions)}.DenseReluDense.{part}", inner, width)
            add(f"{block}.{len(attentions)}.DenseReluDense.wo", width, inner)
            for index in range(len(attentions) + 1):
                add(f"{block}.{index}.layer_norm", width, mean=1)
    folder.mkdir(exist_ok=True)
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "llama3-tied" / name, folder)
    return tensors
