import os
from pathlib import Path

from hypothesis import settings

# Triton reads this when it is first imported, which transformers does too.
if not Path("/dev/nvidiactl").exists():
    os.environ["TRITON_INTERPRET"] = "1"

# The tests' models are tiny, and torch's threads would spin while other tests need the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
