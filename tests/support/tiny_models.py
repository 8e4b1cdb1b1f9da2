"""Random checkpoints made by transformers, which is then the reference for them."""

import copy
import shutil

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.fixtures import FIXTURES

ABSENT = object()  # for one of `SIZES` that a config does not take
SIZES = {
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "num_hidden_layers": 2,
    "vocab_size": 577,
    "max_position_embeddings": 256,
    "bos_token_id": 570,
    "eos_token_id": 571,
    "pad_token_id": None,
}


def make_model(folder, model_type="llama", **config):
    """Saves the model with a fixture's tokenizer, and returns it."""
    torch.manual_seed(0)
    values = {key: copy.deepcopy(value) for key, value in (SIZES | config).items() if value is not ABSENT}
    # The other implementations of attention leave a soft cap out.
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **values), attn_implementation="eager")
    model.eval()
    with torch.no_grad():
        # As initialised, biases are zero, norms are one and attention is flat, which would hide mistakes.
        for name, weight in model.named_parameters():
            weight.normal_(float(name.endswith("weight") and bool((weight == 1).all())), 0.15)
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):
                buffer.normal_(0, 0.15)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "llama3-tied" / name, folder)
    return model


def random_prompt(length, seed=0):
    return torch.randint(560, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def greedy(model, prompt, count):
    """Transformers' tokens and their logprobs, whatever EOS is."""
    fed, model.generation_config.eos_token_id = torch.tensor([prompt]), None
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(fed, attention_mask=torch.ones_like(fed), max_new_tokens=count, **options)
    best = torch.cat(output.logits).log_softmax(-1).max(-1)
    return best.indices.tolist(), best.values.tolist()
