"""A GGUF file of mixed block types, cut inside its blocks, against transformers on the dequantised weights."""

import gguf
import httpx
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.backends.checkpoints.gguf_files import read_fixture, write_gguf
from tests.backends.ops.cpu.inputs import block_weight
from tests.support.adapters import make_adapter
from tests.support.server import Server

# Two and three shards both cut the output projection inside a block of 256, and three also cut the MLP.
HIDDEN, INNER, HEADS, KV_HEADS, HEAD_SIZE = 768, 512, 12, 4, 64
# Name in the file: name in transformers, rows, columns, and each layer's type.
MATRICES = {
    "attn_q": ("self_attn.q_proj", HIDDEN, HIDDEN, ("Q4_K", "Q5_K")),
    "attn_k": ("self_attn.k_proj", KV_HEADS * HEAD_SIZE, HIDDEN, ("Q4_K", "Q8_0")),
    "attn_v": ("self_attn.v_proj", KV_HEADS * HEAD_SIZE, HIDDEN, ("Q6_K", "Q4_1")),
    "attn_output": ("self_attn.o_proj", HIDDEN, HIDDEN, ("Q4_K", "Q5_0")),
    "ffn_gate": ("mlp.gate_proj", INNER, HIDDEN, ("Q4_K", "Q5_1")),
    "ffn_up": ("mlp.up_proj", INNER, HIDDEN, ("Q4_K", "Q5_K")),
    "ffn_down": ("mlp.down_proj", HIDDEN, INNER, ("Q6_K", "Q4_0")),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The file, and transformers' model of the same weights."""
    torch.manual_seed(0)
    metadata, _ = read_fixture()
    vocab_size, tensors, state = len(metadata["tokenizer.ggml.tokens"]), {}, {}

    def add_matrix(stored, name, rows, columns, kind):
        blocks, kind = block_weight(rows, columns, kind).read(0, rows).numpy(), gguf.GGMLQuantizationType[kind]
        tensors[f"{stored}.weight"] = (blocks, kind)
        values = torch.from_numpy(gguf.dequantize(blocks, kind))
        if name.endswith(("q_proj", "k_proj")):
            values = values.view(-1, HEAD_SIZE // 2, 2, columns).transpose(1, 2).reshape(rows, columns)
        state[f"model.{name}.weight"] = values

    def add_norm(stored, name):
        state[f"model.{name}.weight"] = values = 0.4 + 0.1 * torch.randn(HIDDEN)
        tensors[f"{stored}.weight"] = (values.numpy(), gguf.GGMLQuantizationType.F32)

    add_matrix("token_embd", "embed_tokens", vocab_size, HIDDEN, "Q6_K")
    add_norm("output_norm", "norm")
    for layer in range(2):
        add_norm(f"blk.{layer}.attn_norm", f"layers.{layer}.input_layernorm")
        add_norm(f"blk.{layer}.ffn_norm", f"layers.{layer}.post_attention_layernorm")
        for stored, (name, rows, columns, kinds) in MATRICES.items():
            add_matrix(f"blk.{layer}.{stored}", f"layers.{layer}.{name}", rows, columns, kinds[layer])

    metadata = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")} | {
        "llama.block_count": 2,
        "llama.context_length": 256,
        "llama.embedding_length": HIDDEN,
        "llama.feed_forward_length": INNER,
        "llama.attention.head_count": HEADS,
        "llama.attention.head_count_kv": KV_HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
    }
    sizes = {"vocab_size": vocab_size, "hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": 2}
    reference = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS)).eval()
    reference.load_state_dict(state | {"lm_head.weight": state["model.embed_tokens.weight"]})
    return write_gguf(tmp_path_factory.mktemp("mixed") / "mixed.gguf", metadata, tensors), reference


# Unless float32 is asked for, the kernels round activations to 8 bits.
@pytest.mark.parametrize(
    ("shards", "dtype", "tolerance"), [(2, "float16", 0.1), pytest.param(3, "float32", 2e-3, marks=pytest.mark.slow)]
)
def test_shards_that_cut_blocks_match_transformers_and_peft(model, tmp_path, shards, dtype, tolerance):
    path, reference = model
    adapted = make_adapter(reference, tmp_path, lora_alpha=1, target_modules=r".*(_proj|lm_head)")
    flags = ("--num-shard", shards, "--dtype", dtype, "--max-batch-total-tokens", 512)
    with Server(path, *flags, "--lora-adapters", f"a={tmp_path}") as server:
        assert_scores_like(reference, server, None, tolerance)
        assert_scores_like(adapted, server, "a", tolerance)


def assert_scores_like(reference, server, adapter_id, tolerance):
    parameters = {"max_new_tokens": 6, "details": True, "decoder_input_details": True, "ignore_eos": True}
    body = {"inputs": "The quick brown fox jumps over the lazy dog.", "parameters": parameters}
    parameters["adapter_id"] = adapter_id
    details = httpx.post(f"{server.url}/generate", json=body, timeout=120, trust_env=False).json()["details"]
    tokens = details["prefill"] + details["tokens"]
    fed = torch.tensor([token["id"] for token in tokens])
    expected = reference(fed[None, :-1]).logits[0].log_softmax(-1).gather(1, fed[1:, None])[:, 0]
    assert expected.std() > 1
    assert [token["logprob"] for token in tokens[1:]] == pytest.approx(expected.tolist(), abs=tolerance)
