"""Flags and variables, from the command line to what each child is given."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from loguru import logger

from tgi_backends.common.errors import LoadError
from tgi_backends.options.command_line import Given, parse_flags
from tgi_backends.options.kvargs import Kvargs, kvargs_of
from tgi_backends.options.manual import with_current_table
from tgi_backends.options.option import Program, UsageError
from tgi_backends.options.schema import OPTIONS, Options
from tgi_launcher import commands
from tgi_launcher.command_line import parse_command_line
from tgi_launcher.logs import configure_logs, log_level, parse_record
from tgi_launcher.resolve import resolve_options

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


def parse(argv, environ):
    return parse_command_line(argv, environ).read()


def resolve(*argv, **environ):
    return resolve_options(parse(["--model-id", "m", *argv], environ), environ)


def handed_over(program, options, environ):
    """The options as a child of the launcher reads them."""
    if program is Program.ROUTER:
        command = commands.router_command(options, Path("m"), Path("s"), environ)
    else:
        command = commands.server_command(program, options, environ)
    first = next(index for index, word in enumerate(command) if word.startswith("--"))
    flags = parse_flags(program, "child", "", command[first:])
    return Given(program, flags, commands.environment(program, options, environ)).read()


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
    parsed = parse([f"--{flag}", *[value] * bool(value)], {})
    assert OPTIONS[name].kind.write(getattr(parsed, name)).lower() == (value or "true")
    assert parsed == parse([f"--{entry}"], {}) == parse([], {name.upper(): value or "true"})


@pytest.mark.parametrize("line", ["-p 81 -g 3 -e -V", "-Vep 81 -g3", "-eVg3 -p81", "--version -ep81 -g 3"])
def test_short_flags_alone_and_clustered(line):
    assert parse(line.split(), {}) == Options(port=81, graceful_termination_timeout=3, env=True, version=True)


@pytest.mark.parametrize(
    ("word", "value"), [("1", True), ("Yes", True), ("ON\r", True), ("0", False), ("FALSE", False)]
)
def test_booleans_in_any_usual_spelling(word, value):
    expected = Options(json_output=value, sharded=value)
    assert parse([], {"JSON_OUTPUT": word, "SHARDED": word}) == expected
    assert parse(["--sharded", word, f"--json-output={word}"], {"JSON_OUTPUT": "true"}) == expected


def test_empty_means_unset():
    assert parse([], {name.upper(): " " for name in OPTIONS}) == Options()
    assert parse(["--mode", "", "--num-shard=", "--revision", ""], {"MODE": "triton_int8kv"}) == Options()


def test_a_flag_wins_over_its_variable_and_that_over_sagemakers():
    environ = {"HF_MODEL_ID": "a", "SM_NUM_GPUS": "4", "NUM_SHARD": "2", "PORT": "80", "ENV": "prod", "VERSION": "1"}
    assert parse(["--port", "81"], environ) == Options(model_id="a", num_shard=2, port=81)


@pytest.mark.parametrize("variable", ["MAX_BEST_OF", "SM_NUM_GPUS"])
def test_an_unparsable_variable_is_named(variable):
    with pytest.raises(UsageError, match=f"from {variable}"):
        parse([], {variable: "many"})


@pytest.mark.parametrize("following", ["--json-output", "--port=81", "-e"])
def test_a_flag_is_never_taken_for_a_missing_value(following):
    with pytest.raises(UsageError, match="--api-key needs a value"):
        parse(["--api-key", following], {})
    assert parse(["--api-key", "--k3y"], {}).api_key == "--k3y"


@pytest.mark.parametrize(("argv", "status"), [("--help", 0), ("--port 70000", 2), ("--typo", 2), ("--dtype int3", 1)])
def test_help_and_bad_flags_are_answered_without_torch(argv, status):
    command = [sys.executable, "-X", "importtime", "-m", "tgi_launcher", "--json-output", *argv.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, bool(re.search(r"\| +torch$", result.stderr, re.MULTILINE))) == (status, False)
    assert result.stdout.startswith(["Usage", '{"timestamp"', ""][status])


def test_origins_are_read_as_browsers_send_them():
    written = "https://A.example/,http://b.example:81"
    for flags in (resolve("--cors-allow-origin", written), resolve(CORS_ALLOW_ORIGIN=written)):
        assert flags.cors_allow_origin == ("https://a.example", "http://b.example:81")


def test_image_hosts_are_read_as_urls_spell_them():
    flags = resolve("--image-host", " Files.LAN:9000, https://minio/bucket", "--image-host", "::1 [::2]:81")
    assert flags.image_host == ("files.lan:9000", "minio", "[::1]", "[::2]:81")
    assert handed_over(Program.ROUTER, flags, {}).image_host == flags.image_host
    assert resolve(MAX_IMAGE_FETCH_SIZE="1073741824").max_image_fetch_size == 2**30
    with pytest.raises(LoadError, match="--image-host must be hosts"):
        resolve("--image-host", "*.lan")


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
        ("--mode triton_int8kv --kv-cache-dtype fp8_e5m2", "int8 KV cache"),
        ("--usage-stats loud", "on, off or no-stack"),
    ],
)
def test_refusals_name_the_flag(argv, message):
    with pytest.raises(LoadError, match=message):
        resolve(*argv.split())


def test_harmless_flags_say_so_once(messages):
    resolve("--enable-cuda-graphs", "--ngrok-edge", "e")
    assert [line.split()[0] for line in messages] == ["--ngrok-edge", "--enable-cuda-graphs"]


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
    argv += " --quantize eetq --trust-remote-code"
    child = handed_over(Program.SERVE, resolve(*argv.split(), **environ), environ)
    assert Kvargs.parse(kvargs_of(child) | {"weight_dir": "m"}) == Kvargs(
        "m",
        data_type="float32",
        max_seq_length=64,
        max_total_token_num=99,
        max_step_tokens=7,
        max_req_num=3,
        speculate=2,
        kv_cache_dtype="fp8_e5m2",
        cuda_graphs=(),
        mem_fraction=0.5,
        rope_scaling="dynamic",
        rope_factor=2.0,
        watermark_gamma=0.3,
        watermark_delta=0.0,
        kernels="reference",
        prefix_caching=False,
        quantize="eetq",
        trust_remote_code=True,
    )
    variables = {"TRUST_REMOTE_CODE": "1", "HF_MODEL_QUANTIZE": "eetq"}
    child = handed_over(Program.SERVE, resolve("--trust-remote-code=no", "--quantize=", **variables), variables)
    assert (child.trust_remote_code, child.quantize) == (False, None)


@pytest.mark.parametrize("program", [Program.SERVE, Program.CHECK, Program.DOWNLOAD, Program.EXPORT, Program.ROUTER])
def test_a_child_reads_back_each_option_that_it_takes(program):
    options = parse([f"--{entry}" for entry in TGI_FLAGS] + ["--cors-allow-origin=http://b"], {})
    taken = [name for name, each in OPTIONS.items() if program in each.takers.flag | each.takers.variable]
    names = [name for name in taken if OPTIONS[name].is_set(options) and name != "tokenizer_name"]
    child = handed_over(program, options, {})
    assert "revision" in names or "api_key" in names
    assert [getattr(child, name) for name in names] == [getattr(options, name) for name in names]


def test_the_key_reaches_only_the_router_and_not_as_an_argument():
    environ = {"API_KEY": "s3cret"}
    flags = resolve(**environ)
    assert commands.environment(Program.ROUTER, flags, environ)["API_KEY"] == "s3cret"
    others = [commands.router_command(flags, Path("m"), Path("s"), environ)]
    others += [commands.environment(Program.SERVE, flags, environ)]
    assert "s3cret" not in repr((flags, others))


@pytest.mark.parametrize("json_output", [False, True])
def test_secrets_are_taken_out_of_the_log(capfd, json_output):
    configure_logs(Options(api_key='k"e.y', json_output=json_output), {"HF_API_TOKEN": "hf_abc\r"})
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


def test_the_manual_is_current():
    page = (Path(__file__).parents[2] / "docs/flags.md").read_text()
    assert page == with_current_table(page), "Run `make format`."
    assert "| `--max-best-of` | `2` | The largest `best_of`. | |" in page


@pytest.mark.parametrize(
    ("argv", "environ", "port"),
    [([], {"PORT": "80"}, 8080), ([], {"SAGEMAKER_BIND_TO_PORT": "9001"}, 9001), (["-p", "81"], {}, 81)],
)
def test_serve_listens_where_sagemaker_asks(argv, environ, port):
    assert parse(["serve", *argv], environ | {"HF_MODEL_ID": "m"}) == Options(model_id="m", port=port)


def test_only_another_programs_router_variable_is_dropped():
    for value in ("None", "/opt/missing", "./router", "text-generation-router", "sh"):
        given = parse_command_line([], {"ROUTER": value})
        assert (given.read().router, given.warnings) == (value, [])
    for value in ("openrouter", "http://gateway:4000"):
        given = parse_command_line([], {"ROUTER": value})
        assert (given.read().router, given.warnings) == (None, [f"ROUTER={value!r} names no program, and is ignored."])


@pytest.mark.parametrize(
    ("argv", "given", "port"),
    [([], "", 80), ([], " \r", 80), ([], "81", 81), (["-p", "82"], "", 82), (["serve"], "", 8080)],
)
def test_an_empty_port_is_the_images(argv, given, port):
    assert parse(argv, {"PORT": given, "LIGHTSHARD_DEFAULT_PORT": "80"}).port == port
    assert parse([], {"PORT": ""}).port == 3000
