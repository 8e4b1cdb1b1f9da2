"""A trial compilation of a grammar, in a process of its own.

llguidance follows references by recursion and cannot be interrupted, so a large grammar can overflow
the stack, which would end the shard, or compile for hours.
"""

import re
import resource
import signal
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_SECONDS = 10
_TOKEN_ID = re.compile(r"<\[\d+\]>")
_STACK_BYTES = 1 << 20  # well under that of the thread that will compile it again


def survives_trial(grammar: str) -> bool:
    """Whether compiling ends in time, with or without an error."""
    grammar = _TOKEN_ID.sub("<[0]>", grammar)  # an id that the trial's vocabulary lacks would end it early
    trial = subprocess.run([sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True, check=False)
    return trial.returncode == 0


def _compile(grammar: str) -> None:
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    signal.alarm(_SECONDS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_compile, args=(sys.stdin.buffer.read().decode(),))
    thread.start()
    thread.join()
