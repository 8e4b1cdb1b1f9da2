"""A rank that our launcher has started before it knows where the model is, and whether it can be served."""

import json
import os
import sys

from tgi_adapter.shard import claim_socket, import_engine
from tgi_backends.options.schema import Options


def await_model(options: Options) -> str:
    """Do what needs no model, and then wait for its path."""
    claim_socket(options)  # first, or a bad path would be reported only after the import
    import_engine()
    if not (text := sys.stdin.read()):  # the launcher has gone
        sys.exit(0)
    order = json.loads(text)
    os.environ.update(order["variables"])
    return order["model"]
