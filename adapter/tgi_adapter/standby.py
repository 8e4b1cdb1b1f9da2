"""A rank that our launcher has started before it knows where the model is, and whether it can be served."""

import json
import os
import sys

from tgi_adapter.shard import import_engine


def await_model() -> str:
    """Do what needs no model, and then wait for its path."""
    import_engine()
    if not (text := sys.stdin.read()):  # the launcher has gone
        sys.exit(0)
    order = json.loads(text)
    os.environ.update(order["variables"])
    return order["model"]
