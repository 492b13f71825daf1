"""Builds the C++ with ninja, for this machine or another, with or without sanitizers.

torch is located and never imported: importing torch 2.10 kills an Armv8.0 board.
"""

import argparse
import importlib.util
import io
import os
import platform
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import ninja

CSRC = Path(__file__).resolve().parent
ROOT = CSRC.parent

# Every *.isa.cpp is compiled once for each entry of its architecture. The names are those of core/isa.h.
ISA_FLAGS = {
    "x86_64": {
        "kPortable": "",
        "kAvx2": "-mavx2 -mfma -mf16c",
        "kAvx512Vnni": "-mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni",
    },
    "aarch64": {
        "kPortable": "-DRKNN_NO_INTRINSICS",
        "kNeon": "-march=armv8-a -mtune=cortex-a53",
        "kNeonDot": "-march=armv8.2-a+dotprod -mtune=cortex-a55",
    },
}
# Contraction is off so that the prologue and the epilogue round alike on every CPU.
COMMON_FLAGS = "-std=c++20 -O2 -fPIC -pthread -fvisibility=hidden -ffp-contract=off -Wall -Wextra"
SANITIZER_FLAGS = {
    "": "",
    "address": "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all",
    "thread": "-O1 -g1 -fsanitize=thread",
}


def installed_torch() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("building torch_rknn needs the headers of torch 2.10 or newer: install torch first")
    return Path(spec.origin).parent


@dataclass(frozen=True)
class Build:
    """One configuration. Its targets are `_C.so` and a torch-free program for each tests/native/*.cpp."""

    arch: str = platform.machine()
    sanitizer: str = ""
    torch_dir: Path | None = None
    werror: bool = False

    @property
    def directory(self) -> Path:
        return ROOT / "build" / "-".join(filter(None, [self.arch, self.sanitizer]))

    @property
    def compiler(self) -> str:
        return (
            os.environ.get("CXX", "c++") if self.arch == platform.machine() else f"{self.arch}-linux-gnu-g++"
        )

    def make(self, target: str) -> Path:
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "build.ninja").write_text(self._ninja_file())
        jobs = os.environ.get("MAX_JOBS", str(min(4, len(os.sched_getaffinity(0)))))  # boards have little RAM
        command = [str(Path(ninja.BIN_DIR) / "ninja"), "--quiet", "-j", jobs, target]
        subprocess.run(command, cwd=self.directory, stdout=2, check=True)  # stdout is for the target's path
        return self.directory / target

    def _ninja_file(self) -> str:
        torch_dir = (self.torch_dir or installed_torch()).resolve()
        flags = f"{COMMON_FLAGS} {SANITIZER_FLAGS[self.sanitizer]} {'-Werror' if self.werror else ''}"
        text = io.StringIO()
        writer = ninja.Writer(text)  # type: ignore[arg-type]  # its annotation says str
        writer.rule(
            "compile",
            f"{self.compiler} {flags} -I{shlex.quote(str(CSRC))} $extra -MMD -MF $out.d -c $in -o $out",
            depfile="$out.d",
            deps="gcc",
        )
        writer.rule("link", f"{self.compiler} {flags} $in -o $out $extra -ldl")

        def compiled(source: Path, extra: str = "", variant: str = "") -> str:
            name = f"{source.relative_to(ROOT)}{variant}.o"
            writer.build([name], "compile", [str(source)], variables={"extra": extra})
            return name

        sources = sorted(CSRC.rglob("*.cpp"))
        per_isa = [s for s in sources if s.name.endswith(".isa.cpp")]
        binding = [s for s in sources if s.parent.name == "binding"]
        core = [compiled(s) for s in sources if s not in per_isa + binding]
        # The linker keeps the first copy of an inline function, so the oldest instruction set goes first.
        for isa, isa_flags in ISA_FLAGS.get(self.arch, {"kPortable": ""}).items():
            extra = f"-DRKNN_ISA={isa} {isa_flags} -fno-schedule-insns"  # that pass spills a full tile
            if self.sanitizer == "address":  # this check triples the time to compile unrolled vector code
                extra += " -fno-sanitize-address-use-after-scope"
            core += [compiled(s, extra, f".{isa}") for s in per_isa]

        stable_abi = (
            f"-DTORCH_TARGET_VERSION=0x020a000000000000 -isystem {shlex.quote(str(torch_dir / 'include'))}"
        )
        stable_abi += " -ftree-vectorize"  # for the loops over a product's scales and zero points
        libraries = f"-shared -L{shlex.quote(str(torch_dir / 'lib'))} -ltorch_cpu"
        writer.build(
            ["_C.so"],
            "link",
            [compiled(s, stable_abi) for s in binding] + core,
            variables={"extra": libraries},
        )
        for program in sorted(ROOT.glob("tests/native/*.cpp")):
            writer.build([program.stem], "link", [compiled(program), *core])
        return text.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default="_C.so")
    parser.add_argument("--arch", default=platform.machine())
    parser.add_argument("--sanitizer", default="", choices=SANITIZER_FLAGS)
    parser.add_argument("--torch-dir", type=Path, help="the torch package to build against")
    args = parser.parse_args()
    print(Build(args.arch, args.sanitizer, args.torch_dir, werror=True).make(args.target))


if __name__ == "__main__":
    main()
