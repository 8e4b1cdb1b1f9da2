"""Puts the sanitized kernels in place of the installed ones, in every Python process that the tests start."""

import importlib.util
import os
import sys

NAME = "tgi_backends.ops.cpu._kernels"

spec = importlib.util.spec_from_file_location(NAME, os.environ["SANITIZED_KERNELS"])
sys.modules[NAME] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[NAME])
