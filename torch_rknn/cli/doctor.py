"""`torch-rknn doctor`."""

import os
import platform
import resource
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import typer

import torch_rknn
from torch_rknn import npu
from torch_rknn.bench.machine import cpu_name
from torch_rknn.cli.output import AsJson, print_json
from torch_rknn.cores import big_cores, little_cores
from torch_rknn.npu import Problem
from torch_rknn.schemes import SCHEMES

_GOVERNORS = ("sys/devices/system/cpu/cpufreq/policy*/scaling_governor", "sys/class/devfreq/*/governor")
_CLOCKS_THAT_MATTER = ("policy", "npu", "dmc")  # dmc is the DRAM controller
_ROOMY_DESCRIPTOR_LIMIT = 4096


def _governors() -> dict[str, str]:
    root = Path(os.environ.get("TORCH_RKNN_ROOT") or "/")
    governors = {}
    for file in sorted(file for pattern in _GOVERNORS for file in root.glob(pattern)):
        if any(clock in file.parent.name for clock in _CLOCKS_THAT_MATTER):
            with suppress(OSError):  # the policy of an offline core cannot be read
                governors[f"/{file.relative_to(root)}"] = file.read_text().strip()
    return governors


def _system() -> dict[str, Any]:
    packages = ("torch_rknn", "torch", "transformers")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return {
        "versions": {name: d.version for name in packages for d in metadata.distributions(name=name)},
        "python": platform.python_version(),
        "system": platform.platform(),
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9, 1),
        "cpu": cpu_name(),
        "big_cores": big_cores(),
        "little_cores": little_cores(),
        "threads": torch.get_num_threads(),
        "kernel_set": torch_rknn.kernel_set(),
        "descriptor_limit": {"soft": soft, "hard": hard},
        "governors": _governors(),
        "settings": {name: value for name, value in os.environ.items() if name.startswith("TORCH_RKNN_")},
    }


@torch.no_grad()
def _check_cpu(scheme: str) -> str:
    """A packed layer against a float64 product with its own weights, on the one-row and many-row paths."""
    with torch.random.fork_rng(devices=[]), npu.using(device="cpu"):
        torch.manual_seed(0)
        layer = torch_rknn.Linear.from_float(torch.nn.Linear(200, 72, bias=False), scheme)
        x = torch.randn(40, 200)
        expected = x.double() @ layer.weight.double().T
        actual = torch.cat([layer(x[:1]), layer(x[1:])])
    error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    return "ok" if error < 0.03 else f"wrong by {error:.0%}"  # 8-bit activations lose about 1%


def _advice(system: dict[str, Any]) -> list[Problem]:
    """What costs a board speed or space, but breaks nothing."""
    advice = []
    if slow := [
        path for path, name in system["governors"].items() if name not in ("performance", "userspace")
    ]:
        cause = "some clocks are not held at their highest, which slows inference"
        advice.append(Problem(cause, f"echo performance | sudo tee {' '.join(slow)}"))
    if 0 <= (hard := system["descriptor_limit"]["hard"]) < _ROOMY_DESCRIPTOR_LIMIT:
        cause = f"the hard limit of {hard} descriptors makes large models share NPU contexts, which is slower"
        advice.append(Problem(cause, "raise nofile in /etc/security/limits.conf, or with docker's --ulimit"))
    if torch.version.cuda:
        remedy = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cpu"
        advice.append(Problem("this is torch's CUDA build, which wastes gigabytes on a board", remedy))
    return advice


def _text(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{name} {item}" for name, item in value.items()]
    return (", ".join(map(str, value)) or "none") if isinstance(value, list) else str(value)


def doctor(as_json: AsJson = False) -> None:
    """Check this machine, and print what a bug report needs. Changes nothing."""
    system = _system()  # before the engine raises this process's descriptor limit
    cpu_checks = {scheme: _check_cpu(scheme) for scheme in SCHEMES}
    diagnosis = npu.diagnose()
    remedy = "set TORCH_RKNN_ISA=portable, and report this output as a bug"
    cpu_problems = [
        Problem(f"{name} on the CPU is {v}", remedy) for name, v in cpu_checks.items() if v != "ok"
    ]
    problems = cpu_problems + diagnosis.problems
    advice = _advice(system) if diagnosis.chip else []

    if as_json:
        facts = {name: value for name, value in asdict(diagnosis).items() if name != "problems"}
        findings = {"problems": [p._asdict() for p in problems], "advice": [p._asdict() for p in advice]}
        print_json({**system, "cpu_checks": cpu_checks, "npu": facts, **findings})
    else:
        governors = {Path(path).parent.name: name for path, name in system["governors"].items()}
        for name, value in (system | {"governors": governors, "cpu_checks": cpu_checks}).items():
            print(f"{name.replace('_', ' '):<18}{_text(value)}")
        print(f"\n{diagnosis}\n")
        for kind, found in (("Problem", cpu_problems), ("Advice", advice)):
            for finding in found:
                print(f"{kind}: {finding.cause}\n  Remedy: {finding.remedy}")
        print(f"Problems found: {len(problems) or 'none'}")
    if problems:
        raise typer.Exit(1)
