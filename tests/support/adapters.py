"""Random adapters made by peft, which is then the reference for them."""

import copy

import torch
from peft import LoraConfig, get_peft_model


def make_adapter(base, folder, seed=0, saves_embeddings="auto", **options):
    """Saves the adapter, and returns the model with it."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options})
    model = get_peft_model(copy.deepcopy(base), config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.normal_(0, 0.1)
            elif weight.requires_grad:  # `modules_to_save` and trained biases
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=saves_embeddings)
    return model.get_base_model()
