"""What a user waits for: the import, and each subcommand from a new process to its exit."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch

from torch_rknn.bench import Comparison, Figure, Options, Result

PARTS = ("import", "doctor", "convert", "generate", "eval")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PROSE = topics["specialnames"]  # 60 kB of English that comes with Python
_PROMPTS = {"short prompt": _PROSE[:100], "long prompt": _PROSE[:3000]}
_NEW_TOKENS = 128
_IMPORT = "import time, torch; t = time.perf_counter(); import torch_rknn; print(time.perf_counter() - t)"
_TRANSFORMERS_ALONE = """
import sys, torch, transformers
name, prompt, count, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokens = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
model.generate(**tokens, min_new_tokens=int(count), max_new_tokens=int(count), do_sample=False)
"""


def _python(*arguments: object) -> tuple[float, str]:
    """The seconds that a new interpreter takes, and its output."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError((done.stderr or done.stdout).strip().rpartition("\n")[2])
    return time.perf_counter() - start, done.stdout


def _on_model(*arguments: object) -> tuple[float, str]:
    return _python("-m", "torch_rknn", *arguments, "--json", "--threads", torch.get_num_threads())


def run(options: Options) -> Iterator[Result]:
    if options.wants("import"):
        seconds = statistics.median(float(_python("-c", _IMPORT)[1]) for _ in range(3))
        yield Figure("import torch_rknn, after torch", seconds, "s", at_most=0.2)
    if options.wants("doctor"):
        yield Figure("doctor", _python("-m", "torch_rknn", "doctor")[0], "s")
    if any(map(options.wants, ("convert", "generate", "eval"))):
        for scheme in options.schemes or ("w4a8",):
            with tempfile.TemporaryDirectory() as folder:
                yield from _model_commands(options.model or MODEL, scheme, Path(folder), options)


def _model_commands(name: str, scheme: str, folder: Path, options: Options) -> Iterator[Result]:
    case, packed = f"{name} as {scheme}", folder / "packed"
    calibrate = options.wants("convert") and not options.quick
    seconds, _ = _on_model("convert", name, packed, "-s", scheme, *["--no-calibrate"] * (not calibrate))
    yield Figure(f"convert {case}, {'calibrated' if calibrate else 'not calibrated'}", seconds, "s")
    if options.wants("generate"):
        for label, prompt in list(_PROMPTS.items())[: 1 if options.quick else None]:
            seconds, output = _on_model(
                "generate", packed, prompt, "--raw", "--temperature=0", "-n", _NEW_TOKENS
            )
            answer = json.loads(output)
            count = max(1, answer["new_tokens"])
            peer, _ = _python("-c", _TRANSFORMERS_ALONE, name, prompt, count, torch.get_num_threads())
            tokens = f"{answer['prompt_tokens']} + {count} tokens"
            yield Comparison(f"generate {case}, {label}", tokens, "transformers fp32 script", seconds, peer)
    if options.wants("eval") and (options.parts or not options.quick):
        (text := folder / "text.txt").write_text(_PROSE, encoding="utf-8")
        seconds, output = _on_model("eval", packed, "--original", name, "--text", options.text or text)
        yield Figure(f"eval {case}, {json.loads(output)['tokens']} tokens", seconds, "s")
