"""Which of a folder's or a repository's files hold the weights."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import is_present, read_json, some_of, stays_inside

INDEX = ".index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
OWN_ADAPTER = "lightshard-adapter"  # in a model's folder, a link to the adapter that was given as the model
OWN_SPECULATOR = "lightshard-speculator"  # the same for a speculator
PREPROCESSOR = "preprocessor_config.json"
_MEDUSA_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<count>\d+)(?P<suffix>\.\w+)", re.DOTALL)
_NOT_WEIGHTS = re.compile(
    r"^(\.|adapter_|consolidated|value_head)|training_args|arguments|optimizer|scheduler|rng_state|openvino"
)


def list_folder(folder: Path) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except OSError as error:
        raise LoadError(f"{folder} cannot be listed: {error.strerror}. Check --model-id and its permissions.") from None


def weight_entries(names: Collection[str]) -> list[str]:
    """The `.index.json` that lists the weight files, or else the files themselves. Safetensors are preferred."""
    for usual in _USUAL_NAMES:
        if usual in names:
            return [usual]
        suffix = PurePosixPath(usual).suffix
        loose = _loose_files(names, suffix)
        # An index whose files were never downloaded must not hide the `.bin` files that were.
        if usual + INDEX in names and (loose or not any(name.endswith(".bin") for name in names)):
            return [usual + INDEX]
        if loose:
            return sorted({part for name in loose for part in all_parts(name)})
    return [usual + INDEX for usual in _USUAL_NAMES if usual + INDEX in names][:1]


def _loose_files(names: Collection[str], suffix: str) -> list[str]:
    return [name for name in names if name.endswith(suffix) and "/" not in name and not _NOT_WEIGHTS.search(name)]


def indexed_files(index: Path, names: Collection[str]) -> list[str]:
    """The files that an index lists, unless it is left over from an earlier save. `names` are the files beside it."""
    listed = sorted(set(read_weight_map(index).values()))
    there = set(names)
    if all(name in there or "/" in name for name in listed):
        return listed
    others = [name for name in _loose_files(names, Path(index.name.removesuffix(INDEX)).suffix) if name not in listed]
    whole = [name for name in others if _PART.fullmatch(name) and there.issuperset(all_parts(name))]
    if not whole and there.isdisjoint(listed):
        whole = [part for name in others for part in all_parts(name)]
    return sorted(set(whole)) or listed


def read_weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise LoadError(f"{index} has no weight_map. Download it again, or delete it to load every weights file.")
    for tensor, name in weight_map.items():
        if not stays_inside(name):
            raise LoadError(f"{index} puts {tensor} in {name!r}, which is not a file in its folder. Correct the index.")
    return weight_map


def weight_files(folder: Path) -> list[Path]:
    """The safetensors or `.bin` files that the folder should have, whether or not each is there."""
    there = list_folder(folder)
    names = weight_entries(there)
    if names and names[0].endswith(INDEX):
        names = indexed_files(folder / names[0], there)
    return [folder / name for name in names]


def present_weight_files(folder: Path) -> list[Path]:
    return list(filter(is_present, weight_files(folder)))


def all_parts(name: str) -> list[str]:
    """Every part of a file that is named like `model-00001-of-00003.gguf`."""
    part = _PART.fullmatch(name)
    if not part or not 0 < int(part["number"]) <= int(part["count"]) < 10_000:
        return [name]
    stem, width, count, suffix = part["stem"], len(part["number"]), part["count"], part["suffix"]
    return [f"{stem}-{number:0{width}}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def is_adapter(path: Path) -> bool:
    """A folder that also has a whole model counts as that model."""
    names = list_folder(path) if path.is_dir() else []
    return ADAPTER_CONFIG in names and not ("config.json" in names and weight_entries(names))


def speculator_kind(path: Path) -> str:
    """Which speculator a folder's config describes. Empty for anything else."""
    try:
        config = read_json(path / "config.json")
    except LoadError:  # reported when it is read as a model's
        return ""
    # A whole model may keep this key from its training.
    if "medusa_num_heads" in config and ("base_model_name_or_path" in config or "model_type" not in config):
        return "medusa"
    is_eagle = {"draft_vocab_size", "speculators_model_type"} & config.keys()
    if is_eagle or "eagle3" in str(config.get("architectures")).lower():
        return "eagle"
    return "mlp" if config.get("model_type") == "mlp_speculator" else ""


def medusa_files(names: Collection[str]) -> list[str]:
    return [name for name in _MEDUSA_FILES if name in names][:1]


def speculator_files(folder: Path) -> list[Path]:
    return [folder / name for name in medusa_files(list_folder(folder))] or weight_files(folder)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def choose_gguf(names: Collection[str], quantisation: str | None, model_id: str) -> list[str]:
    """The parts of the GGUF model whose name ends in `quantisation`, or of the only one. Empty if there is none."""
    models = sorted(
        {
            all_parts(name)[0]
            for name in names
            if is_gguf(name) and not re.search(r"^\.|mmproj|imatrix\.gguf", PurePosixPath(name).name.lower())
        }
    )
    chosen = models
    if quantisation:
        ending = re.compile(rf"(^|[-._/]){re.escape(quantisation)}(-\d+-of-\d+)?(\.gguf)?$", re.IGNORECASE)
        chosen = [name for name in models if ending.search(name)]
    if len(chosen) == 1:
        return all_parts(chosen[0])
    if not models:
        return []
    problem = f"has no GGUF file for {quantisation}" if not chosen else "holds several GGUF models"
    raise LoadError(
        f"{model_id} {problem}. Give --model-id {model_id}:CHOICE, where CHOICE is the quantisation "
        f"or the whole name of one of: {some_of(chosen or models, 30)}."
    )


def find_gguf(path: Path) -> Path | None:
    """The first part of the GGUF model at `path`, or None for a folder of safetensors or `.bin` files."""
    if not is_present(path):
        raise LoadError(f"{path} does not exist. Set --model-id to a model's folder, a GGUF file or a Hub repository.")
    if not path.is_dir():
        if path.suffix in (".safetensors", ".bin", ".json"):
            raise LoadError(f"{path} is one file of a model. Set --model-id to its folder, {path.parent}.")
        return path.with_name(all_parts(path.name)[0])
    names = list_folder(path)
    if "config.json" in names and weight_entries(names):
        return None
    parts = choose_gguf(names, None, str(path))
    return path / parts[0] if parts else None
