import json
import os
import resource
import subprocess
import sys

import standin
from command_line import json_of, torch_rknn_command

import torch_rknn


def doctor_on_a_board(root, governor="performance", descriptors=None, **faults):
    files = {
        "proc/device-tree/compatible": "radxa,rock-5b\0rockchip,rk3588\0",
        "sys/class/drm/renderD129/device/uevent": "DRIVER=RKNPU\n",
        "dev/dri/renderD129": "",
        "sys/devices/system/cpu/cpufreq/policy4/scaling_governor": "performance\n",
        "sys/class/devfreq/fb000000.gpu/governor": "simple_ondemand\n",
        "sys/class/devfreq/dmc/governor": f"{governor}\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    result = subprocess.run(
        [sys.executable, "-m", "torch_rknn", "doctor", "--json"],
        env=os.environ | standin.environment("rk3588", **faults) | {"TORCH_RKNN_ROOT": str(root)},
        preexec_fn=descriptors and (lambda: resource.setrlimit(resource.RLIMIT_NOFILE, descriptors)),
        stdout=subprocess.PIPE,
    )
    assert {str(f.relative_to(root)): f.read_text() for f in root.rglob("*") if f.is_file()} == files
    return result.returncode, json.loads(result.stdout)


def test_this_machine_passes_the_cpu_checks():
    report = json_of("doctor")
    assert report["kernel_set"] == torch_rknn.kernel_set()
    assert report["cpu_checks"] == dict.fromkeys(["w8a8", "w4a8", "fp16", "w8a16", "w4a16"], "ok")


def test_a_wrong_cpu_result_is_a_problem(monkeypatch):
    forward = torch_rknn.Linear.forward
    monkeypatch.setattr(torch_rknn.Linear, "forward", lambda layer, x: forward(layer, x) / 2)
    status, out, _ = torch_rknn_command("doctor")
    assert status == 1
    assert "Problem: w4a8 on the CPU is wrong by 50%\n  Remedy: set TORCH_RKNN_ISA" in out


def test_a_healthy_board(tmp_path):
    status, report = doctor_on_a_board(tmp_path)
    assert (status, report["npu"]["chip"], report["npu"]["cores"]) == (0, "rk3588", 3)
    assert set(report["npu"]["checks"].values()) == {"ok"}
    assert report["problems"] == []
    assert not any("clocks" in advice["cause"] for advice in report["advice"])


def test_slow_settings_get_advice_but_pass(tmp_path):
    status, report = doctor_on_a_board(tmp_path, "dmc_ondemand", (512, 1024))
    assert (status, report["descriptor_limit"]) == (0, {"soft": 512, "hard": 1024})
    assert report["advice"][0]["remedy"] == "echo performance | sudo tee /sys/class/devfreq/dmc/governor"
    assert "1024 descriptors" in report["advice"][1]["cause"]


def test_an_npu_that_returns_zeros_fails_with_a_remedy(tmp_path):
    status, report = doctor_on_a_board(tmp_path, zero_types=0xFFFF)
    assert status == 1
    assert "ok" not in report["npu"]["checks"].values()
    assert report["problems"] and all(problem["remedy"] for problem in report["problems"])
