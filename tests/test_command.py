"""`generate`, `convert` and `eval`, against transformers and torch on the same tiny model."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from chat_model import CONTEXT, continuation, load_packed, save_chat_model
from command_line import error_of, json_of, torch_rknn_command
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase, T5Config

TEXT = "A board on the desk hums along.\nIt answers slowly, but it answers.\n" * 3
EAGER = ("--no-compile", "-n", 12)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("float"))


@pytest.fixture(scope="module")
def packed(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("packed")  # empty, so it may be taken
    json_of("convert", folder, out, "--scheme", "w4a8", "--no-calibrate")
    return out


@pytest.fixture(scope="module")
def says(folder):
    model = load_packed(folder)
    return lambda text, count=12: continuation(model, folder, text, count)


@pytest.fixture
def text_file(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    return path


def test_generate_streams_the_answer_and_keeps_rates_off_stdout(folder, says):
    status, out, err = torch_rknn_command("generate", folder, "Hi", "-n", 12)
    assert (status, out) == (0, says("u:Hi<end>a:") + "\n")
    assert "prefill 7 tokens at" in err and "decode 12 tokens at" in err and "compiled in" in err


@pytest.mark.parametrize(
    "arguments, piped, prompt",
    [
        ([], b"Hi\n", "u:Hi<end>a:"),
        ([], b"\xef\xbb\xbfHi\r\nthere\r\n", "u:Hi\nthere<end>a:"),
        (["Sum up"], b"this\n", "u:Sum up\n\nthis<end>a:"),
        (["Hi"], b"", "u:Hi<end>a:"),
        (["Hi", "--system", "Be brief"], None, "s:Be brief<end>u:Hi<end>a:"),
        (["Once upon", "--raw"], None, "Once upon"),
    ],
)
def test_generate_builds_the_prompt(folder, says, arguments, piped, prompt):
    assert json_of("generate", folder, *arguments, *EAGER, piped=piped)["text"] == says(prompt)


def test_chat_remembers_until_cleared_and_survives_a_refused_turn(folder, says):
    typed = f"Hi\n{'x' * CONTEXT}\nMore\n/clear\nMore\n/exit\nUnheard\n"
    status, out, err = torch_rknn_command("generate", folder, *EAGER, typed=typed)
    first = says("u:Hi<end>a:")
    second, alone = says(f"u:Hi<end>a:{first}<end>u:More<end>a:"), says("u:More<end>a:")
    assert second != alone
    assert (status, out) == (0, f"> {first}\n> > {second}\n> > {alone}\n> ")
    assert f"context holds {CONTEXT}" in err


def test_chat_forgets_the_oldest_exchange_when_the_context_is_full(folder, says):
    long = "y" * (CONTEXT - 30)
    _, out, err = torch_rknn_command("generate", folder, *EAGER, typed=f"{long}\nAnd what now?\n")
    assert "forgetting" in err
    assert out.endswith(says("u:And what now?<end>a:") + "\n> ")


def test_generate_stops_at_the_end_of_the_context(folder):
    result = json_of("generate", folder, "x" * (CONTEXT - 5), "--raw", *EAGER)
    assert (result["new_tokens"], result["cut_short"]) == (5, True)


def test_sampling_follows_the_model_and_the_seed(folder, says, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "sampling")
    (copy / "generation_config.json").write_text('{"do_sample": true, "temperature": 2.0}')
    texts = [json_of("generate", copy, "Hi", "--seed", seed, *EAGER)["text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert json_of("generate", copy, "Hi", "--temperature", 0, *EAGER)["text"] == says("u:Hi<end>a:")
    assert json_of("generate", folder, "Hi", "--top-k", 40, "--seed", 1, *EAGER)["text"] != says(
        "u:Hi<end>a:"
    )


def test_a_converted_folder_is_whole_and_generates(folder, packed):
    expected = continuation(load_packed(folder, "w4a8"), folder, "u:Hi<end>a:", 12)
    assert json_of("generate", packed, "Hi", *EAGER)["text"] == expected
    assert len({file.stat().st_mode for file in packed.iterdir()}) == 1


@pytest.mark.parametrize("feedback", [False, True])
def test_convert_calibrates_on_the_given_text(folder, text_file, tmp_path, feedback):
    options = ["--text", text_file, "--tokens", 100, "--exclude", "lm_head", *["--error-feedback"] * feedback]
    result = json_of("convert", folder, tmp_path / "a/b", "-s", "w4a8", *options)
    assert "lm_head.weight" in result["left"]
    ids = AutoTokenizer.from_pretrained(folder)(TEXT[:100], return_tensors="pt")["input_ids"]
    expected = load_packed(folder, "w4a8", calibration=[ids], exclude="lm_head", error_feedback=feedback)
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path / "a/b")(ids).logits, expected(ids).logits
    )


def test_convert_calibrates_by_default(folder, packed, tmp_path):
    json_of("convert", folder, tmp_path / "out", "-s", "w4a8")
    assert (tmp_path / "out/model.safetensors").read_bytes() != (packed / "model.safetensors").read_bytes()


def test_convert_never_touches_an_existing_model(folder, packed):
    for out in (folder, packed, packed / "config.json"):
        before = {file: file.read_bytes() for file in [*folder.iterdir(), *packed.iterdir()]}
        assert "already exists" in error_of("convert", folder, out)
        assert before == {file: file.read_bytes() for file in [*folder.iterdir(), *packed.iterdir()]}


def test_a_failed_write_leaves_nothing(folder, tmp_path):
    """A limit on file sizes fails a write midway, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        error = error_of("convert", folder, tmp_path / "out", "--no-calibrate")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not write" in error and "too large" in error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(folder, tmp_path, monkeypatch, number):
    def interrupt(_, work, **options):
        assert Path(work, "model.safetensors").exists() and not (tmp_path / "out").exists()
        os.kill(os.getpid(), number)

    monkeypatch.setattr(PreTrainedTokenizerBase, "save_pretrained", interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    outcome = torch_rknn_command("convert", folder, tmp_path / "out", "--no-calibrate")
    signal.signal(signal.SIGINT, before)
    assert outcome.status == 128 + number
    assert not list(tmp_path.iterdir())


def test_eval_matches_a_direct_computation(folder, packed, text_file):
    result = json_of("eval", packed, "--original", folder, "--text", text_file, "--tokens", 100)
    ids = AutoTokenizer.from_pretrained(folder)(TEXT[:100], return_tensors="pt")["input_ids"]
    with torch.no_grad():
        want, got = (AutoModelForCausalLM.from_pretrained(f)(ids, labels=ids) for f in (folder, packed))
    p, q = (torch.distributions.Categorical(logits=output.logits) for output in (want, got))
    assert result["tokens"] == 100
    assert result["kl"] == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-3)
    assert result["top1_agreement"] == pytest.approx((p.mode == q.mode).float().mean().item())
    assert result["perplexity"] == pytest.approx(got.loss.exp().item(), rel=1e-3)
    assert result["original_perplexity"] == pytest.approx(want.loss.exp().item(), rel=1e-3)


