"""How byte-level tokenizers cut a text into words before they merge its bytes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    patterns: tuple[str, ...]  # each in turn cuts every piece before and after its matches
    ignore_merges: bool = False  # a word that is itself a token is not built from merges


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_THREE_DIGITS = r"\p{N}{1,3}"
# DeepSeek's first tokenizers meant Chinese, Japanese and Korean, and take in the scripts from U+0800 too.
_EAST_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek LLM lists the letters that have a case, but for these.
_UNLISTED = "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\uab68"
_UNLISTED += "\U00010570-\U000105bc\U00010d40-\U00010d8f\U00016e40-\U0001dfff"


def _words(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _words_by_case(digits: str, ending: str = "") -> str:
    """A capital after a small letter begins a new word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


SPLITS = {
    "llama3": Split((_words(_THREE_DIGITS),), ignore_merges=True),
    "dbrx": Split((_words(_THREE_DIGITS),)),
    "qwen2": Split((_words(r"\p{N}"),)),
    "tekken": Split((_words_by_case(r"\p{N}"),), ignore_merges=True),
    "gpt-4o": Split((_words_by_case(_THREE_DIGITS, _CONTRACTION + "?"),)),
    "deepseek-coder": Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}")),
    "deepseek-llm": Split(
        (
            r"[\r\n]",
            rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _EAST_ASIAN,
            r"\p{N}+",
        )
    ),
    "deepseek-v3": Split(
        (
            _THREE_DIGITS,
            "[\u3040-\u30ff\u4e00-\u9fa5]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
}
