"""`pytest --npu=CHIP[:SDK]` runs tests with every product on the stand-in, and `--npu=board` on hardware.

A test then fails if a product goes to the CPU without cause, or if the stand-in sees a mistake.
"""

import gc
import os
import tempfile
from pathlib import Path

import pytest
import standin

import torch_rknn
from torch_rknn import npu

TESTS = Path(__file__).parent
NPU_TESTS = TESTS / "npu"
# With no files named, --npu runs these and NPU_TESTS.
SUITES = [TESTS / f"test_{name}.py" for name in ("matmul", "qmatmul", "linear")]
# The only products that have no route.
CPU_REASONS = ("the product is empty", "scales that change along K", "weights hold an infinity or NaN")

DRIVER = {"sys/class/drm/renderD129/device/uevent": "DRIVER=RKNPU\n"}
NODE = {"dev/dri/renderD129": ""}

target = None


def made_up_machine(root, files):
    """The variables that make a new process see a machine with these files, and detect its chip."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(text)
    return {"TORCH_RKNN_ROOT": str(root), "TORCH_RKNN_CHIP": "", "TORCH_RKNN_LOCK": str(root / "lock")}


def float_input_error():
    """The relative error of a float activation as the engine reads it: the NPU's are fp16."""
    return 2**-11 if target else 0


def uses_standin():
    return target not in (None, "board")


def pytest_addoption(parser):
    parser.addoption("--npu", metavar="CHIP[:SDK]|board", help="run every product on an NPU")


def pytest_configure(config):
    global target
    target = config.getoption("npu")
    config.addinivalue_line("markers", "cpu_only: is about the CPU engine, so --npu leaves it out")
    config.addinivalue_line("markers", "falls_back: sends products to the CPU on purpose")
    config.addinivalue_line("markers", "standin: needs the stand-in, so --npu=board leaves it out")
    if target:
        os.environ.update(TORCH_RKNN_DEVICE="auto", TORCH_RKNN_MIN_ROWS="1")
        if config.args_source != config.ArgsSource.ARGS:
            config.args = [str(path) for path in (*SUITES, NPU_TESTS)]
    if target == "board" and not (diagnosis := npu.diagnose()).cores:
        raise pytest.UsageError(f"--npu=board needs a working NPU:\n{diagnosis}")
    if uses_standin():
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        chip, *sdk = target.split(":")
        board = {"proc/device-tree/compatible": f"maker,board\0rockchip,{chip}\0"} | DRIVER | NODE
        # The evidence on a mixed type's tile goes both ways, so each generation takes one reading.
        readings = {"f16_noise": 1, "limit_n": 1, "mixed_tile_of_b": int(sdk == ["2.0"])}
        os.environ.update(standin.environment(chip, *sdk, **readings))
        os.environ.update(made_up_machine(Path(folder.name), board))


def pytest_ignore_collect(collection_path):
    return True if collection_path == NPU_TESTS and not target else None


def is_wanted(item):
    if item.get_closest_marker("cpu_only") or (item.get_closest_marker("standin") and not uses_standin()):
        return False
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("kernel_set", torch_rknn.kernel_set()) == torch_rknn.kernel_set()


def pytest_collection_modifyitems(config, items):
    if target:
        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)
        gc.freeze()  # or each fresh engine would wait for a collection through all of torch


@pytest.fixture(autouse=True)
def on_the_npu(request):
    if not target:
        yield
        return
    npu.clear_report()
    with npu.using():
        yield
    if not request.node.get_closest_marker("falls_back"):
        report = npu.report()
        assert not report.unavailable
        for entry in report.entries:
            assert entry.engine == "npu" or any(text in entry.reason for text in CPU_REASONS), entry
    if uses_standin():
        counters = standin.counters()
        assert counters["violations"] == counters["unsafe_shapes"] == 0


@pytest.fixture
def fresh_engine():
    """An engine that holds nothing and has checked nothing, and a stand-in that the test may change."""
    gc.collect()
    npu.reset()
    yield
    if uses_standin():
        standin.restore()
    npu.reset()


def pytest_terminal_summary(terminalreporter):
    if uses_standin():
        terminalreporter.write_line(f"stand-in {target}: {standin.counters()['runs']} runs")