def test_eval_packs_a_float_model_and_reads_windows_text(folder, text_file, tmp_path):
    (windows := tmp_path / "windows.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    outputs = [
        torch_rknn_command("eval", folder, "--text", f, "--no-calibrate").out for f in (text_file, windows)
    ]
    assert outputs[0] == outputs[1]
    assert f" {len(TEXT)}\n" in outputs[0] and "KL divergence" in outputs[0] and "_proj" in outputs[0]


def test_bad_requests_get_one_line(folder, packed, text_file, tmp_path):
    T5Config(architectures=["T5ForConditionalGeneration"]).save_pretrained(t5 := tmp_path / "t5")
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tok*"))
    cut = shutil.copytree(packed, tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 20_000)
    (utf16 := tmp_path / "utf16.txt").write_text(TEXT, encoding="utf-16")
    (empty := tmp_path / "empty.txt").touch()
    out = tmp_path / "out"
    for arguments, cause in [
        (["generate", tmp_path / "nothing", "Hi"], "does not exist"),
        (["generate", tmp_path, "Hi"], "config.json"),
        (["generate", t5, "Hi"], "expected a causal language model"),
        (["generate", bare, "Hi"], "tokenizer"),
        (["generate", cut, "Hi"], "truncated"),
        (["generate", folder, " "], "empty"),
        (["generate", folder, "x" * CONTEXT], "context"),
        (["generate", folder, "Hi", "-s", "w3a3"], "w4a8"),
        (["generate", packed, "Hi", "-s", "w8a8"], "is packed as w4a8"),
        (["generate", folder, "Hi", "--raw", "--system", "Be brief"], "--system"),
        (["convert", packed, out], "already packed"),
        (["convert", folder, out, "--no-calibrate", "--error-feedback"], "--no-calibrate"),
        (["convert", t5, out, "--text", text_file], "cannot run on --text alone"),
        (["eval", packed, "--text", text_file], "--original"),
        (["eval", packed, "--text", text_file, "--original", t5], "was not made from"),
        (["eval", folder, "--text", tmp_path / "absent.txt"], "absent.txt"),
        (["eval", folder, "--text", utf16], "utf16.txt is not UTF-8"),
        (["eval", folder, "--text", empty], "at least 2 tokens"),
    ]:
        assert cause in error_of(*arguments), arguments
    assert "not UTF-8" in error_of("generate", folder, piped=b"caf\xe9")
    assert "not UTF-8" in error_of("generate", folder, piped="Hi".encode("utf-16-le"))
    assert "not UTF-8" in error_of("generate", folder, os.fsdecode(b"caf\xe9"))
    assert "far longer" in error_of("generate", folder, piped=b"word " * 100_000)
    assert not out.exists()


def test_a_mistyped_folder_is_named(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert "there is no folder my model here" in error_of("generate", "my model", "Hi")  # no hub name either


def test_convert_refuses_to_save_random_or_unpacked_weights(folder, tmp_path):
    deeper = shutil.copytree(folder, tmp_path / "deeper")
    AutoConfig.from_pretrained(folder, num_hidden_layers=5).save_pretrained(deeper)
    for arguments, cause in [([deeper], "lacks 9 of its weights"), ([folder, "--exclude=*"], "nothing in")]:
        status, _, err = torch_rknn_command("convert", *arguments, tmp_path / "out", "--no-calibrate")
        assert status == 1 and cause in err
    assert list(tmp_path.iterdir()) == [deeper]


def test_traceback_option_lets_the_error_through(tmp_path):
    with pytest.raises(ValueError, match=r"config\.json"):
        torch_rknn_command("--traceback", "generate", tmp_path, "Hi")


def test_the_package_and_the_command_work_without_transformers(folder):
    script = """if True:
        import sys
        sys.modules["transformers"] = None
        import torch, torch_rknn, torch_rknn.cli
        print(torch_rknn.swap_linear(torch.nn.Linear(64, 3))(torch.ones(64)).shape)
        torch_rknn.cli.main()
    """
    command = [sys.executable, "-c", script, "generate", folder, "Hi"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "torch.Size([3])\n")
    assert result.stderr == (
        'error: transformers is not installed: run pip install ".[transformers]" in the torch_rknn folder\n'
    )
