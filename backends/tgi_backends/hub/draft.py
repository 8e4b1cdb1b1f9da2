"""From `--draft-model` to a local folder or GGUF file."""

import os
from pathlib import Path

from tgi_backends.checkpoints.draft import about_the_draft
from tgi_backends.hub.locate import Report, locate_model


def locate_draft(name: str, cache_dir: str | None, report: Report) -> Path:
    """`name` is like `--model-id`, and a repository may be followed by `@revision`."""
    name = name.strip()
    model_id, _, revision = (name, "", "") if os.path.lexists(name) else name.partition("@")
    with about_the_draft():
        return locate_model(model_id, revision, cache_dir=cache_dir, report=report)
