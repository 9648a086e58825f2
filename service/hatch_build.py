"""Compiles `shardbag.native` when the package is built. Run this file to compile it in place."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = Path(__file__).resolve().parent / "shardbag/native"
IN_PLACE = FOLDER / "_compiled.abi3.so"
# Fused multiply-adds would round otherwise than NumPy does.
FLAGS = ["-O3", "-ffp-contract=off", "-fPIC", "-shared"]
if sys.platform == "darwin":  # Python's own symbols are found when the module is loaded.
    FLAGS += ["-undefined", "dynamic_lookup"]


class CompileError(Exception):
    """There is no compiler, or it failed."""


def compile_module(target: Path, *flags: str) -> None:
    compiler = shlex.split(os.environ.get("CC") or shutil.which("cc") or "gcc")
    # Renamed into place, as a running process may have the old file mapped.
    partial = target.with_name(f"{os.getpid()}.{target.name}")
    include = sysconfig.get_path("include")
    sources = sorted(map(str, FOLDER.glob("*.c")))
    command = [*compiler, *FLAGS, *flags, "-I", include, *sources, "-o", str(partial)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CompileError(str(error)) from error
    if done.returncode:
        raise CompileError(done.stderr)
    partial.replace(target)


class NativeHook(BuildHookInterface):
    """Adds the compiled module to a wheel, or leaves the wheel pure if that cannot be built."""

    def initialize(self, version, build_data):
        self._scratch = tempfile.TemporaryDirectory()
        is_editable = version == "editable"
        target = IN_PLACE if is_editable else Path(self._scratch.name, IN_PLACE.name)
        try:
            compile_module(target)
        except CompileError as error:
            target.unlink(missing_ok=True)  # an older build may not match the source
            self.app.display_warning(f"shardbag.native is not compiled, so uses NumPy: {error}")
            return
        if not is_editable:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")
            build_data["force_include"][str(target)] = f"shardbag/native/{target.name}"

    def finalize(self, version, build_data, artifact_path):
        self._scratch.cleanup()


if __name__ == "__main__":
    compile_module(IN_PLACE)
