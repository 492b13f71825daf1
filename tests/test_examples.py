"""The examples, run as a user would run them. Servers and process groups stay on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from chat_model import continuation, load_packed, save_chat_model
from command_line import json_of

import torch_rknn

EXAMPLES = Path(__file__).parents[1] / "examples"
PROMPT = "u:Hi<end>a:"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("float"))


@contextmanager
def running(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.terminate()


def output_of(process):
    out, _ = process.communicate(timeout=900)
    assert process.returncode == 0
    return out


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_raw_operators():
    with running("raw_operators.py") as process:
        first, *rest = output_of(process).splitlines()
    assert float(first.split()[-1]) < 0.1
    assert [line.split()[-1] for line in rest[:3]] == ["True"] * 3


def test_swapped_llm(folder):
    with running("swapped_llm.py", "Hi", "--model", folder, "--max-new-tokens", 12) as process:
        out = output_of(process)
    assert f"> Hi\n{continuation(load_packed(folder), folder, PROMPT, 12)}\n" in out
    assert "Prefill:" in out and "Decode:" in out


def test_compiled_llm(folder):
    with running("compiled_llm.py", "Hi", "--model", folder) as process:
        answer = output_of(process).split(" tokens per second\n")[3]
    # Fused kernels round differently, and a random model soon makes much of that.
    assert answer.startswith(continuation(load_packed(folder, calibration=True), folder, PROMPT, 6))


def test_two_boards_hold_half_each_and_answer_as_one(folder, tmp_path):
    address = f"file://{tmp_path}/rendezvous"
    with (
        running("two_boards.py", 0, address, "Hi", "--model", folder) as first,
        running("two_boards.py", 1, address, "--model", folder) as second,
    ):
        (size, answer), other_size = output_of(first).split("\n", 1), output_of(second)
    whole = load_packed(folder)
    assert answer == continuation(whole, folder, PROMPT, 64) + "\n"
    sizes = [float(line.split()[3]) * 1e6 for line in (size, other_size)]
    assert sum(sizes) == pytest.approx(torch_rknn.report(whole).bytes, rel=0.02)
    assert sizes[1] == pytest.approx(torch_rknn.report(whole.model.layers).bytes / 2, rel=0.02)


def test_transformers_serves_a_packed_model(folder, tmp_path):
    json_of("convert", folder, packed := tmp_path / "packed", "--scheme", "w4a8", "--no-calibrate")
    port = free_port()
    body = {"model": str(packed), "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body | {"temperature": 0}).encode(),
        {"Content-Type": "application/json"},
    )
    with running("serve.py", packed, "--host", "127.0.0.1", "--port", port) as server:
        while not is_listening(port):
            assert server.poll() is None
            time.sleep(0.5)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=900) as response:
            answer = json.load(response)["choices"][0]["message"]["content"]
    assert answer.strip() == continuation(load_packed(folder, "w4a8"), folder, PROMPT, 12).strip()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
