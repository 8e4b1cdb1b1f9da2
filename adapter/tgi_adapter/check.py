"""What `text-generation-server check` reports."""

from typing import Any

from tgi_adapter.kvargs import Settings
from tgi_backends.checkpoints.kvargs import Kvargs
from tgi_backends.checkpoints.report import Report, check_model


def check_settings(kvargs: dict[str, Any], settings: Settings) -> Report:
    """The checkpoint's report, with the one limit that the model never sees."""
    max_input = settings.get("max_input_tokens", int)
    report = check_model(Kvargs.parse(kvargs))
    if max_input and report.limits and max_input >= report.limits.max_seq_length:
        longest = report.limits.max_seq_length
        report.problems.append(
            f"--max-input-tokens {max_input} leaves no room for output in sequences of {longest} tokens: "
            f"set it to {longest - 1} or less."
        )
    return report
