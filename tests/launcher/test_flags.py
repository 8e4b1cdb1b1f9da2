"""Flags and variables, from the command line to what each child is given."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
from loguru import logger

from tgi_adapter.kvargs import Settings, build_kvargs
from tgi_launcher import commands
from tgi_launcher.errors import LaunchError
from tgi_launcher.flags import Flags, flag_name
from tgi_launcher.logs import configure_logs, log_level, parse_record
from tgi_launcher.parsing import build_command, parse_flags, read_router_variable
from tgi_launcher.resolve import resolve_flags

# Those of TGI v3.3.7, of earlier releases and of the LightLLM fork, each with a value that it takes there.
TGI_FLAGS = """
    model-id=org/model revision=main validation-workers=3 sharded=true num-shard=2 quantize=awq speculate=2
    dtype=bfloat16 kv-cache-dtype=fp8_e5m2 trust-remote-code max-concurrent-requests=9 max-best-of=1
    max-stop-sequences=6 max-top-n-tokens=7 max-input-tokens=10 max-input-length=10 max-total-tokens=20
    waiting-served-ratio=1.2 max-batch-prefill-tokens=30 max-batch-total-tokens=40 max-waiting-tokens=7
    max-batch-size=4 cuda-graphs=1,2 hostname=127.0.0.1 port=8080 prometheus-port=9001 shard-uds-path=/run/s
    master-addr=127.0.0.1 master-port=29501 huggingface-hub-cache=/data weights-cache-override=/weights
    disable-custom-kernels cuda-memory-fraction=0.5 rope-scaling=linear rope-factor=2.0 json-output
    otlp-endpoint=http://localhost:4317 otlp-service-name=llm cors-allow-origin=http://localhost api-key=key
    watermark-gamma=0.25 watermark-delta=1.0 ngrok ngrok-authtoken=token ngrok-edge=edge
    tokenizer-config-path=config.json disable-grammar-support max-client-batch-size=8 lora-adapters=a,b
    usage-stats=no-stack payload-limit=100 enable-prefill-logprobs graceful-termination-timeout=5
    ngrok-domain=domain ngrok-username=user ngrok-password=password enable-cuda-graphs disable-usage-stats
    disable-crash-reports mode=triton_int8kv tokenizer-name=org/other
