"""Write a small mixture of experts with random weights, since the published ones are too large for a quick benchmark.

It has the shape of Qwen3-MoE: 0.6B weights, of which a token uses 0.15B. Widths are multiples of 256, so that every
GGUF type fits.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

from benchmarks.serving import DEFAULT_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    config = Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        hidden_size=1024,
        num_hidden_layers=10,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=128,
        num_experts=64,
        num_experts_per_tok=8,
        moe_intermediate_size=256,
        norm_topk_prob=True,
        max_position_embeddings=16384,
        tie_word_embeddings=False,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # With small embeddings, attention's average would swamp each token and send them all to the same experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    print(f"{model.num_parameters() / 1e9:.2f}B weights are in {folder}.")

    with torch.inference_mode():
        layers = model.model(torch.randint(len(tokenizer), (1, 256)), output_router_logits=True).router_logits
    chosen = (logits.topk(config.num_experts_per_tok).indices.flatten() for logits in layers)
    loads = torch.stack([experts.bincount(minlength=config.num_experts) for experts in chosen]).float()
    least, most = (loads / loads.mean()).aminmax()
    print(f"Of 256 random tokens, each expert gets {least:.1f} to {most:.1f} times an even share.")


if __name__ == "__main__":
    main()
