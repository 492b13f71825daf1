"""Limits, other processes, fork and exit. Most of these need a process of their own."""

import atexit
import contextlib
import multiprocessing
import os
import resource
import sys
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor

import fresh_process
import pytest
import standin
import torch
from engines import assert_same_bits, on_cpu, on_npu
from layer_checks import SCHEMES, packed_linear
from on_npu import DRIVER, NODE, made_up_machine

import torch_rknn
from torch_rknn import npu

# Its children have imported the package and decided nothing yet, which saves seconds on each.
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["torch_rknn", "pytest", "transformers.models.llama.modeling_llama"])


def call_under(env, function, *arguments):
    os.environ.update(env)
    return function(*arguments)


def in_new_processes(*calls):
    """Runs each (env, function, *arguments) in a process of its own, all at once."""
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, SERVER)) for _ in calls]
        futures = [pool.submit(call_under, *call) for pool, call in zip(pools, calls, strict=True)]
        return [future.result() for future in futures]


def prompts_under_a_limit(hard_limit):
    from tiny_models import tiny_model  # here, so that other processes need not import transformers

    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard_limit))
    sizes = {"hidden_size": 96, "intermediate_size": 96, "num_attention_heads": 2, "head_dim": 48}
    model = torch_rknn.swap_linear(tiny_model("llama", num_hidden_layers=32, **sizes))
    tokens = torch.randint(256, (1, 200))
    for length in range(1, 201):
        run = assert_same_bits if length % 20 == 1 else on_npu
        run(lambda ids: model(ids, use_cache=False).logits, tokens[:, :length])
    for _ in range(100):  # the program can still open files of its own
        os.dup(0)
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0], npu.report().contexts


def test_32_layers_and_200_lengths_under_1024_descriptors():
    hard_limits = [resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1024]
    results = [in_new_processes(({}, prompts_under_a_limit, limit))[0] for limit in hard_limits]
    (raised, kept), (fixed, pooled) = results
    assert fixed == 1024 and pooled < 512
    if npu.diagnose().cores == 3:  # fewer cores need too few contexts to press on the limit
        assert raised > 1024 and kept >= 32 * 7 * 3


def with_one_descriptor_left():
    layer, x = packed_linear(64, 96), torch.randn(4, 64)
    expected = on_cpu(layer, x)
    on_npu(packed_linear(32, 32), x[:, :32])
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(0))
    os.close(taken[0])
    assert torch.equal(layer(x), expected)
    return standin.counters()["violations"]


@pytest.mark.standin
def test_the_runtime_is_never_called_without_enough_descriptors():
    assert in_new_processes(({}, with_one_descriptor_left)) == [0]


def take_turns(barrier):
    layer, x = packed_linear(64, 96), torch.randn(4, 64)
    barrier.wait(600)
    for _ in range(100):
        assert_same_bits(layer, x)
        assert_same_bits(packed_linear(64, 32), x)
    return standin.counters()["collisions"]


@pytest.mark.standin
@pytest.mark.parametrize("locks", [("one", "one"), ("one", "other")])
def test_processes_in_different_domains_take_turns_by_the_lock(tmp_path, locks):
    env = standin.environment(witness=tmp_path / "witness", run_us=2000)
    envs = [
        env | {"TORCH_RKNN_FIRST_DOMAIN": str(domain), "TORCH_RKNN_LOCK": str(tmp_path / lock)}
        for domain, lock in enumerate(locks)
    ]
    with SERVER.Manager() as manager:
        barrier = manager.Barrier(2)
        collisions = sum(in_new_processes(*((env, take_turns, barrier) for env in envs)))
    assert (collisions == 0) == (locks[0] == locks[1])


def in_a_child(function):
    context = multiprocessing.get_context("fork")
    child = context.Process(target=function)
    child.start()
    child.join(600)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_forked_child_goes_on_with_the_cpu(scheme):
    layers, x = [packed_linear(128, 96, scheme)], torch.randn(4, 128)
    expected, before = on_cpu(layers[0], x), on_npu(layers[0], x)

    def child():
        torch.set_num_threads(1)
        assert torch.equal(layers[0](x), expected)
        assert "forked" in npu.report().unavailable
        with pytest.raises(RuntimeError, match=r"forked.*spawn"):
            on_npu(layers[0], x)
        layers[0] = packed_linear(128, 96, scheme)  # frees the parent's layer, here
        layers[0](x)

    in_a_child(child)
    assert torch.equal(on_npu(layers[0], x), before)


