"""Compile every kernel for sm_80, sm_86 and sm_90 without a card, and print what each needs."""

import argparse
import os
import sys

from benchmarks.gpu.bare_tree import fresh_processes


def compile_for(capability: int, only: str) -> tuple[list[str], int]:
    """Run the ops themselves on tensors without memory, so that the launch settings are those really used."""
    import torch
    import triton

    from benchmarks.gpu.absent_card import AbsentCard
    from benchmarks.gpu.shapes import MODELS
    from benchmarks.gpu.workloads import Sizes, Workloads
    from tgi_backends.ops.triton import TritonOps

    card = AbsentCard(capability)
    card.activate()
    lines, failures = [], 0
    for shape in MODELS:
        for name, build in Workloads(TritonOps(torch.device("meta"), shape.dtype), shape, Sizes()).all().items():
            if only not in name:
                continue
            label = f"sm_{capability} {shape.name:<13}{name:<48}"
            try:
                build().run()
            except triton.TritonError as error:
                lines.append(f"{label}FAILED: {error}")
                failures += 1
            lines += [f"{label}{kernel:<18}{a:>9}{b:>9}{c:>9}" for kernel, a, b, c in card.compiled]
            card.compiled.clear()
    return lines, failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capabilities", type=int, nargs="+", choices=(80, 86, 90), default=(80, 86, 90))
    parser.add_argument("--only", default="", help="compile the workloads whose name holds this text")
    arguments = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)

    print(f"{'':<67}{'kernel':<18}{'registers':>9}{'spilled':>9}{'shared':>9}")
    failures = 0
    with fresh_processes(len(arguments.capabilities)) as pool:
        for job in [pool.submit(compile_for, capability, arguments.only) for capability in arguments.capabilities]:
            lines, failed = job.result()
            print("\n".join(lines), flush=True)
            failures += failed
    print(f"{failures} workloads failed." if failures else "Every kernel compiles and fits its card.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
