"""aarch64, under QEMU unless this machine is one. `make test-arm` runs these."""

import os
import subprocess
import sys

import fresh_process
import machine
import pytest
import standin
import torch
import workloads

# What each core can run: a newer instruction in the baseline is SIGILL on the second.
KERNEL_SETS = {"cortex-a76": "portable neon neon-dot", "cortex-a53": "portable neon"}
CPUS = ["native"] if machine.IS_NATIVE else list(KERNEL_SETS)
PROGRAMS = sorted(source.stem for source in machine.ROOT.glob("tests/native/*.cpp"))


@pytest.fixture
def standin_variables(tmp_path):
    machine.prepare()
    runtime = str(standin.build(arch="aarch64"))
    return {"TORCH_RKNN_RUNTIME": runtime, "TORCH_RKNN_CHIP": "rk3588", "TORCH_RKNN_LOCK": f"{tmp_path}/lock"}


def output_of(*command, env=None):
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_core_without_torch(program, cpu, standin_variables):
    output = output_of(*machine.emulator(cpu), machine.build(program), env=os.environ | standin_variables)
    if program == "kernels" and not machine.IS_NATIVE:
        kernel_sets, digest = output.splitlines()
        assert kernel_sets.strip() == KERNEL_SETS[cpu]
        assert (
            digest
            == output_of(output_of(sys.executable, machine.ROOT / "csrc/build.py", program)).split()[-1]
        )


@torch.no_grad()
def test_each_architecture_replays_the_others_work(tmp_path, standin_variables):
    here, there = tmp_path / "here", tmp_path / "there"
    workloads.record(here)
    guest = fresh_process.start(
        workloads.exchange, str(here), str(there), env=standin_variables, python=machine.python()
    )
    architecture, replayed, npu_calls = fresh_process.result(guest)
    count = workloads.replay(there, 1e-5)
    assert architecture == "aarch64" and npu_calls > count
    assert set(replayed.values()) == {count}
    assert machine.IS_NATIVE or " ".join(replayed) == KERNEL_SETS["cortex-a76"] + " npu"
