"""The part that always runs: what this machine has, and whether the others can run at all."""

import importlib
import os
import platform
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from benchmarks.gpu_check.part import Check, Failed

_PACKAGES = "torch triton fbgemm-gpu fbgemm-gpu-cpu torchrec numpy grpcio protobuf pytest"
_KERNEL_MODULES = {"fbgemm": "fbgemm_gpu", "triton": "triton"}


def describe(check: Check) -> None:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for name in _PACKAGES.split():
        versions[name] = None
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    cores = len(os.sched_getaffinity(0))
    check.record(versions=versions, platform=platform.platform(), cores=cores)

    # Only now, so that the versions are in the report even if a dependency is missing.
    import torch

    import shardbag
    from shardbag import native
    from shardbag.base.errors import Error
    from shardbag_shards.kernels.choose import choose_gpu

    importlib.import_module("shardbag.router.router")
    importlib.import_module("shardbag.cli.app")
    is_compiled = native.IMPLEMENTATION == "compiled"
    versions |= {"shardbag": shardbag.__version__, "cuda": torch.version.cuda}
    check.record(versions=versions, native_is_compiled=is_compiled)
    if not is_compiled:
        check.not_run(
            "pinned buffers, since shardbag.native is not compiled; serving is slower too"
        )

    if not check.is_rehearsal:
        try:
            gpu = torch.cuda.get_device_properties(choose_gpu("cuda", 0))
        except Error as error:
            raise Failed(str(error)) from None
        capability = f"{gpu.major}.{gpu.minor}"
        check.record(gpu={"name": gpu.name, "bytes": gpu.total_memory, "capability": capability})
    check.record(kernels={name: _kernel(name, check.device) for name in _KERNEL_MODULES})


def _kernel(name: str, device: str) -> dict[str, Any]:
    """`problem` says why it cannot pool on this device."""
    if not find_spec(_KERNEL_MODULES[name]):
        return {"installed": False, "imports": False, "problem": "it is not installed"}
    try:
        module = importlib.import_module(_KERNEL_MODULES[name])
    except Exception as error:  # A library that was built for another torch can raise anything.
        return {"installed": True, "imports": False, "problem": f"{type(error).__name__}: {error}"}
    is_cpu_build = name == "fbgemm" and module.__variant__ == "cpu"
    problem = "it is the CPU build" if is_cpu_build and device == "cuda" else ""
    return {"installed": True, "imports": True, "problem": problem}
