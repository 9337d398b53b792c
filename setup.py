"""Builds the op library, which needs no Python, and the small pybind11 module beside it.

Environment: TORCH_CUDA_ARCH_LIST as in PyTorch; TORCHPQ_CUDA=0 ignores nvcc; CUDA_HOME, CXX,
CXXFLAGS, LDFLAGS, NVCC_APPEND_FLAGS and MAX_JOBS as usual; TORCHPQ_LAUNCHER=ccache prefixes each
compile.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import ninja
import pybind11
import torch
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path(__file__).resolve().parent / "csrc"
TORCH = Path(torch.__file__).parent
LIBRARY = "libtorchpq.so"
OLDEST_NVCC = (12, 2)  # 12.0 and 12.1 crash on these sources
FIRST_BLACKWELL_NVCC = (12, 8)
NAMED_ARCHITECTURES = {
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}

# Name: (bytes in a vector, features). csrc/kernels/cpu/dispatch.cpp tests for the same features.
# Slowest first, which is the link order too. Of a standard-library template that several objects
# instantiate the linker keeps the first copy, so no set ever calls code built for a faster one.
AVX2 = "avx2 fma f16c bmi bmi2"
INSTRUCTION_SETS = {"portable": (16, "")}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {
        "avx2": (32, AVX2),
        "avx512": (64, f"{AVX2} avx512bw avx512dq avx512vl avx512vbmi avx512vnni avx512vpopcntdq"),
    }

RULES = """
rule cxx
  command = $launcher $cxx -MD -MF $out.d $flags -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = Compiling $out
rule nvcc
  command = $launcher $nvcc -MD -MF $out.d $flags -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = Compiling $out
rule link
  command = $linker -shared $in $flags -o $out
  description = Linking $out
