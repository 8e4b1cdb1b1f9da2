"""Restarts under TGI's routers. A script that opens as they do stands in for them."""

import json
import sys
from pathlib import Path

import pytest

from tests.adapter.client import Router
from tests.launcher.running import LLAMA, Launcher, wait_for
from tests.support.fixtures import cases

STAND_IN = f"""#!{sys.executable}
import os, signal, sys
if "--help" in sys.argv:
    sys.exit(print("--master-shard-uds-path --tokenizer-name --hostname"))
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from tests.adapter.client import Router
Router(sys.argv[sys.argv.index("--master-shard-uds-path") + 1], 3).start()
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it has hung
open("tokenizer.json", "w").close()
print({json.dumps({"level": "INFO", "message": "Connected"})!r}, flush=True)
signal.pause()
"""


@pytest.mark.slow
def test_one_that_we_started_is_restarted_with_the_ranks_and_its_folder_goes_with_a_killed_launcher(tmp_path):
    (tmp_path / "router").write_text(STAND_IN)
    (tmp_path / "router").chmod(0o755)
    with Launcher(LLAMA, "--router", tmp_path / "router").wait_for_log("Ready at") as launcher:
        first = launcher.router()
        launcher.rank(0).kill()
        launcher.wait_until(lambda: launcher.log.count("Ready at") == 2, "the restart")
        assert (first.is_running(), launcher.log.count("router: Connected")) == (False, 2)
        assert list(launcher.tmp.glob("*/router/tokenizer.json"))
        launcher.process.kill()
        wait_for(lambda: not launcher.survivors(), "the orphans to leave", 60)
        assert list(launcher.tmp.iterdir()) == []


def test_what_another_routers_warmup_said_outlasts_the_ranks(tmp_path):
    case = cases(LLAMA)[0]
    flags = ["--router", "none", "--shard-uds-path", tmp_path / "s", "--dtype", "float32"]
    with Launcher(LLAMA, *flags).wait_for_log("Ready at") as launcher:
        # Up to v2.2.0 there is no `add_special_tokens`, and its absence means true.
        old = Router(tmp_path / "s-0", 3)
        old.call("ClearCache")
        old.call("Warmup", batch={"requests": [old.request(0, "_test", 2, add_special_tokens=False)]})
        launcher.rank(0).kill()
        launcher.wait_until(lambda: launcher.log.count("Ready at") == 2, "the restart")
        same = Router(tmp_path / "s-0", 3)
        same.generate(same.request(0, case["prompt"], 20, add_special_tokens=False, prefill_logprobs=True))
        assert same.generations[0][0].prefill_tokens.ids == case["input_ids"]
        assert same.ids(0) == case["generated_ids"]

        launcher.rank(0).suspend()
        launcher.process.kill()
        wait_for(lambda: not launcher.survivors(), "the orphans to leave", 60)
        assert list(tmp_path.iterdir()) == list(launcher.tmp.iterdir()) == []
