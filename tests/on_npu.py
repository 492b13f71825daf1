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

NPU_TESTS = Path(__file__).with_name("npu")
# The only products that have no route.
CPU_REASONS = ("the product is empty", "scales that change along K", "weights hold an infinity or NaN")

target = None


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
    if uses_standin():
        lock = tempfile.NamedTemporaryFile()  # noqa: SIM115
        config.add_cleanup(lock.close)
        os.environ.update(standin.environment(*target.split(":")), TORCH_RKNN_LOCK=lock.name)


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
