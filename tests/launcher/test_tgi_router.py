"""What each release of TGI's router is started with. A script that prints a release's flags stands in for it."""

from pathlib import Path

import pytest

from tests.launcher.running import LLAMA
from tests.support.fixtures import FIXTURES
from tgi_backends.options.schema import Options
from tgi_launcher.errors import LaunchError
from tgi_launcher.tgi_router import TgiRouter, needs_export, tgi_router_environment, tokenizer_name

COMMON = "max-concurrent-requests max-best-of max-stop-sequences max-total-tokens max-batch-total-tokens port "
COMMON += "master-shard-uds-path tokenizer-name validation-workers json-output cors-allow-origin "
RECENT = COMMON + "hostname ngrok-edge max-batch-prefill-tokens max-input-tokens max-batch-size "
HELP = {
    "v0.8.2": COMMON + "max-input-length max-batch-size",
    "v0.9.4": COMMON + "max-input-length max-batch-prefill-tokens hostname ngrok-edge",
    "v2.2.0": RECENT + "disable-usage-stats",
    "v3.3.7": RECENT + "usage-stats api-key payload-limit prometheus-port",
}


@pytest.fixture
def arguments(tmp_path):
    def arguments(release, **values):
        program = tmp_path / "router"
        program.write_text(
            "#!/bin/sh\n" + "".join(f"echo '  --{flag} <X>'\n" for flag in HELP.get(release, "").split())
        )
        program.chmod(0o755)
        flags = Options(router=str(program), **values)
        command = TgiRouter.inspect(flags, {}).command(flags, Path("/s-0"), "name", capacity=9000, longest=8190)
        assert {word[2:] for word in command if word.startswith("--")} <= set(HELP[release].split())
        return " ".join(command[1:]) + " "

    return arguments


@pytest.mark.parametrize(
    ("release", "present", "absent"),
    [
        ("v0.8.2", ["--max-input-length 8189", "--max-batch-total-tokens 9000"], ["--max-batch-size"]),
        ("v0.9.4", ["--max-input-length 8189", "--max-batch-prefill-tokens 8192"], ["--max-batch-total-tokens"]),
        ("v2.2.0", ["--max-input-tokens 8189", "--max-batch-size 4", "--disable-usage-stats"], []),
        ("v3.3.7", ["--max-batch-prefill-tokens 100", "--usage-stats off"], ["--prometheus-port"]),
    ],
)
def test_arguments_fit_the_release(arguments, release, present, absent):
    line = arguments(release, max_batch_size=4, max_batch_prefill_tokens=100, prometheus_port="tcp://prometheus:9090")
    for text in [*present, "--max-total-tokens 8190", "--master-shard-uds-path /s-0", "--json-output"]:
        assert f"{text} " in line
    for text in absent:
        assert text not in line


def test_the_key_is_never_an_argument_and_never_dropped(arguments):
    assert "s3cret" not in arguments("v3.3.7", api_key="s3cret")
    with pytest.raises(LaunchError, match="has no --api-key"):
        arguments("v2.2.0", api_key="s3cret")


def test_a_router_that_cannot_keep_to_loopback_is_refused(arguments):
    with pytest.raises(LaunchError, match="every address"):
        arguments("v0.8.2", hostname="127.0.0.1")


def test_another_program_is_refused(arguments):
    with pytest.raises(LaunchError, match="does not answer --help"):
        arguments("not a router")


def test_the_environment_has_what_v2_3_needs_and_no_variable_that_clap_would_reject():
    given = {"ATTENTION": "flashinfer", "TRUST_REMOTE_CODE": "1", "REVISION": "", "MESSAGES_API_ENABLED": "true"}
    assert tgi_router_environment(Options(), given) == {
        "ATTENTION": "paged",
        "FLASH_DECODING": "0",
        "USE_PREFIX_CACHING": "0",
        "LOG_LEVEL": "info",
        "MESSAGES_API_ENABLED": "true",
    }


def test_which_tokenizers_are_exported(tmp_path):
    assert needs_export(FIXTURES / "baichuan-13b")
    assert needs_export(FIXTURES / "gguf-llama3-tied/model-Q8_0.gguf")
    for merges, needed in (('["a b"]', False), ('[\n  ["a", "b"]]', True)):
        (tmp_path / "tokenizer.json").write_text(f'{{"model": {{"merges": {merges}}}}}')
        assert needs_export(tmp_path) == needed


@pytest.mark.parametrize(
    ("model_id", "name"),
    [
        ("org/model", "org/model"),
        (str(LLAMA), str(LLAMA)),
        ("/data/m.gguf", "data/m.gguf"),
        ("../m", "m"),
        (".", "model"),
    ],
)
def test_the_routers_name_for_the_model_stays_close_to_its_id(tmp_path, model_id, name):
    assert tokenizer_name(Options(model_id=model_id), LLAMA, tmp_path) == name
    assert (tmp_path / name / "tokenizer.json").is_file()
