"""A stand-in for a GPU. Importing it gives torch eight devices called "standin", and an "nccl".

It runs the CPU's kernels, and is strict where CUDA and NCCL are. docs/guides/gpus.md lists how.
A process that has imported it has an accelerator for good, so only `STAND_IN=1 pytest` does.
"""

import contextlib
import types
from datetime import timedelta
from pathlib import Path

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch.utils import cpp_extension

NAME = "standin"

_here = Path(__file__).resolve().parent
_build = _here.parents[2] / "build" / f"stand-in-{torch.__version__}"
_build.mkdir(parents=True, exist_ok=True)
torch.utils.rename_privateuse1_backend(NAME)
_native = cpp_extension.load(
    "_stand_in", [_here / "module.cpp"], ["-std=c++20", "-Wall", "-Werror"], build_directory=_build
)
host_waits = _native.host_waits


@contextlib.contextmanager
def lagging(seconds):
    """Work that is launched within it runs only that much later, or afterwards, or when waited for."""
    before = _native.exchange_lag(timedelta(seconds=seconds))
    try:
        yield
    finally:
        _native.exchange_lag(before)


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return _native.current_device() if index is None else index


def _device_module():
    """What torch and its libraries ask of `torch.cuda`."""
    generators = tuple(map(_native.generator, range(_native.DEVICES)))
    module = types.ModuleType(NAME)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        _utils=types.SimpleNamespace(_get_device_index=lambda device, *_, **__: _index(device)),
        device_count=lambda: _native.DEVICES,
        current_device=_native.current_device,
        set_device=torch.accelerator.set_device_index,
        device=lambda device: torch.accelerator.device_index(_index(device)),
        Stream=lambda device=None, priority=0: torch.Stream(torch.device(NAME, _index(device))),
        Event=torch.Event,
        stream=lambda stream: stream or contextlib.nullcontext(),
        current_stream=torch.accelerator.current_stream,
        synchronize=torch.accelerator.synchronize,
        is_current_stream_capturing=lambda: False,
        _sleep=lambda cycles: _native.sleep(timedelta(seconds=cycles / 2e9)),
        default_generators=generators,
        get_rng_state=lambda device=None: generators[_index(device)].get_state(),
        set_rng_state=lambda state, device=None: generators[_index(device)].set_state(state),
        manual_seed=lambda seed: generators[_index()].manual_seed(seed),
        manual_seed_all=lambda seed: [each.manual_seed(seed) for each in generators],
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module


def _pose_as_nccl():
    """Groups then take torch's own path for NCCL."""
    _native.ProcessGroup.Options = types.SimpleNamespace
    dist.ProcessGroupNCCL = dist.distributed_c10d.ProcessGroupNCCL = _native.ProcessGroup
    dist.distributed_c10d._NCCL_AVAILABLE = True
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    dist.Backend.default_device_backend_map[NAME] = "nccl"
    dist.Backend.backend_capability["nccl"] = [NAME]


torch._register_device_module(NAME, _device_module())
_pose_as_nccl()
