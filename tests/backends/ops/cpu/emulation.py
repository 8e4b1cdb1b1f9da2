"""Run recorded programs on the Arm build of the kernels, under qemu."""

import ctypes
import shutil
import subprocess
from array import array
from pathlib import Path

COMPILER = "aarch64-linux-gnu-g++"
EMULATOR = "qemu-aarch64"
LEVELS = ["neon_dotprod", "neon"]
TOOLS_FOUND = all(map(shutil.which, [COMPILER, EMULATOR, "cmake", "make"]))


def build(folder):
    settings = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_CXX_COMPILER={COMPILER}"]
    subprocess.run(["cmake", "-S", Path(__file__).parent / "emulated", "-B", folder, *settings], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return folder / "serve_programs"


class EmulatedExecutor:
    """Sends a program with a copy of the memory that it names, and copies the changes back."""

    lanes = 4

    def __init__(self, binary, level, threads):
        command = [EMULATOR, "-cpu", "neoverse-n1" if level == "neon_dotprod" else "cortex-a72"]
        self.process = subprocess.Popen(
            [*command, binary, level, str(threads)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def execute(self, program):
        words, is_offset = array("q", program.words), array("q", [0] * len(program.words))
        memory, places = bytearray(), []
        for start, stop in _regions(program.tensors):
            memory += bytes(-len(memory) % 64)
            for index, word in enumerate(program.words):
                if start <= word < stop:
                    words[index], is_offset[index] = word - start + len(memory), 1
            places.append((start, slice(len(memory), len(memory) + stop - start)))
            memory += ctypes.string_at(start, stop - start)
        self.process.stdin.write(bytes(array("q", [len(words), len(memory)]) + words + is_offset) + memory)
        self.process.stdin.flush()
        answer = self.process.stdout.read(len(memory))
        assert len(answer) == len(memory), "the emulated kernels crashed"
        for start, place in places:
            ctypes.memmove(start, answer[place], place.stop - place.start)


def _regions(tensors):
    """The address ranges that the tensors cover, joined where they overlap."""
    regions = []
    for tensor in sorted((tensor for tensor in tensors if tensor.numel()), key=lambda tensor: tensor.data_ptr()):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start, stop = tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
        if regions and start < regions[-1][1]:
            regions[-1][1] = max(regions[-1][1], stop)
        else:
            regions.append([start, stop])
    return regions
