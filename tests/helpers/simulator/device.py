"""Builds `device.cpp`, registers it with torch, and collects the notes that it makes."""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import subprocess
import sys
import types
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

PROBLEMS = ("fault", "race")


class Note(NamedTuple):
    kind: str  # "fault", "race" or "wait". While `counting`, also "launch", "upload" or "download".
    description: str
    place: str  # The innermost line of the product that was running.


@dataclass
class Card:
    """What `get_device_properties` returns. A test may change it between runs."""

    major: int = 8
    name: str = "Simulated device"
    total_memory: int = 80 * 2**30
    is_visible: bool = True  # If not, torch finds no accelerator, and the product runs on the CPU.


card = Card()
_collectors = []  # The counters of the `listening` blocks that are open.


def build():
    """Compile the device, once for each version of its source and of torch. Returns the library's path."""
    source = Path(__file__).with_suffix(".cpp")
    torch_folder = Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = source.parent / "build" / f"{key}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".partial")
            options = ["-std=c++20", "-shared", "-fPIC", f"-isystem{torch_folder}/include"]
            links = [f"-L{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *options, source, "-o", unfinished, *links], check=True)
            unfinished.rename(library)
    return library


@functools.cache
def _library():
    return ctypes.CDLL(str(build()))


def _place_in_product():
    frame = sys._getframe()
    while frame:
        _, found, module = frame.f_code.co_filename.rpartition("/finetune/")
        if found and module != "system/devices.py":
            return f"finetune/{module}:{frame.f_lineno}"
        frame = frame.f_back
    return "outside the product"


def add_note(kind, description):
    note = Note(kind, description, _place_in_product())
    for notes in _collectors:
        notes[note] += 1
    if kind in PROBLEMS and not _collectors:
        print(f"The simulated device found a {kind}: {description}, at {note.place}", file=sys.stderr, flush=True)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def _listener(kind, description):
    add_note(kind.decode(), description.decode())


@contextlib.contextmanager
def listening():
    """Yield a counter of the faults, races and waits within the block."""
    _collectors.append(Counter())
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


@contextlib.contextmanager
def counting():
    """Yield a counter of all notes within the block, which then include every launch and copy."""
    _library().set_listener(_listener, True)
    try:
        with listening() as notes:
            yield notes
    finally:
        _library().set_listener(_listener, False)


def _device_module():
    """Return `torch.sim`, which has the part of `torch.cuda` that torch, FSDP and the product call."""
    module = types.ModuleType("torch.sim")
    random_state = torch.zeros(16, dtype=torch.uint8)  # The product draws random numbers only on the host.

    module.is_available = lambda: card.is_visible
    module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.device_count = lambda: 2
    module.get_device_properties = lambda _=None: card
    module.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]

    module.current_device = torch.accelerator.current_device_index
    module.set_device = torch.accelerator.set_device_index
    module.device = lambda _: contextlib.nullcontext()

    module.Event = torch.Event
    module.Stream = lambda priority=0: torch.Stream("sim")
    module.stream = lambda stream: stream or contextlib.nullcontext()
    module.current_stream = lambda _=None: torch.accelerator.current_stream()
    module.synchronize = torch.accelerator.synchronize

    module.manual_seed_all = lambda seed: None
    module.get_rng_state = lambda _=None: random_state
    module.set_rng_state = lambda state, _=None: None
    return module


def is_installed():
    return hasattr(torch, "sim")


def install(generation):
    card.major = generation
    library = _library()
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _device_module())
    library.install()
    library.set_listener(_listener, False)
    atexit.register(library.set_listener, None, False)  # Tensors are still freed after Python has shut down.
