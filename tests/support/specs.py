from tgi_backends.architectures.registry import describe
from tgi_backends.common.settings import Settings

SIZES = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336}
LLAMA_8B = describe(Settings({"model_type": "llama", "num_hidden_layers": 32, "vocab_size": 128256, **SIZES}, "8B"))
