"""How images enter a decoder."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# Who sees whom. In the first three, an image's features take the place of its tokens' embeddings.
#   "causal": as in text.  "image": an image's tokens all see each other.  "prompt": so do all tokens of the prompt.
# In the last two, the features are a memory that the text reads through cross-attention.
#   "last image": a token reads the last image before it.  "last images": and those that directly precede that one.
Mask = Literal["causal", "image", "prompt", "last image", "last images"]


@dataclass(frozen=True)
class VisionSpec:
    model_type: str  # transformers' name for the whole model, whose preprocessing and vision tower are used
    token_id: int  # stands in a prompt for one row of an image's features, or with cross-attention for a whole image
    placeholder: str  # what a chat template writes for an image. Preprocessing replaces it with the image's tokens
    marker: str = ""  # what stands for an image in a prompt that has no template, if not the placeholder alone
    # Regular expressions with their replacements, applied in turn to a prompt once its placeholders are replaced.
    rewrites: tuple[tuple[str, str], ...] = ()
    adds_special_tokens: bool = True  # false if the rewrites put BOS into a prompt with images
    mask: Mask = "causal"
    rows: int = 0  # of the features of every image. Needed only for the "image" mask and for cross-attention
    end_token: int | None = None  # with cross-attention, the prompt's tokens after it read no image until the next

    @property
    def is_memory(self) -> bool:
        return self.mask in ("last image", "last images")


class ImageFile(NamedTuple):
    """One whose header has been checked."""

    digest: bytes
    data: bytes
