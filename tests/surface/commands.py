"""The commands: their help, the flags that it hides, the variables that they read, and the JSON of `check`."""

import gc
import importlib
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.surface.observe import json_fields

LAUNCHER, SERVER = "text-generation-launcher", "text-generation-server"
MODEL = "tests/fixtures/llama3-tied"
FLAG = r"(?<![\w-])--?[A-Za-z][\w-]*"
# Forms that no help shows. Each line lacks a model, so it ends with 1 once parsed, and with 2 if it cannot be.
UNLISTED = [
    f"{LAUNCHER} --sharded false --json-output=true --mode '' --quantize=",
    f"{LAUNCHER} --ngrok-authtoken x --ngrok-edge x --ngrok-domain x --ngrok-username x --ngrok-password x",
    f"{LAUNCHER} --enable-cuda-graphs --disable-usage-stats --disable-crash-reports",
    f"{SERVER} serve ./absent --sharded --otlp-endpoint x --otlp-service-name x",
    f"{SERVER} download-weights ./absent --extension .safetensors --auto-convert --trust-remote-code --merge-lora",
    f"{SERVER} download-weights ./absent --no-auto-convert --no-trust-remote-code --no-merge-lora",
    f"{SERVER} check ./absent --sharded true",
]
# The launcher looks at these only once it has a model. Each run costs a second, so harmless ones ride along.
LATE_VARIABLES = [
    f"MODEL_ID={MODEL} QUANTIZE=awq REVISION=x HOSTNAME=nonsense OTLP_ENDPOINT=http://127.0.0.1:1",
    f"HF_MODEL_ID={MODEL} HF_MODEL_QUANTIZE=awq HF_MODEL_REVISION=x",
    *(f"MODEL_ID={MODEL} {name}=nonsense" for name in ("MODE", "KV_CACHE_DTYPE", "ROPE_SCALING", "LORA_ADAPTERS")),
    f"MODEL_ID={MODEL} TOKENIZER_CONFIG_PATH=./absent",
    f"MODEL_ID={MODEL} WEIGHTS_CACHE_OVERRIDE=./absent",
    f"MODEL_ID={MODEL} USAGE_STATS=nonsense",
]
OTHER_NAMES = {
    "HF_MODEL_ID": "--model-id",
    "HF_MODEL_REVISION": "--revision",
    "HF_MODEL_QUANTIZE": "--quantize",
    "HF_MODEL_TRUST_REMOTE_CODE": "--trust-remote-code",
    "SM_NUM_GPUS": "--num-shard",
}
# Given to `check` as variables, and as flags.
SHARD_SETTINGS = """
    CUDA_GRAPHS=1,2 CUDA_MEMORY_FRACTION=0.5 DTYPE=float32 KERNELS=reference KV_CACHE_DTYPE=fp8_e5m2 NNODES=2
    MASTER_ADDR=127.0.0.1 MASTER_PORT=1234 MAX_BATCH_PREFILL_TOKENS=64 MAX_BATCH_SIZE=3 MAX_BATCH_TOTAL_TOKENS=4096
    MAX_TOTAL_TOKENS=100 MODE=triton_flashdecoding NUM_SHARD=2 PREFIX_CACHING=0 QUANTIZE=eetq ROPE_FACTOR=2
    ROPE_SCALING=dynamic SPECULATE=2 TRUST_REMOTE_CODE=true WATERMARK_DELTA=3 WATERMARK_GAMMA=0.25
"""
SYNONYMS = "DISABLE_CUSTOM_KERNELS=true USE_PREFIX_CACHING=0"


def facts(tree):
    for program in (LAUNCHER, SERVER):
        runpy.run_path(script(program))  # imports it, without running it
    first_column = "".join(re.findall(r"^\|[^|]*", (tree / "docs/flags.md").read_text(), re.MULTILINE))
    listed = re.findall(r"`(--[a-z-]+|[A-Z_]+)`", first_column)
    yield from (f"docs/flags.md lists {name}" for name in listed)
    yield from help_facts()
    yield from launcher_variables([name for name in listed if name.startswith("--")])
    yield from check_facts()

    importlib.import_module("tgi_backends.models")  # or each `serve` would import torch anew
    for line in UNLISTED:
        yield f"{line} exits with {run(line)[0]}"
    for name in ("RANK", "WORLD_SIZE"):
        if mentions(run(f"{name}=nonsense {SERVER} serve ./absent")[1], name):
            yield f"{SERVER} serve reads {name}"


