"""The harness's arithmetic and fairness. No test here depends on how fast anything is."""

import hashlib
import json
import threading
from types import SimpleNamespace

import pytest
import torch
from command_line import error_of, json_of, torch_rknn_command

from torch_rknn.bench import Comparison, Figure, race, timing
from torch_rknn.bench.results import summarize
from torch_rknn.bench.suites import _linear_peers, linear, select


def test_summaries_are_geometric_means_and_judge_the_mean_or_the_worst():
    def cases(group, **options):
        return [Comparison(group, f"{s}", "peer", 1.0, s, target=1.5, **options) for s in (8.0, 0.5)]

    by_mean, by_worst = summarize([*cases("a"), Figure("other", 1), *cases("b", every_case=True)])
    assert (by_mean.mean, by_mean.worst, by_mean.worst_case) == (pytest.approx(2), 0.5, "0.5")
    assert (by_mean.met, by_worst.met) == (True, False)
    assert [Figure("f", value, at_least=1, at_most=2).met for value in (0, 1, 3)] == [False, True, False]


def test_race_takes_turns_and_ignores_the_first_call_and_an_outlier(monkeypatch):
    clock, order = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(timing, "_await_idle_threads", lambda: None)

    def contender(name, *durations):
        remaining = iter(durations)

        def call():
            order.append(name)
            clock.now += next(remaining)

        return call

    seconds = race({"a": contender("a", 50, 1, 9, 1), "b": contender("b", 50, 2, 2, 2)}, rounds=3)
    assert (seconds, "".join(order)) == ({"a": 1, "b": 2}, "abababab")


def test_a_turn_waits_for_a_thread_that_still_runs(monkeypatch):
    monkeypatch.setattr(timing, "_SPIN_LIMIT_SECONDS", 600)
    # Hashing frees the GIL.
    spinner = threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 2_000_000))
    spinner.start()
    while not timing._other_thread_runs():
        assert spinner.is_alive()
    spinner.join(0.02)
    timing._await_idle_threads()
    spinner.join(0.05)
    assert not spinner.is_alive()


def test_selection_of_suites_and_parts():
    assert select(["linear.call", "linear.swap"]) == {"linear": ["call", "swap"]}
    assert select(["linear.call", "linear"]) == {"linear": []}
    assert "expected one of" in error_of("bench", "nothing")
    assert "peers, sweep" in error_of("bench", "linear.nothing")
    assert "KxN" in error_of("bench", "linear", "--shape", "64")
    assert "w8a8" in error_of("bench", "linear", "--scheme", "w3a3")


def test_the_linear_suite_runs_every_peer_and_draws_a_chart(tmp_path, monkeypatch):
    monkeypatch.setattr(_linear_peers, "uncached_bytes", lambda: 20_000)
    options = ["--quick", "--shape=128x64", "--rows=1", "--engine=cpu", f"--chart={tmp_path}/chart.svg"]
    rows = json_of("bench", "linear", *options)["suites"]["linear on cpu"]["comparisons"]
    expected = {peer.name for peers in linear._PEERS.values() for peer in peers}
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        expected.remove("FBGEMM fp16")
    assert {row["peer"] for row in rows} == expected | {"hardware limit", "torch fp32", "nn.Linear"}
    assert "w4a8, 1 row / MatMulNBits 4-bit" in (tmp_path / "chart.svg").read_text()


def test_a_peer_that_is_not_installed_is_skipped(monkeypatch):
    monkeypatch.setattr(linear, "find_spec", lambda name: None)
    options = ["--quick", "--shape", "64x64", "--rows", 32, "--scheme", "w4a8", "--engine", "cpu"]
    (suite,) = json_of("bench", "linear.peers", *options)["suites"].values()
    assert "onnxruntime" in suite["skipped"][0]["reason"]
    assert {row["peer"] for row in suite["comparisons"]} == {"hardware limit"}


def test_a_contender_with_a_wrong_answer_is_not_timed(monkeypatch):
    ours = _linear_peers.ours
    monkeypatch.setattr(_linear_peers, "ours", lambda weight, scheme: ours(2 * weight, scheme))
    options = ["--shape", "64x64", "--rows", "32", "--scheme", "w8a16"]
    with pytest.raises(RuntimeError, match="ours is wrong by 100%"):
        json_of("--traceback", "bench", "linear.peers", *options)


def test_a_failed_suite_fails_the_run_but_spares_the_others(tmp_path):
    status, out, err = torch_rknn_command(
        "bench", "command.convert", "linear.call", "--model", tmp_path, "--json"
    )
    failed, spared, *_ = json.loads(out)["suites"].values()
    assert status == 1 and "config.json" in err.splitlines()[-1]
    assert "config.json" in failed["skipped"][0]["reason"] and spared["comparisons"]


def test_the_memory_probe_reads_every_cache_line(kernel_set):
    buffer = torch.zeros(8192, dtype=torch.int8)
    for line in range(0, len(buffer), 64):
        buffer[line] = 1
        assert torch.ops.rknn_probe.read(buffer) == 1
        buffer[line] = 0