""".split()  # noqa: SIM905


def resolve(*argv, **environ):
    return resolve_flags(parse_flags(["--model-id", "m", *argv], environ), environ)


@pytest.fixture
def messages():
    lines = []
    sink = logger.add(lambda message: lines.append(message.record["message"]))
    yield lines
    logger.remove(sink)


@pytest.mark.parametrize("entry", TGI_FLAGS)
def test_each_of_tgis_flags_is_taken_and_equals_its_variable(entry):
    flag, _, value = entry.partition("=")
    name = flag.replace("-", "_")
    parsed = parse_flags([f"--{flag}", *[value] * bool(value)], {})
    assert str(getattr(parsed, name)).lower() in (value or "true", f"['{value}']")
    assert parsed == parse_flags([f"--{entry}"], {}) == parse_flags([], {name.upper(): value or "true"})


def test_short_flags():
    assert parse_flags(["-p", "81", "-g", "3", "-e"], {}) == Flags(port=81, graceful_termination_timeout=3, env=True)


@pytest.mark.parametrize(
    ("word", "value"), [("1", True), ("Yes", True), ("ON\r", True), ("0", False), ("FALSE", False)]
)
def test_booleans_in_any_usual_spelling(word, value):
    expected = Flags(json_output=value, sharded=value)
    assert parse_flags([], {"JSON_OUTPUT": word, "SHARDED": word}) == expected
    assert parse_flags(["--sharded", word, f"--json-output={word}"], {"JSON_OUTPUT": "true"}) == expected


def test_empty_means_unset():
    assert parse_flags([], {each.name.upper(): " " for each in fields(Flags)}) == Flags()
    assert parse_flags(["--mode", "", "--num-shard=", "--revision", ""], {"MODE": "triton_int8kv"}) == Flags()


def test_a_flag_wins_over_its_variable_and_that_over_sagemakers():
    environ = {"HF_MODEL_ID": "a", "SM_NUM_GPUS": "4", "NUM_SHARD": "2", "PORT": "80", "ENV": "prod", "VERSION": "1"}
    assert parse_flags(["--port", "81"], environ) == Flags(model_id="a", num_shard=2, port=81)


@pytest.mark.parametrize("variable", ["MAX_BEST_OF", "SM_NUM_GPUS"])
def test_an_unparsable_variable_is_named(capsys, variable):
    with pytest.raises(SystemExit, match="2"):
        parse_flags([], {variable: "many"})
    assert f"from {variable}" in capsys.readouterr().err


@pytest.mark.parametrize("following", ["--json-output", "--port=81", "-e"])
def test_a_flag_is_never_taken_for_a_missing_value(capsys, following):
    with pytest.raises(SystemExit, match="2"):
        parse_flags(["--api-key", following], {})
    assert "--api-key needs a value" in capsys.readouterr().err
    assert parse_flags(["--api-key", "--k3y"], {}).api_key == "--k3y"


def test_origins_are_read_as_browsers_send_them():
    written = "https://A.example/,http://b.example:81"
    for flags in (resolve("--cors-allow-origin", written), resolve(CORS_ALLOW_ORIGIN=written)):
        assert flags.cors_allow_origin == ["https://a.example", "http://b.example:81"]


@pytest.mark.parametrize(
    ("argv", "environ", "count"),
    [
        ([], {}, 1),
        ([], {"CUDA_VISIBLE_DEVICES": "0,1,3", "NVIDIA_VISIBLE_DEVICES": "0"}, 3),
        ([], {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "0,1"}, 1),
        (["--sharded", "true"], {"NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, 2),
        (["--sharded", "false"], {"CUDA_VISIBLE_DEVICES": "0,1"}, 1),
        (["--sharded", "false", "--num-shard", "2"], {}, 2),
        (["--kernels", "cpu"], {"CUDA_VISIBLE_DEVICES": "0,1"}, 1),
        (["--nnodes", "3"], {"CUDA_VISIBLE_DEVICES": "0,1"}, 6),
    ],
)
def test_shards_are_counted_as_tgi_counts_them(argv, environ, count):
    assert resolve(*argv, **environ).num_shard == count


def test_all_gpus_are_counted_by_nvidia_smi(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho H100; echo H100\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert resolve(NVIDIA_VISIBLE_DEVICES="all").num_shard == 2


@pytest.mark.parametrize(
    ("name", "address"), [("3f2a9c1b7d04", "0.0.0.0"), ("localhost", "127.0.0.1"), ("[::1]", "::1")]
)
def test_hostname(name, address):
    assert resolve(HOSTNAME=name).hostname == address


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--nnodes 2 --node-rank 2", "--node-rank .* below --nnodes"),
        ("--nnodes 2 --num-shard 3", "multiple of --nnodes"),
        ("--ngrok", "--ngrok .* agent"),
        ("--sharded true", "two shards or more"),
        ("--sharded perhaps", "--sharded .* true or false"),
        ("--max-input-tokens 5 --max-input-length 6", "one limit"),
        ("--max-input-length 8 --max-total-tokens 8", "--max-input-length .* less than --max-total-tokens"),
        ("--max-total-tokens 9 --max-batch-total-tokens 8", "at most --max-batch-total-tokens"),
        ("--tokenizer-config-path /absent.json", "no file /absent.json"),
        ("--usage-stats loud", "on, off or no-stack"),
    ],
)
def test_refusals_name_the_flag(argv, message):
    with pytest.raises(LaunchError, match=message):
        resolve(*argv.split())


def test_harmless_flags_say_so_once(messages):
    resolve("--enable-cuda-graphs", "--ngrok-edge", "e")
    assert [line.split()[0] for line in messages] == ["--enable-cuda-graphs", "--ngrok-edge"]


def test_flags_that_others_make_idle_say_so(messages, tmp_path):
    given = ["--revision", "v2", "--master-port", "29500", "--otlp-service-name", "llm"]
    resolve(*given, "--num-shard", "2", "--otlp-endpoint", "http://127.0.0.1:4317")
    assert messages == []
    resolve(*given, "--model-id", str(tmp_path))
    assert [line.split()[0] for line in messages] == given[::2]


def test_model_flags_become_kvargs_and_overridden_variables_do_not():
    environ = {"MODE": "nonsense", "DTYPE": "float16", "PREFIX_CACHING": "0"}
    argv = "--mode= --dtype float32 --max-total-tokens 64 --max-batch-total-tokens 99 --max-batch-prefill-tokens 7"
    argv += " --max-batch-size 3 --speculate 2 --kv-cache-dtype fp8_e5m2 --cuda-graphs 0 --cuda-memory-fraction 0.5"
    argv += " --rope-scaling dynamic --rope-factor 2 --watermark-gamma 0.3 --watermark-delta 0 --disable-custom-kernels"
    child = commands.server_environment(resolve(*argv.split(), **environ), environ)
    assert build_kvargs(Path("m"), Settings({}, child)) == {
        "tp_rank": 0,
        "world_size": 1,
        "weight_dir": "m",
        "load_way": "HF",
        "master_addr": "localhost",
        "nnodes": 1,
        "mode": [],
        "data_type": "float32",
        "max_seq_length": 64,
        "max_total_token_num": 99,
        "max_step_tokens": 7,
        "max_req_num": 3,
        "speculate": 2,
        "kv_cache_dtype": "fp8_e5m2",
        "cuda_graphs": [],
        "mem_fraction": 0.5,
        "rope_scaling": "dynamic",
        "rope_factor": 2.0,
        "watermark_gamma": 0.3,
        "watermark_delta": 0.0,
        "kernels": "reference",
        "prefix_caching": False,
    }


def test_quantisation_adapters_and_remote_code_reach_the_shards_as_variables():
    flags = resolve("--quantize", "eetq", "--lora-adapters", "a,b=/b", "--trust-remote-code")
    expected = {"QUANTIZE": "eetq", "LORA_ADAPTERS": "a,b=/b", "TRUST_REMOTE_CODE": "True"}
    assert commands.server_environment(flags, {}).items() >= expected.items()
    assert not commands.server_environment(resolve("--trust-remote-code=no"), expected).keys() & expected


def test_the_key_reaches_only_the_router_and_not_as_an_argument():
    environ = {"API_KEY": "s3cret"}
    flags = resolve(**environ)
    assert commands.router_environment(flags, environ)["API_KEY"] == "s3cret"
    others = commands.router_command(flags, Path("m"), Path("s"), environ), commands.server_environment(flags, environ)
    assert "s3cret" not in repr((flags, others))


@pytest.mark.parametrize("json_output", [False, True])
def test_secrets_are_taken_out_of_the_log(capfd, json_output):
    configure_logs(Flags(api_key='k"e.y', json_output=json_output), {"HF_API_TOKEN": "hf_abc\r"})
    logger.info("{}", 'Bearer k"e.y, token=hf_abc at http://user:pass@host/ <red>{0}')
    logger.remove()
    assert "Bearer ***, token=*** at http://***@host/ <red>{0}" in capfd.readouterr().out


@pytest.mark.parametrize(("text", "level"), [("", "INFO"), ("warn", "WARNING"), ("x=trace, debug", "DEBUG")])
def test_log_level_in_rusts_spelling(text, level):
    assert log_level({"LOG_LEVEL": text}) == level


@pytest.mark.parametrize(
    "line", ["[Gloo] connected", "3", "[]", '{"record": 1}', '{"level": "LOUD"}', '{"problems": []}']
)
def test_other_lines_are_not_records(line):
    assert parse_record(line) is None


def test_the_manual_has_every_flag_with_its_default_and_help():
    text = (Path(__file__).parents[2] / "docs/flags.md").read_text()
    documented = re.findall(r"^\| `(--[a-z-]+)` \| (.*?) ?\| (.*) \|$", text, re.MULTILINE)
    defaults = {each.name: f"`{each.default}`" if each.default else "" for each in fields(Flags)}
    assert documented == [(flag_name(each.name), defaults[each.name], each.help) for each in build_command().params]


@pytest.mark.parametrize(
    ("argv", "environ", "port"),
    [([], {"PORT": "80"}, 8080), ([], {"SAGEMAKER_BIND_TO_PORT": "9001"}, 9001), (["-p", "81"], {}, 81)],
)
def test_serve_listens_where_sagemaker_asks(argv, environ, port):
    assert parse_flags(["serve", *argv], environ | {"HF_MODEL_ID": "m"}) == Flags(model_id="m", port=port)


def test_only_another_programs_router_variable_is_dropped():
    for value in ("", "None", "/opt/missing", "./router", "text-generation-router", "sh"):
        assert read_router_variable(value) == (value, None)
    for value in ("openrouter", "http://gateway:4000"):
        assert read_router_variable(value) == ("", f"ROUTER={value!r} names no program, and is ignored.")
