import importlib.util
import platform
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock

from nybble_kernels.cpu.native import load_module, supported_isas

ROOT = Path(__file__).parents[2]
IS_X86 = platform.machine() == "x86_64"


@cache  # pytest sets the fixture up again for each file, and loading a module twice aborts
def emulated_module(isa):
    """The kernels for an instruction set that this CPU lacks, compiled against SIMDe."""
    if not IS_X86 or not Path("/usr/include/simde").exists():
        pytest.skip(f"this CPU lacks {isa}, and emulating it needs x86-64 and SIMDe (apt-get install libsimde-dev)")
    import nanobind

    build = ROOT / "build" / f"emulated-{isa}-{sys.implementation.cache_tag}"
    cmake = Path(sys.executable).with_name("cmake")
    cmake = cmake if cmake.exists() else "cmake"
    settings = [f"-DNYBBLE_EMULATE={isa}", f"-DPython_EXECUTABLE={sys.executable}"]
    settings.append(f"-Dnanobind_DIR={nanobind.cmake_dir()}")
    build.mkdir(parents=True, exist_ok=True)
    with FileLock(build / "lock"):  # the test processes share this build
        subprocess.run([cmake, "-S", ROOT, "-B", build, *settings], check=True)
        subprocess.run([cmake, "--build", build, "-j2"], check=True)
    spec = importlib.util.spec_from_file_location(f"_{isa}", next(build.glob(f"_{isa}.*.so")))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session", params=["portable", *(["avx2", "avx512"] if IS_X86 else ["neon"])])
def native(request):
    isa = request.param
    return load_module(isa) if isa in supported_isas() else emulated_module(isa)
