"""LightLLM's class names. Each is `TpPartModel` held to one family, so that a wrong folder is refused."""

from tgi_backends.models.tppart import TpPartModel


class LlamaTpPartModel(TpPartModel):
    accepts = ("llama",)


class MistralTpPartModel(TpPartModel):
    accepts = ("mistral",)


class Baichuan7bTpPartModel(TpPartModel):
    accepts = ("baichuan", "7b")


class Baichuan13bTpPartModel(TpPartModel):
    accepts = ("baichuan", "13b")


class Baichuan2_7bTpPartModel(TpPartModel):
    accepts = ("baichuan", "2-7b")


class Baichuan2_13bTpPartModel(TpPartModel):
    accepts = ("baichuan", "2-13b")
