"""A tiny GPT-2 whose weights make it say given texts, through the real engine and under any grammar that allows them.

The texts are cut into pieces that no prompt encodes to. One attention head counts the pieces so far, another finds the
cue, and the MLP looks up the next token from those two and the last token. It needs float32.
"""

import json
import re

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken

from tgi_backends.text.fast_encoder import BYTE_OF, byte_level_bpe

POSITIONS = 8192  # a prompt takes a token for each byte
_SPELLING = {byte: character for character, byte in BYTE_OF.items()}
_TAG = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+\|>|\[/?[A-Z_]{4,}\]")
_PIECE_LENGTH = 3
# The first dimensions of the residual stream. Two for each cue follow, then one for each token that is said.
_ONE, _FIRST, _PIECE, _RANK, _COUNT, _CUES = range(6)


def tags_in(template):
    """What looks like a special token in a chat template: <|this|> and [THIS], but not <this>."""
    return sorted(set(_TAG.findall(template)))


def make_tokenizer(folder, template, *, special=None, added=(), eos=("</s>",), pieces=()):
    """Saves a tokenizer of single bytes, and returns it. `special` defaults to `tags_in(template)`.

    `added` are whole tokens that are not special, such as Qwen's <think>. Any of `eos` ends an answer.
    """
    special = [tag for tag in (tags_in(template) if special is None else special) if tag not in added]
    names = dict.fromkeys([*(_SPELLING[byte] for byte in range(256)), *pieces])
    backend = byte_level_bpe({name: token for token, name in enumerate(names)}, [], "gpt2")
    backend.add_special_tokens(list(dict.fromkeys(["<s>", *eos, *special])))
    backend.add_tokens([AddedToken(name, normalized=False) for name in added])
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": eos[0], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(map(backend.token_to_id, eos))}))
    return backend


def make_scripted_model(folder, template, texts, *, special=None, added=(), eos=("</s>",)):
    """Saves the model in `folder`, and returns that. The keywords are those of `make_tokenizer`.

    `texts` is one text, or maps cues to texts: the model says the text of the last listed cue that its prompt holds,
    or else the first text. So {"": call, "Sunny": answer} calls a tool, and answers once a result says "Sunny".
    Special and added tokens in a text are said as those tokens, and `eos[0]` follows it.
    """
    texts = {"": texts} if isinstance(texts, str) else texts
    whole = {*(tags_in(template) if special is None else special), *added, *eos}
    scripts = [[*_cut(text, whole), eos[0]] for text in texts.values()]
    pieces = sorted({name for script in scripts for name in script} - whole - set(BYTE_OF))
    cues = list(texts)[1:]
    backend = make_tokenizer(folder, template, special=special, added=[*added, *cues], eos=eos, pieces=pieces)
    scripts, (pieces, cues) = (
        [list(map(backend.token_to_id, names)) for names in lists] for lists in (scripts, (pieces, cues))
    )
    weights = _weights(backend.get_vocab_size(), scripts, set(pieces), cues)
    width, neurons = weights["h.0.mlp.c_fc.weight"].shape
    save_file({f"transformer.{name}": one.astype("f4") for name, one in weights.items()}, folder / "model.safetensors")
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "torch_dtype": "float32", "n_layer": 1}
    config |= {"n_head": 2, "n_embd": width, "n_inner": neurons, "n_positions": POSITIONS}
    config |= {"vocab_size": backend.get_vocab_size(), "activation_function": "relu", "layer_norm_epsilon": 2.0**60}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _cut(text, whole):
    """The names of the tokens that say the text."""
    for part in re.split(f"({'|'.join(map(re.escape, sorted(whole, key=len, reverse=True)))})", text):
        if part in whole:
            yield part
            continue
        for start in range(0, len(part), _PIECE_LENGTH):
            piece = part[start : start + _PIECE_LENGTH]
            # Prompts often end in white space. Left unspelt, it is another token than theirs.
            yield piece if piece in (" ", "\n") else "".join(_SPELLING[byte] for byte in piece.encode())


def _weights(vocab_size, scripts, pieces, cues):
    is_cue, found_cue = (_CUES + half * len(scripts) + np.arange(len(scripts)) for half in (0, 1))
    said = sorted({token for script in scripts for token in script})
    dimension = {token: found_cue[-1] + 1 + place for place, token in enumerate(said)}
    head = -(-(found_cue[-1] + len(said) + 2) // 32) * 16
    width = 2 * head

    tokens, positions = np.zeros((vocab_size, width)), np.zeros((POSITIONS, width))
    tokens[:, _ONE] = tokens[:, is_cue[0]] = tokens[list(pieces), _PIECE] = positions[0, _FIRST] = 1
    tokens[said, list(dimension.values())] = 1
    for rank, token in enumerate(cues, start=1):
        tokens[token, [_RANK, is_cue[0], is_cue[rank]]] = rank, 0, 1

    # Head 0 attends evenly to the first position and the pieces, so it reads 1 / (1 + pieces). Head 1 reads the cue.
    qkv, mixed = np.zeros((width, 3, 2, head)), np.zeros((2, head, width))
    qkv[_ONE, 0, :, 0] = 40 * head**0.5
    qkv[[_FIRST, _PIECE], 1, 0, 0] = qkv[_FIRST, 2, 0, 0] = mixed[0, 0, _COUNT] = qkv[_RANK, 1, 1, 0] = 1
    qkv[is_cue, 2, 1, range(len(scripts))] = mixed[1, range(len(scripts)), found_cue] = 1

    up, down = [], []
    for cue, script in zip(found_cue, scripts, strict=True):
        count, seen = 0, set()
        for last, token in zip([None, *script], script, strict=False):
            count += last in pieces
            assert (count, last) not in seen, "a token comes twice with no piece between: lengthen the text there"
            seen.add((count, last))
            # Three ReLUs make a peak at this count. Another cue or another last token shuts them.
            gate = np.zeros(width)
            gate[_COUNT], gate[found_cue[found_cue != cue]] = -1, -4
            if last is not None:
                gate[[_ONE, dimension[last]]] = -4, 4
            above, peak, below = 1 / (count + 0.5), 1 / (count + 1), 1 / (count + 1.5)
            rise, fall = 1 / (above - peak), 1 / (peak - below)
            for knot, slope in ((above, rise), (peak, -rise - fall), (below, fall)):
                up.append(gate + knot * (np.arange(width) == _ONE))
                down.append(slope * (500 if last is None else 1000) * (np.arange(width) == dimension[token]))

    def centred(matrix):
        """The last dimension keeps the stream's mean at 0. With a huge epsilon, a norm then changes nothing."""
        matrix[:, -1] = -matrix.sum(axis=1)
        return matrix

    weights = {"wte.weight": centred(tokens), "wpe.weight": centred(positions)}
    for name, matrix in {
        "attn.c_attn": qkv.reshape(width, -1),
        "attn.c_proj": centred(mixed.reshape(width, width)),
        "mlp.c_fc": np.ascontiguousarray(np.array(up).T),
        "mlp.c_proj": centred(np.array(down)),
    }.items():
        weights |= {f"h.0.{name}.weight": matrix, f"h.0.{name}.bias": np.zeros(matrix.shape[1])}
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        weights |= {f"{name}.weight": np.full(width, 2.0**30), f"{name}.bias": np.zeros(width)}
    weights["ln_f.weight"][: min(dimension.values())] = weights["ln_f.weight"][-1] = 0  # only tokens reach the logits
    weights["ln_f.bias"][dimension[scripts[0][-1]]] = 100  # off its script, it ends as soon as it may
    return weights
