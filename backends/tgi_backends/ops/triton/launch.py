"""What launch settings are worked out from."""

from dataclasses import dataclass

import torch
import triton

_INTERPRETED = triton.knobs.runtime.interpret
# The interpreter pays for each program, whatever its size.
_INTERPRETER_GROWTH = 16 if _INTERPRETED else 1


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    shared_memory: int  # the most bytes that one program may use
    capability: int = 90  # 75 for sm_75

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if _INTERPRETED:
            return cls(multiprocessors=0, shared_memory=227 << 10)
        driver = triton.runtime.driver.active
        properties = driver.utils.get_device_properties(
            driver.get_current_device() if device.index is None else device.index
        )
        capability = driver.get_current_target().arch
        return cls(properties["multiprocessor_count"], properties["max_shared_mem"], capability)


# Triton's own versions of these two can also be called from kernels, which makes them slow on the host.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def fit_tile(columns: int, widest: int, elements: int) -> tuple[int, int]:
    """Rows and columns of a tile of about `elements`, for kernels whose rows are independent."""
    width = min(power_of_two(columns), widest)
    return max(elements * _INTERPRETER_GROWTH // width, 1), width
