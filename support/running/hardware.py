"""The machine: which device, which dtype, whether it can compile, and how much speed and memory it has."""

import atexit
import ctypes
import gc
import logging
import math
import os
import platform
import re
import resource
import shutil
import sys
import sysconfig
import timeit
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from support.running.messages import UserError, say

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES |= {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}  # as in a config.json
# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
PEAK_TFLOPS = {
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
}
# From glibc's malloc.h and Linux's mman.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4
MADV_HUGEPAGE = 14

Compiler = Callable[..., Any]  # torch.compile, with its backend filled in


def choose_device(name: str = "auto", flag: str = "--device") -> torch.device:
    present = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    if torch.backends.mps.is_available() and os.environ.get("WORLD_SIZE", "1") == "1":  # it has no collectives
        present.append("mps")

    if name == "auto":
        name = present[0]
        if "mps" in present:
            say(f"note: this runs on the CPU, since flatllama has never run on an Apple GPU; to try it, add {flag} mps")
    if name not in present:
        raise UserError(f"there is no {name} device for this process; use {' or '.join(present)}")
    if name != "cuda":
        return torch.device(name)

    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(f"there are more processes than GPUs; set --nproc_per_node {torch.cuda.device_count()}")
    # Segments that can grow leave fewer holes between tensors. torch reads this once, when it first touches the GPU.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    return torch.device("cuda", index)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"CPU ({torch.get_num_threads()} threads)"
    return "Apple MPS"


def has_fast_bf16(device: torch.device) -> bool:
    """Without instructions for it, a bf16 matmul is several times slower than an fp32 one."""
    if device.type == "cuda":
        if not torch.cuda.is_available():  # a dry run, which plans for a recent GPU
            return True
        major, _ = torch.cuda.get_device_capability(device)
        return major >= 8  # Ampere
    if device.type != "cpu":
        return False
    capabilities = torch.cpu.get_capabilities()
    has_instructions = capabilities.get("amx_bf16") or capabilities.get("avx512_bf16")
    # The matmuls are oneDNN's, which a build of torch may lack, and which ONEDNN_MAX_CPU_ISA may hold back.
    is_usable = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bool(has_instructions and is_usable)


def compute_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """What to compute in, for weights that are stored as `stored`."""
    if stored == torch.bfloat16:
        return stored if has_fast_bf16(device) else torch.float32
    return torch.float32 if device.type == "cpu" else stored  # fp16 is slow on a CPU


def training_dtypes(name: str, device: torch.device) -> tuple[torch.dtype, torch.dtype]:
    """The dtypes for storing weights and for computing, given train.dtype."""
    if name == "bf16":
        return torch.bfloat16, compute_dtype(torch.bfloat16, device)
    if name in ("auto", "mixed") and has_fast_bf16(device):
        return torch.float32, torch.bfloat16
    if name == "mixed" and device.type == "cpu":  # slow, but it shows what a GPU would compute
        return torch.float32, torch.bfloat16
    return torch.float32, torch.float32


def describe_compute(dtype: torch.dtype, device: torch.device) -> str:
    has_tf32 = device.type == "cuda" and has_fast_bf16(device)  # both came with Ampere
    return "TF32" if dtype == torch.float32 and has_tf32 else str(dtype)


def compiler_backend() -> str:
    return os.environ.get("TORCH_COMPILE_BACKEND") or "inductor"


