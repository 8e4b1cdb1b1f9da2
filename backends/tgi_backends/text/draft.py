"""Whether a draft model's token ids mean what the served model's do."""

from tgi_backends.checkpoints.draft import about_the_draft
from tgi_backends.common.errors import LoadError
from tgi_backends.text.tokenizer import load_tokenizer


def require_same_tokens(model: str, draft: str) -> None:
    """Special tokens may differ, and either may have more at the end, as a family's base and chat models often do."""
    served = load_tokenizer(model)
    with about_the_draft():
        own = load_tokenizer(draft)
        special = served.special_ids | own.special_ids
        for token in range(min(served.vocab_size, own.vocab_size)):
            if token not in special and served.token_bytes(token) != own.token_bytes(token):
                raise LoadError(
                    f"{draft} has another tokenizer: its token {token} is {own.token_text(token)!r}, and the served "
                    f"model's is {served.token_text(token)!r}. Set --draft-model to a small model of the same family."
                )
