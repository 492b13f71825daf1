"""Made-up topologies on real cores. native/big_little.cpp covers the workers of an eight-core board."""

import os
import threading
import time

import fresh_process
import pytest
import torch

import torch_rknn
from torch_rknn import cores
from torch_rknn.packing import pack_weight

ALLOWED = sorted(os.sched_getaffinity(0))
pytestmark = pytest.mark.skipif(len(ALLOWED) < 2, reason="needs two cores")


def topology(root, capacities):
    for cpu in range(ALLOWED[-1] + 1):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        folder.mkdir(parents=True)
        (folder / "cpu_capacity").write_text(f"{capacities.get(cpu, 1024)}\n")
    return {"TORCH_RKNN_ROOT": str(root), "TORCH_RKNN_DEVICE": "cpu"}


def masks():
    return sorted({tuple(sorted(os.sched_getaffinity(int(t)))) for t in os.listdir("/proc/self/task")})


def set_up():
    torch.set_num_threads(8)
    torch.ones(1 << 20).sum()  # starts the pool
    found = [cores.big_cores(), cores.little_cores()]
    return [*found, torch_rknn.use_big_cores(), masks(), torch.get_num_threads()]


def test_use_big_cores_confines_every_thread(tmp_path):
    little, *big = ALLOWED
    outcome = fresh_process.call(set_up, env=topology(tmp_path, {little: 414}))
    assert outcome == [big, [little], big, [big], min(8, len(big))]


def test_cores_that_differ_a_little_are_left_alone(tmp_path):
    outcome = fresh_process.call(set_up, env=topology(tmp_path, {ALLOWED[0]: 1002}))
    assert outcome == [ALLOWED, [], ALLOWED, [ALLOWED], 8]


def watch_products(little, big):
    """The masks that this thread had during products that began on the little core, and after."""
    x = torch.ones(512, 2048)
    blob = pack_weight(x, "w8a8")
    caller, seen = threading.get_native_id(), set()

    def watch():
        while (big,) not in seen:
            seen.add(tuple(os.sched_getaffinity(caller)))
            time.sleep(0.001)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    for _ in range(200):
        os.sched_setaffinity(0, {little})
        os.sched_setaffinity(0, {little, big})
        torch.ops.rknn.linear(x, blob, None, 512)
        if not watcher.is_alive():
            break
    return (big,) in seen, sorted(os.sched_getaffinity(0))


def test_a_product_leaves_a_little_core_and_restores_the_mask(tmp_path):
    little, big = ALLOWED[:2]
    outcome = fresh_process.call(watch_products, little, big, env=topology(tmp_path, {little: 414}))
    assert outcome == [True, [little, big]]
