"""The examples of docs/api.md, on a real model."""

import json
import re
import subprocess
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text()


def examples(language, url):
    blocks = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    assert blocks
    return [block.replace("http://127.0.0.1:3000", url) for block in blocks]


def test_the_python_examples_hold(smollm):
    exec("\n".join(examples("python", smollm.url)), {"__name__": __name__})


def test_the_shell_examples_answer(smollm):
    for command in examples("sh", smollm.url):
        output = subprocess.run(["sh", "-c", command], capture_output=True, check=True).stdout
        assert "Paris" in json.loads(output)["generated_text"]
