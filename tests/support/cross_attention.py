"""Random Mllama and Idefics checkpoints with their processors, made by transformers, which is then their reference."""

import re
from io import BytesIO
from typing import NamedTuple

import torch
import transformers as hf
from PIL import Image

from tests.support.fixtures import FIXTURES
from tests.support.tiny_models import SIZES
from tests.support.vision import SQUARE, TEMPLATE, TOWER

IMAGE = "[IMAGE]"  # in the tests' prompts, for either family's placeholder
PLACEHOLDERS = {"mllama": "<|image|>", "idefics": "<image>"}
_TEXT = {key: value for key, value in SIZES.items() if key != "head_dim"} | {"num_hidden_layers": 4, "pad_token_id": 0}


class Reference(NamedTuple):
    folder: object
    model: object
    processor: object

    def spelt(self, text):
        return text.replace(IMAGE, PLACEHOLDERS[self.model.config.model_type])

    def inputs(self, text, files):
        images = [Image.open(BytesIO(file)) for file in files]
        if self.model.config.model_type == "mllama":
            given = {"images": [images] if images else None, "add_special_tokens": False, "return_tensors": "pt"}
            return dict(self.processor(text=self.spelt(text), **given))
        parts = [images.pop(0) if part == IMAGE else part for part in re.split(f"({re.escape(IMAGE)})", text) if part]
        return dict(self.processor(text=[parts], add_end_of_utterance_token=False))

    def greedy(self, text, files, count, **options):
        """The prompt's ids, and the tokens after it with their logprobs, whatever EOS is."""
        inputs, self.model.generation_config.eos_token_id = self.inputs(text, files), None
        options |= {"do_sample": False, "output_scores": True, "return_dict_in_generate": True}
        best = torch.cat(self.model.generate(**inputs, max_new_tokens=count, **options).scores).log_softmax(-1).max(-1)
        return inputs["input_ids"][0].tolist(), best.indices.tolist(), best.values.tolist()

    def logits(self, text, files):
        with torch.no_grad():
            return self.model(**self.inputs(text, files)).logits[0]


def _mllama(tokenizer, changes):
    """As published, the image token is the first id that has no logit."""
    size = len(tokenizer)
    tokenizer.add_tokens(["<|image|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("MARKER", "<|image|>")
    tower = TOWER | {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 32}
    tower["attention_heads"] = tower.pop("num_attention_heads")
    text = _TEXT | {"vocab_size": size, "cross_attention_layers": [1, 3]} | changes
    config = hf.MllamaConfig(text_config=text, vision_config=tower, image_token_index=size)
    return config, hf.MllamaProcessor(hf.MllamaImageProcessor(size=SQUARE), tokenizer, tokenizer.chat_template)


def _idefics(tokenizer, changes):
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"})
    size = len(tokenizer)
    tokenizer.add_tokens(["<fake_token_around_image>", "<image>", "<end_of_utterance>"], special_tokens=True)
    tower = dict(TOWER)
    tower["embed_dim"] = tower.pop("hidden_size")
    perceiver = {"resampler_n_latents": 5, "resampler_depth": 1, "resampler_n_heads": 2, "resampler_head_dim": 8}
    values = {key: value for key, value in _TEXT.items() if key != "num_key_value_heads"} | {
        "vocab_size": size,
        "additional_vocab_size": 3,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "cross_layer_interval": 2,
        "qk_layer_norms": True,
        "use_resampler": True,
        "perceiver_config": perceiver | {"qk_layer_norms_perceiver": True},
        "vision_config": tower,
    }
    return hf.IdeficsConfig(**values | changes), hf.IdeficsProcessor(hf.IdeficsImageProcessor(image_size=16), tokenizer)


def make_cross_model(folder, name, **changes):
    tokenizer = hf.AutoTokenizer.from_pretrained(FIXTURES / "llama3-tied")
    config, processor = {"mllama": _mllama, "idefics": _idefics}[name](tokenizer, changes)
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for key, weight in model.named_parameters():
            is_gate = key.endswith("gate") or "alpha" in key  # they start shut
            weight.normal_(float(is_gate or (key.endswith("weight") and bool((weight == 1).all()))), 0.15)
    for part in (model, tokenizer, processor.image_processor):
        part.save_pretrained(folder)
    return Reference(folder, model, processor)
