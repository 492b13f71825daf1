"""Finds the inner loops of compiled aarch64 code, and asks llvm-mca what they cost."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

OBJDUMP, MCA = "aarch64-linux-gnu-objdump", "llvm-mca-19"
_ITERATIONS = 100
_BRANCH = re.compile(r"(?:b\.\w+|b|[ct]bn?z)\s.*?\b([0-9a-f]+) <")


@dataclass(frozen=True)
class Loop:
    instructions: tuple[str, ...]

    def count(self, pattern: str) -> int:
        return sum(bool(re.match(pattern, instruction)) for instruction in self.instructions)

    @property
    def spills(self) -> int:
        """Vector loads and stores on the stack."""
        return self.count(r"(ld|st)\w+\s+[qdv{].*\[sp")

    def cycles(self, cpu: str) -> float:
        text = "\n".join(re.sub(r"[0-9a-f]+ <.*", "top", instruction) for instruction in self.instructions)
        command = [MCA, "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={_ITERATIONS}", "-json"]
        report = subprocess.run(command, input=f"top:\n{text}", text=True, capture_output=True, check=True)
        return json.loads(report.stdout)["CodeRegions"][0]["SummaryView"]["TotalCycles"] / _ITERATIONS


def inner_loops(object_file: Path) -> dict[str, list[Loop]]:
    """The loops that hold no other, by their function's name without namespaces."""
    listing = subprocess.check_output([OBJDUMP, "-dC", "--no-show-raw-insn", object_file], text=True)
    loops = {}
    for name, body in re.findall(r"^[0-9a-f]+ <(.*)>:\n((?: .*\n)+)", listing, re.MULTILINE):
        code = {int(address, 16): text for address, text in re.findall(r" *([0-9a-f]+):\t(.*)", body)}
        jumps = [(int(match[1], 16), end) for end, text in code.items() if (match := _BRANCH.match(text))]
        spans = [(start, end) for start, end in jumps if start <= end and start in code]
        loops[re.sub(r"(\w+|\(anonymous namespace\))::|^void ", "", name)] = [
            Loop(tuple(code[address] for address in range(start, end + 4, 4)))
            for start, end in spans
            if not any(start <= other <= stop < end for other, stop in spans)
        ]
    return loops