def script(program):
    return str(Path(sys.executable).with_name(program))


def run(line):
    """A shell's `NAME=value program arguments`, in a fork, which saves the imports. Gives the status and the output."""
    words = shlex.split(line)
    start = next(index for index, word in enumerate(words) if "=" not in word)
    gc.freeze()  # or each exit would spend its time collecting the modules
    with tempfile.TemporaryFile("w+") as output:
        if not (child := os.fork()):
            signal.alarm(120)
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            os.environ.update(word.split("=", 1) for word in words[:start])
            sys.argv = [script(words[start]), *words[start + 1 :]]
            runpy.run_path(sys.argv[0], run_name="__main__")
            sys.exit()  # not `os._exit`: the log is flushed by an exit handler
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return status, output.read()


def flag_of(variable):
    return OTHER_NAMES.get(variable, "--" + variable.lower().replace("_", "-"))


def mentions(output, variable):
    return bool(re.search(rf"(?<![\w-])({variable}|{flag_of(variable)})(?![\w-])", output))


def help_facts():
    overview = run(f"{SERVER} --help")[1]
    subcommands = re.findall(r"^  ([a-z][\w-]*)", overview.partition("Commands:")[2], re.MULTILINE)
    helps = {name: run(f"{name} --help")[1] for name in (LAUNCHER, *(f"{SERVER} {each}" for each in subcommands))}
    helps["python -m tgi_router"] = subprocess.check_output([sys.executable, "-m", "tgi_router", "--help"], text=True)
    for command, text in helps.items():
        for entry in re.split(r"\n(?= {1,6}-)", text)[1:]:
            heading = re.split(r"\s{2,}", entry.strip())[0]
            names = re.findall(FLAG, heading)
            flag = next((name for name in names if name.startswith("--")), names[0])
            yield f"{command} {flag}" + (" VALUE" if re.sub(rf"{FLAG}|[ ,/]", "", heading) else "")
            yield from (f"{command} {flag} has the form {name}" for name in names if name != flag)
            unwrapped = re.sub(r"\s+", " ", re.sub(r"-\n\s+", "-", entry))
            if default := re.search(r"default: (?!None|no-)([^\s;\])]+)", unwrapped):
                yield f"{command} {flag} defaults to " + re.sub(r"^(\d+)\.0$", r"\1", default[1])


def launcher_variables(flags):
    """No help names them. One counts as read if a bad or idle value makes the launcher speak of it or its flag."""
    without_any = run(LAUNCHER)[1]
    for name in {*(flag[2:].upper().replace("-", "_") for flag in flags), *OTHER_NAMES}:
        if not mentions(without_any, name) and mentions(run(f"{name}=nonsense {LAUNCHER}")[1], name):
            yield f"{LAUNCHER} reads {name}"
    for settings in LATE_VARIABLES:
        # No prompt can be that long, so nothing is served even if the variable is ignored.
        output = run(f"{settings} ROUTER=none {LAUNCHER} --max-input-tokens 4000000")[1]
        model, *names = re.findall(r"(\w+)=", settings)
        if read := [name for name in names if mentions(output, name)]:
            yield from (f"{LAUNCHER} reads {name}" for name in (model, *read))


def check_facts():
    def report(settings="", flags=""):
        output = run(f"{settings} {SERVER} check {MODEL} --json {flags}")[1]
        return json.loads(next((line for line in output.splitlines() if line.startswith("{")), "{}"))

    plain = report()
    yield from (f"{SERVER} check --json {field}" for field in json_fields(plain))
    pairs = [setting.split("=") for setting in SHARD_SETTINGS.split()]
    flags = " ".join(flag_of(name) if value == "true" else f"{flag_of(name)} {value}" for name, value in pairs)
    sources = {"a flag": report(flags=flags), "a variable": report(SHARD_SETTINGS), "a synonym": report(SYNONYMS)}
    for source, changed in sources.items():
        for key, value in changed.get("kvargs", {}).items():
            if value != plain["kvargs"][key]:
                yield f"{SERVER} check takes kvargs.{key} = {json.dumps(value)} from {source}"
