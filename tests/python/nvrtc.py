"""Compiles the kernels that plait has printed with NVIDIA's own compiler, which needs no GPU."""

import ctypes
import functools
import importlib.util
import re
from pathlib import Path

import gpus

ARCHITECTURES = [80, 90, 100]
_checked = set()


@functools.cache
def _library():
    """From the nvidia-cuda-nvrtc wheel. It looks for its built-in functions among what is loaded."""
    folders = [Path(folder) for folder in importlib.util.find_spec("nvidia").submodule_search_locations]
    names = "libnvrtc-builtins.so.*", "libnvrtc.so.*"
    return [ctypes.CDLL(max(file for each in folders for file in each.glob(f"*/lib/{name}"))) for name in names][1]


def spilled_bytes(text, architecture):
    """The first line of a kernel's text has its options."""
    options = [word for word in text.splitlines()[0].split() if word.startswith(("--std", "--fmad"))]
    options += [f"--gpu-architecture=sm_{architecture}", "--ptxas-options=--verbose"]
    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"plait.cu", 0, None, None) == 0
    encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    counts = re.findall(rb"(\d+) bytes spill (?:stores|loads)", log.value)
    assert status == 0 and counts, log.value.decode()
    return sum(map(int, counts))


def kernels_in(cache):
    return [file.read_bytes().partition(b"\0")[0].decode() for file in Path(cache).glob("plait/kernels/*")]


def run_and_compile(cache, function, *arguments, devices=4):
    """Calls the function on the GPUs, and checks each kernel that it needs. `cache` is an empty folder.

    On a real GPU, running them is the check."""
    result = gpus.on_gpus(function, *arguments, devices=devices, cache=cache)
    texts = kernels_in(cache)
    assert texts
    new = set() if gpus.REAL else set(texts) - _checked
    spills = {text: [spilled_bytes(text, architecture) for architecture in ARCHITECTURES] for text in new}
    spilling = {re.search("__global__.*", text)[0]: counts for text, counts in spills.items() if any(counts)}
    assert not spilling, spilling
    _checked.update(new)
    return result