"""


def find_nvcc() -> str | None:
    if os.environ.get("TORCHPQ_CUDA") == "0":
        return None
    chosen = [f"{os.environ['CUDA_HOME']}/bin"] if "CUDA_HOME" in os.environ else []
    folders = [*chosen, *os.get_exec_path(), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def nvcc_release(nvcc: str) -> tuple[int, ...]:
    banner = subprocess.check_output([nvcc, "--version"], text=True)
    release = tuple(map(int, re.findall(r"release (\d+)\.(\d+)", banner)[0]))
    if release < OLDEST_NVCC:
        raise SystemExit(
            "torchpq needs nvcc {}.{} or newer, and {} is {}.{}. Point CUDA_HOME at a newer "
            "toolkit, or set TORCHPQ_CUDA=0.".format(*OLDEST_NVCC, nvcc, *release)
        )
    return release


def cuda_architectures(release: tuple[int, ...]) -> list[str]:
    """Entries such as "9.0+PTX". Those below 8.0, which containers often list, are dropped."""
    default = "8.0;9.0+PTX" + (";10.0;12.0" if release >= FIRST_BLACKWELL_NVCC else "")
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or default
    if listed == "native":
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        listed = subprocess.check_output(query, text=True)
    expanded = re.sub(r"[A-Z][a-z]+", lambda name: NAMED_ARCHITECTURES.get(name[0], ""), listed)
    entries = re.findall(r"(\d+)(\.\d[af]?(?:\+PTX)?)", expanded)
    supported = [major + rest for major, rest in entries if int(major) >= 8]
    if not supported:
        raise SystemExit(f"TORCH_CUDA_ARCH_LIST must name 8.0 or newer, got {listed!r}")
    return list(dict.fromkeys(supported))


def gencode_flags(architectures: list[str]) -> list[str]:
    flags = []
    for entry in architectures:
        number = entry.removesuffix("+PTX").replace(".", "")
        native = "90a" if number == "90" else number  # wgmma needs Hopper's own target
        flags.append(f"-gencode=arch=compute_{native},code=sm_{native}")
        if entry.endswith("+PTX"):
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


def instruction_set_flags(name: str) -> list[str]:
    vector_bytes, features = INSTRUCTION_SETS[name]
    flags = [f"-DTORCHPQ_SET={name}", f"-DTORCHPQ_VECTOR_BYTES={vector_bytes}"]
    # With no fusing at the compiler's whim, a sum has the same bits wherever it is inlined.
    flags += ["-ffp-contract=off", "-fno-math-errno"]
    return flags + [f"-m{feature}" for feature in features.split()]


def escaped(path: Path | str) -> str:
    return re.sub(r"([$ :])", r"$\1", str(path))


def step(rule: str, output: str, inputs: list[Path] | list[str], flags: list[str]) -> str:
    quoted = shlex.join(flags).replace("$", "$$")
    return f"build {output}: {rule} {' '.join(map(escaped, inputs))}\n  flags = {quoted}\n"


def ninja_file(module: str) -> str:
    nvcc, cxx = find_nvcc(), os.environ.get("CXX", "c++")
    common = ["-std=c++20", "-O3", f"-I{SOURCES}"]
    host = [*common, "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
    # For the ops alone: torch's headers hold a pybind11 that refuses the stable ABI.
    with_torch = ["-DTORCH_TARGET_VERSION=0x020a000000000000", f"-isystem{TORCH / 'include'}"]
    host += shlex.split(os.environ.get("CXXFLAGS", ""))
    steps = {}

    def compile_source(rule: str, source: Path, flags: list[str], suffix: str = "") -> None:
        output = f"{source.relative_to(SOURCES)}{suffix}.o"
        steps[output] = step(rule, output, [source], flags)

    if nvcc:
        architectures = cuda_architectures(nvcc_release(nvcc))
        host.append(f'-DTORCHPQ_CUDA_ARCHITECTURES="{" ".join(architectures)}"')
        device = [*common, "-Xcompiler=-fPIC,-fvisibility=hidden", "--expt-relaxed-constexpr"]
        for source in sorted(SOURCES.rglob("*.cu")):
            compile_source("nvcc", source, device + gencode_flags(architectures))
    per_set = set(SOURCES.glob("kernels/cpu/**/*.cpp")) - {SOURCES / "kernels/cpu/dispatch.cpp"}
    for source in sorted({*SOURCES.glob("ops/*.cpp"), *SOURCES.glob("kernels/**/*.cpp")} - per_set):
        compile_source("cxx", source, host + with_torch)
    for name in INSTRUCTION_SETS:
        for source in sorted(per_set):
            compile_source("cxx", source, host + instruction_set_flags(name), f".{name}")

    # libtorch brings in libtorch_cuda where there is one, so one file serves every torch build.
    torch_libraries = [f"-L{TORCH / 'lib'}", "-Xlinker", "--no-as-needed", "-ltorch", "-ltorch_cpu"]
    user_flags = shlex.split(os.environ.get("LDFLAGS", ""))
    soname = ["-Xlinker", f"-soname={LIBRARY}"]
    binding = [*host, f"-isystem{pybind11.get_include()}"]
    binding.append(f"-isystem{sysconfig.get_path('include')}")
    return "".join(
        [
            f"launcher = {os.environ.get('TORCHPQ_LAUNCHER', '')}\n",
            f"cxx = {cxx}\nnvcc = {nvcc}\nlinker = {cxx}\n",
            RULES,
            *steps.values(),
            step("link", LIBRARY, list(steps), torch_libraries + soname + user_flags),
            f"  linker = {nvcc or cxx}\n",  # nvcc adds its static runtime
            step("cxx", "module.o", [SOURCES / "python/module.cpp"], binding),
            step("link", module, ["module.o", LIBRARY], ["-Wl,-rpath,$ORIGIN", *user_flags]),
        ]
    )


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        folder, module = Path(self.build_temp), Path(self.get_ext_fullpath(extension.name))
        folder.mkdir(parents=True, exist_ok=True)
        module.parent.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file(module.name))
        jobs = [f"-j{os.environ['MAX_JOBS']}"] if "MAX_JOBS" in os.environ else []
        command = [str(Path(ninja.BIN_DIR) / "ninja"), "-C", str(folder)]
        subprocess.run([*command, *jobs], check=True)
        with (folder / "compile_commands.json").open("w") as database:
            subprocess.run([*command, "-t", "compdb", "cxx"], stdout=database, check=True)
        for name in (LIBRARY, module.name):
            shutil.copy2(folder / name, module.parent)

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        self.copy_file(f"{self.build_lib}/torchpq/{LIBRARY}", f"torchpq/{LIBRARY}")


setup(ext_modules=[Extension("torchpq._C", sources=[])], cmdclass={"build_ext": NinjaBuild})
