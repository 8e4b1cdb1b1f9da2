"""The tiny checkpoints and what their authors' code computes for them."""

import json
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 2e-3


def cases(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())["cases"]