def test_a_child_keeps_weights_that_its_parent_frees():
    layers, x = [packed_linear(128, 96), packed_linear(128, 96)], torch.randn(4, 128)
    expected, context = on_npu(layers[0], x), multiprocessing.get_context("fork")
    replaced = context.Event()
    child = context.Process(target=lambda: (replaced.wait(), sys.exit(not layers[0](x).equal(expected))))
    child.start()
    layers[0] = None
    layers[0] = packed_linear(128, 96)
    replaced.set()
    child.join(600)
    assert child.exitcode == 0


def keep_busy(layer, x, stop):
    while not stop.is_set():
        layer(x)


def test_a_fork_during_another_threads_product():
    layer, x, stop = packed_linear(256, 256), torch.randn(16, 256), threading.Event()
    expected = on_npu(layer, x)
    thread = threading.Thread(target=keep_busy, args=(layer, x, stop))
    thread.start()
    try:
        for _ in range(10):
            in_a_child(lambda: sys.exit(not layer(x).equal(expected)))
    finally:
        stop.set()
        thread.join()


LAYERS = []


def leave_layers_behind():
    x = torch.randn(4, 128)
    atexit.register(lambda: LAYERS[0](x).equal(expected) or os._exit(3))
    LAYERS.extend(packed_linear(128, 96, scheme) for scheme in SCHEMES)
    expected, *_ = (on_npu(layer, x) for layer in LAYERS)
    if os.fork() == 0:
        sys.exit()  # through every exit handler, which multiprocessing skips
    return os.wait()[1]


def test_exit_with_layers_alive_in_parent_and_child():
    assert fresh_process.call(leave_layers_behind, env={}) == 0


def what_is_said(drops_root):
    """The warnings of `auto`, the error of `npu`, and the diagnosis."""
    if drops_root and os.getuid() == 0:
        os.setresuid(65534, 0, 0)  # the real user is the one whose access is checked
    original, x = torch.nn.Linear(64, 96), torch.randn(4, 64)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        layer = torch_rknn.Linear.from_float(original)
        for _ in range(2):
            torch.testing.assert_close(layer(x), original(x), rtol=0, atol=0.05)
    with pytest.raises(RuntimeError) as error:
        on_npu(layer, x)
    return [str(warning.message) for warning in said], str(error.value), str(npu.diagnose())


BOARD = {"proc/device-tree/compatible": "radxa,rock-5a\0rockchip,rk3588s\0"}
SYSFS_ONLY = {name: f"{text}OF_COMPATIBLE_0=rockchip,rk3588-rknpu\n" for name, text in DRIVER.items()}
ROCKET = {"sys/class/accel/accel0/device/uevent": "DRIVER=rocket\n"}
# The files of a made-up board, its runtime, and the cause and the remedy that must be named.
SET_UPS = {
    "no library": (BOARD | DRIVER | NODE, None, ["cannot load librknnrt", "TORCH_RKNN_RUNTIME"]),
    "old library": (BOARD | DRIVER | NODE, "1.6", ["too old", "2.3.2"]),
    "no driver": (BOARD, "2.3", ["no rknpu driver", "kernel"]),
    "rocket": (BOARD | ROCKET, "2.3", ["rocket", "Rockchip's 5.10 or 6.1 kernel"]),
    "container": (SYSFS_ONLY, "2.3", ["renderD129 is missing", "--device"]),
    "no permission": (BOARD | DRIVER | NODE, "2.3", ["no permission", "usermod"]),
    "unknown chip": ({}, "2.3", ["which Rockchip chip", "TORCH_RKNN_CHIP"]),
}


def without_a_device(root, files, runtime):
    return made_up_machine(root, files) | {"TORCH_RKNN_RUNTIME": str(runtime), "RKNN_STANDIN": "no_device=1"}


@pytest.mark.standin
@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_board_that_is_set_up_wrongly(tmp_path, set_up):
    files, sdk, phrases = SET_UPS[set_up]
    env = without_a_device(tmp_path, files, standin.build(sdk) if sdk else tmp_path / "librknnrt.so")
    if set_up == "no permission":
        (tmp_path / "dev/dri/renderD129").chmod(0)
    [((warning,), error, diagnosis)] = in_new_processes((env, what_is_said, set_up == "no permission"))
    for text in (warning, error, diagnosis):
        assert all(phrase in text for phrase in phrases), text


@pytest.mark.standin
def test_another_machine_gets_no_warning(tmp_path):
    env = without_a_device(tmp_path, {"proc/device-tree/compatible": "brcm,bcm2712\0"}, "")
    [(said, error, _)] = in_new_processes((env, what_is_said, False))
    assert said == [] and "no Rockchip NPU" in error
