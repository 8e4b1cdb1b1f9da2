"""Random vision checkpoints with their processors, made by transformers, which is then the reference for them."""

import copy
from io import BytesIO
from typing import NamedTuple

import torch
import transformers as hf
from PIL import Image

from benchmarks.pictures import picture as picture
from tests.support.families import GEMMA3, LLAMA4
from tests.support.fixtures import FIXTURES
from tests.support.tiny_models import SIZES

TEXT = SIZES | {"vocab_size": 640, "max_position_embeddings": 512}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
SQUARE = {"height": 16, "width": 16}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}assistant:"
)


class Kind(NamedTuple):
    model_type: str
    config: dict
    tokens: list[str]  # the first is the one that the features replace
    processor: object  # from a tokenizer
    marker: str = "<image>"


def _idefics3(model_type, image_processor):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    return Kind(
        model_type,
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER},
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *places],
        # SmolVLM's own processor writes the same, and needs a package for its videos.
        lambda tokenizer: hf.Idefics3Processor(getattr(hf, image_processor)(**sizes), tokenizer, image_seq_len=4),
    )


def _paligemma(decoder, **text):
    def processor(tokenizer):
        return hf.PaliGemmaProcessor(hf.SiglipImageProcessor(size=SQUARE, image_seq_length=16), tokenizer)

    text_config = TEXT | {"model_type": decoder} | text
    config = {"text_config": text_config, "vision_config": TOWER | {"vision_use_head": False}, "projection_dim": 72}
    return Kind("paligemma", config, ["<image>", "<bos>"], processor)


def _qwen(model_type, processor, tower):
    rope = {"rope_type": "default", "rope_theta": 500, "mrope_section": [1, 2, 3]}
    sizes = {"patch_size": 4, "min_pixels": 64, "max_pixels": 1600}
    return Kind(
        model_type,
        {
            "text_config": TEXT | {"rope_parameters": rope},
            "vision_config": {"depth": 2, "num_heads": 2, "patch_size": 4, **tower},
        },
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        lambda tokenizer: getattr(hf, processor)(
            hf.Qwen2VLImageProcessor(**sizes), tokenizer, hf.Qwen2VLVideoProcessor()
        ),
        "<|vision_start|><|image_pad|><|vision_end|>",
    )


_GRIDS = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
_PERCEIVER = {"resampler_n_latents": 3, "resampler_depth": 1, "resampler_n_heads": 2, "resampler_head_dim": 8}
_ADAPTER = {"intermediate_size": 64, "projector_input_dim": 20, "projector_output_dim": 20, "vision_output_dim": 20}
KINDS = {
    "idefics3": _idefics3("idefics3", "Idefics3ImageProcessor"),
    "smolvlm": _idefics3("smolvlm", "SmolVLMImageProcessor"),
    "idefics2": Kind(
        "idefics2",
        {
            "text_config": TEXT | {"model_type": "mistral"},
            "vision_config": TOWER,
            "perceiver_config": _PERCEIVER | {"num_key_value_heads": 1, "hidden_size": 72},
        },
        ["<image>", "<fake_token_around_image>", "<end_of_utterance>"],
        lambda tokenizer: hf.Idefics2Processor(
            hf.Idefics2ImageProcessor(size={"shortest_edge": 8, "longest_edge": 16}, do_image_splitting=True),
            tokenizer,
            image_seq_len=3,
        ),
    ),
    "llava_next": Kind(
        "llava_next",
        {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": TOWER, **_GRIDS},
        ["<image>"],
        lambda tokenizer: hf.LlavaNextProcessor(
            hf.LlavaNextImageProcessor(size={"shortest_edge": 16}, crop_size=SQUARE, **_GRIDS),
            tokenizer,
            patch_size=4,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
        ),
    ),
    "paligemma": _paligemma("gemma"),
    "paligemma2": _paligemma("gemma2", query_pre_attn_scalar=5, attn_logit_softcapping=2.0),
    "gemma3": Kind(
        "gemma3",
        {"text_config": TEXT | GEMMA3, "vision_config": TOWER | {"vision_use_head": False}, "mm_tokens_per_image": 16},
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        lambda tokenizer: hf.Gemma3Processor(hf.Gemma3ImageProcessor(size=SQUARE), tokenizer, image_seq_length=16),
        "<start_of_image>",
    ),
    "qwen2_vl": _qwen("qwen2_vl", "Qwen2VLProcessor", {"embed_dim": 16, "hidden_size": 72}),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl",
        "Qwen2_5_VLProcessor",
        {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 72, "window_size": 16}
        | {"fullatt_block_indexes": [1]},
    ),
    "llama4": Kind(
        "llama4",
        {"text_config": TEXT | LLAMA4, "vision_config": TOWER | _ADAPTER},
        [f"<|{name}|>" for name in ("patch", "image", "image_start", "image_end")]
        + [f"<|tile_{axis}_separator|>" for axis in "xy"],
        lambda tokenizer: hf.Llama4Processor(hf.Llama4ImageProcessor(size=SQUARE, max_patches=4), tokenizer, 4),
        "<|image|>",
    ),
}


class Reference(NamedTuple):
    folder: object
    model: object
    processor: object

    def inputs(self, text, files):
        images = [Image.open(BytesIO(file)) for file in files]
        inputs = self.processor(text=text, images=[images] if images else None, return_tensors="pt")
        return {key: value for key, value in inputs.to(torch.float32).items() if key != "labels"}

    def greedy(self, text, files, count):
        """The prompt's ids, and the tokens after it with their logprobs, whatever EOS is."""
        inputs, self.model.generation_config.eos_token_id = self.inputs(text, files), None
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        best = torch.cat(self.model.generate(**inputs, max_new_tokens=count, **options).logits).log_softmax(-1).max(-1)
        return inputs["input_ids"][0].tolist(), best.indices.tolist(), best.values.tolist()


def make_vision_model(folder, name, **changes):
    kind = KINDS[name]
    named = dict(zip(("image_token", "boi_token", "eoi_token"), kind.tokens, strict=False)) if name == "gemma3" else {}
    tokenizer = hf.AutoTokenizer.from_pretrained(FIXTURES / "llama3-tied", extra_special_tokens=named)
    tokenizer.add_tokens(kind.tokens, special_tokens=True)
    if "<bos>" in kind.tokens:
        tokenizer.bos_token = "<bos>"
    tokenizer.chat_template = TEMPLATE.replace("MARKER", kind.marker)
    tokenizer.save_pretrained(folder)
    processor = kind.processor(tokenizer)
    processor.chat_template = tokenizer.chat_template
    processor.image_processor.save_pretrained(folder)

    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind.model_type, **copy.deepcopy(kind.config | changes))
    config.image_token_id = tokenizer.convert_tokens_to_ids(kind.tokens[0])
    model = hf.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for key, weight in model.named_parameters():
            weight.normal_(float(key.endswith("weight") and bool((weight == 1).all())), 0.15)
    model.save_pretrained(folder)
    return Reference(folder, model, processor)


def saved(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
