"""What `text-generation-server check` reports."""

from typing import Any

from tgi_adapter.kvargs import Settings
from tgi_backends.checkpoints.checkpoint import Tensors
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.check import Report, check_model


def check_settings(kvargs: dict[str, Any], settings: Settings, headers: Tensors | None = None) -> Report:
    """The checkpoint's report, with the limits that a router adds. `headers` stand in for weights on the Hub."""
    max_input = settings.get("max_input_tokens", int)
    report = check_model(Kvargs.parse(kvargs), headers)
    total, cache = kvargs["max_seq_length"], kvargs["max_total_token_num"]
    if total and cache and total > cache:
        report.problems.append(f"--max-total-tokens ({total}) must be at most --max-batch-total-tokens ({cache}).")
    elif max_input and report.limits and max_input >= report.limits.max_seq_length:
        longest = report.limits.max_seq_length
        report.problems.append(
            f"--max-input-tokens {max_input} leaves no room for output in sequences of {longest} tokens: "
            f"set it to {longest - 1} or less."
        )
    return report
