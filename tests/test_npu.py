"""Runs tests through the stand-in. A process loads one runtime for good, so each run has its own."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import standin
from on_npu import NPU_TESTS, SUITES, TESTS

from torch_rknn import npu

RESULTS = NPU_TESTS / "test_npu_results.py"
RUNS = {"engine": ["--npu=rk3588", *sorted({*NPU_TESTS.glob("test_*.py")} - {RESULTS})]}
RUNS |= {
    f"{chip}-{sdk}": [f"--npu={chip}:{sdk}", RESULTS, *SUITES]
    for chip in standin.CHIPS
    for sdk in standin.SDKS
}


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", *arguments]
    env = os.environ | {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}  # runs share the cores
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.fixture(scope="module")
def started(request):
    """The runs that were selected, two at a time."""
    names = [item.callspec.params["name"] for item in request.session.items if "started" in item.fixturenames]
    pool = ThreadPoolExecutor(2)
    yield {name: pool.submit(run_pytest, *RUNS[name]) for name in names}
    pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("name", RUNS)
def test_through_the_stand_in(started, name):
    run = started[name].result()
    assert run.returncode == 0, run.stdout
    assert int(re.search(r"stand-in \S+: (\d+) runs", run.stdout)[1]) > 1000


@pytest.mark.parametrize("sanitizer", ["thread", "address"])
def test_threads_under_a_sanitizer(tmp_path, sanitizer):
    build = [sys.executable, TESTS.parent / "csrc" / "build.py", "npu_threads", "--sanitizer", sanitizer]
    program = subprocess.check_output(build, text=True).strip()
    env = standin.environment(run_us=200) | {
        "TORCH_RKNN_RUNTIME": str(standin.build(sanitizer=sanitizer)),
        "TORCH_RKNN_LOCK": str(tmp_path / "lock"),
    }
    assert subprocess.check_output([program], env=os.environ | env, text=True) == "75 passed, 0 failed\n"


def test_the_board_command_refuses_another_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_RKNN_ROOT", str(tmp_path))
    run = run_pytest("--npu=board")
    assert run.returncode == pytest.ExitCode.USAGE_ERROR and "No Rockchip NPU" in run.stdout


@pytest.mark.parametrize("chip", standin.CHIPS)
def test_the_manual_names_each_route(chip):
    manual = (TESTS.parent / "docs" / "npu.md").read_text()
    table = manual[manual.index("| Scheme |") :].split("\n\n")[0].splitlines()
    head, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table)
    (column,) = (index for index, chips in enumerate(head) if chip in chips)
    assert {row[0]: row[column] for row in rows} == npu.routes(chip)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_on_rk3588_the_npu_takes_prompts_and_the_cpu_single_rows(scheme):
    assert [npu.plan_linear(m, 2048, 2048, scheme, "rk3588").engine for m in (1, 128)] == ["cpu", "npu"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "gpu"}, "auto, cpu or npu, got 'gpu'"),
        ({"device": "cpu", "cores": [3]}, r"cores \(TORCH_RKNN_CORES\) from 0 to 2, got '3'"),
        ({"first_domain": 16}, "from 0 to 15, got '16'"),
        ({"min_rows": -1}, "min_rows .* got '-1'"),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(settings, message):
    before = npu.settings()
    with pytest.raises(RuntimeError, match=message):
        npu.configure(**settings)
    assert npu.settings() == before