def is_too_old_for_triton(device: torch.device) -> bool:
    """Such as a P100 or a GTX 1080."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0)


def compiler_lacks(device: torch.device) -> str:
    """What torch.compile needs and does not find here, or else an empty string."""
    if compiler_backend() != "inductor":
        return ""
    usual_compiler = "clang++" if sys.platform == "darwin" else "g++"
    if not shutil.which(os.environ.get("CXX") or usual_compiler):
        return "a C++ compiler"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's development headers"
    has_triton = device.type == "cuda" and find_spec("triton") is not None
    if device.type != "cpu" and not has_triton:
        return "a CPU, or CUDA with Triton"
    if is_too_old_for_triton(device):
        return "a card that Triton supports, of compute capability 7 or more"
    return ""


def find_compiler(device: torch.device, decoding: bool = False) -> Compiler | None:
    """torch.compile with the backend in TORCH_COMPILE_BACKEND, or None and a note if it cannot work here."""
    backend = compiler_backend()
    if backend not in torch.compiler.list_backends(exclude_tags=()):
        raise UserError(f"TORCH_COMPILE_BACKEND={backend} is not a backend of torch.compile; try inductor")
    lacking = compiler_lacks(device)
    if lacking:
        say(f"note: running in eager mode, which is slower, because torch.compile needs {lacking}")
        return None
    torch._dynamo.config.specialize_float = True  # with dynamic shapes, a norm's eps would have a block traced twice
    # Checking every tensor's size again is a tenth of a decoding step. Training keeps the checks, since they also
    # cover what attention kernels return.
    options = {"size_asserts": False} if decoding and backend == "inductor" else None
    return partial(torch.compile, backend=backend, options=options)


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """What MFU is a share of: the data sheet's figure for a known GPU, or else the best of a few matmuls."""
    description = describe(device)
    if dtype == torch.bfloat16 and "MIG" not in description:  # MIG is a slice of a GPU
        for name, tflops in PEAK_TFLOPS.items():
            if re.search(rf"{name}(?!\d)", description):  # an A1000 is no A100
                return tflops * 1e12

    size = 4096 if device.type == "cuda" else 1024
    x = torch.ones(size, size, dtype=compute_dtype(dtype, device), device=device)
    seconds = timeit.repeat(lambda: (x @ x)[0, 0].item(), number=1, repeat=4)  # `item` waits for the device
    return 2 * size**3 / min(seconds)


def total_memory(device: torch.device) -> float:
    """The bytes that this process could have at the very most, or infinity if that cannot be told."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if sys.platform != "linux":  # the others make more swap space as it is needed
        return math.inf
    memory = _bytes_in_proc("/proc/meminfo", "MemTotal")
    swap = _bytes_in_proc("/proc/meminfo", "SwapTotal")
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return (memory + swap) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def peak_memory_mb(device: torch.device) -> float:
    """In MiB: allocated on the GPU, or resident in this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "linux":  # not getrusage, which starts from the peak of the parent process
        return _bytes_in_proc("/proc/self/status", "VmHWM") / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _bytes_in_proc(path: str, name: str) -> int:
    """From a line such as "MemTotal:  16384 kB"."""
    _, _, rest = Path(path).read_text().partition(f"{name}:")
    return 1024 * int(rest.split()[0])


@cache
def tune_malloc(is_lean: bool = False) -> None:
    """glibc returns each large tensor to the kernel, and the next step faults it in again, 4 KB at a time.

    Keep freed memory, and ask for huge pages. On a CPU, that is worth a tenth of the time or more. A heap that never
    shrinks has holes, though, so a run that `is_lean` does the opposite and returns every tensor at once.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if is_lean:
        libc.mallopt(M_MMAP_THRESHOLD, 2**20 + 2**12)  # just above the temporaries of optim.py, which come and go
        return
    libc.mallopt(M_MMAP_MAX, 0)  # everything comes from the heap
    libc.mallopt(M_TRIM_THRESHOLD, -1)  # which never shrinks

    # Grow the heap now, to mark it for huge pages.
    physical_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    size = ctypes.c_size_t(min(2**33, physical_memory // 4))
    libc.valloc.restype = ctypes.c_void_p
    addresses = ctypes.c_void_p(libc.valloc(size))  # no memory yet, until it is touched
    if addresses:
        libc.madvise(addresses, size, MADV_HUGEPAGE)
        libc.free(addresses)


def tune_for_training(device: torch.device, is_lean: bool) -> None:
    if not gc.get_freeze_count():  # spare the collector from walking all that importing torch has made
        gc.freeze()
        if find_spec("triton"):  # which at exit would report its frozen objects as leaks, in thirty lines
            atexit.register(gc.unfreeze)
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)  # advice meant for a model's author
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
    else:
        tune_malloc(is_lean)
        # oneDNN keeps a kernel for each of the last 1,024 shapes, and examples bring new shapes in every step.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
