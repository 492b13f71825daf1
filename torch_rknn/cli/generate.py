"""`torch-rknn generate`."""

import sys
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

from torch_rknn.cli import models
from torch_rknn.cli.conversation import Conversation
from torch_rknn.cli.output import AsJson, note, print_json
from torch_rknn.cli.text import CHARACTERS_PER_TOKEN, read_text
from torch_rknn.sampling import Sampling


class _Speaker:
    """Runs the model, and shows its answers as they come."""

    def __init__(self, model: Any, tokenizer: Any, compile: bool, as_json: bool, **sampling: Any) -> None:
        from torch_rknn.generation import Generator

        self._sampling = _sampling(model.generation_config, sampling)
        self._generator = Generator(model, compile=compile)
        self._tokenizer, self._as_json = tokenizer, as_json
        ends = model.generation_config.eos_token_id
        self._stop = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}

    def answer(self, prompt: list[int], limit: int) -> str:
        import torch
        from transformers import TextStreamer

        streamer = None if self._as_json else TextStreamer(self._tokenizer, skip_special_tokens=True)
        tokens = []
        try:
            for token in self._generator.stream(prompt, limit, self._sampling, self._stop):
                tokens.append(token)
                if streamer:
                    streamer.put(torch.tensor([token]))
        finally:
            if streamer:
                streamer.end()
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        self._report(text, cut_short=len(tokens) == limit)
        return text

    def _report(self, text: str, cut_short: bool) -> None:
        rates = self._generator.rates
        if self._as_json:
            print_json(
                {
                    "text": text,
                    "cut_short": cut_short,
                    "prompt_tokens": rates.prompt_tokens,
                    "new_tokens": rates.new_tokens,
                    "prefill_tokens_per_second": rates.prefill,
                    "decode_tokens_per_second": rates.decode,
                    "compile_seconds": rates.compile_seconds,
                    "engines": models.describe_engines(),
                }
            )
            return
        parts = [
            f"prefill {rates.prompt_tokens} tokens at {rates.prefill:.1f}/s",
            f"decode {rates.new_tokens} tokens at {rates.decode:.1f}/s"
            + ", stopped at the limit" * cut_short,
            *([f"compiled in {rates.compile_seconds:.1f} s"] if rates.compile_seconds else []),
            models.describe_engines(),
        ]
        note(f"[{'; '.join(parts)}]")


def _sampling(config: Any, given: dict[str, Any]) -> Sampling:
    """The user's settings over the model's. To set a top-k or top-p is to ask for sampling."""
    penalty = config.repetition_penalty or 1.0
    if not (config.do_sample or given.keys() - {"seed"}):
        return Sampling(repetition_penalty=penalty)
    defaults: dict[str, Any] = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # transformers' own
    own = {name: value for name in defaults if (value := getattr(config, name)) is not None}
    return Sampling(**(defaults | own | given), repetition_penalty=penalty)


def _chat(conversation: Conversation, speaker: _Speaker, max_new_tokens: int) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)

    note("Ctrl-C stops an answer, /clear forgets the conversation, /exit or Ctrl-D leaves.")
    while True:
        try:
            text = input("> ").strip()
        except EOFError:
            return note("")
        try:
            if text == "/exit":
                return
            if text == "/clear":
                conversation.clear()
            elif text:
                conversation.remember(text, speaker.answer(*conversation.prompt(text, max_new_tokens)))
        except KeyboardInterrupt:
            note("[stopped]")
        except ValueError as error:
            note(f"error: {error}")


def _request(prompt: str | None, context: int) -> str | None:
    """The argument, followed by what is piped in. None asks for a chat."""
    if sys.stdin.isatty() and prompt is None:
        return None
    most = context * CHARACTERS_PER_TOKEN
    piped = "" if sys.stdin.isatty() else read_text(sys.stdin.buffer, "standard input", most)
    if len(piped) == most:
        raise ValueError(f"standard input is far longer than the model's context of {context} tokens")
    text = "\n\n".join(filter(None, [prompt, piped.rstrip("\n")]))
    if not text.strip():
        raise ValueError("expected a prompt, as an argument or on standard input, but it is empty")
    return text


def generate(
    name: models.ModelName,
    prompt: Annotated[str | None, Argument(help="Piped text is added to it. With neither, chat.")] = None,
    scheme: models.SchemeName = None,
    calibrate: models.Calibrate = False,
    max_new_tokens: Annotated[int, Option("--max-new-tokens", "-n", min=1, help="For each answer.")] = 512,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy. Default: the model's.")] = None,
    top_k: Annotated[int | None, Option(min=0, help="Sample from this many tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, Option(min=0, max=1, help="Sample from this much probability.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Makes sampling repeatable.")] = None,
    compile: Annotated[bool, Option(help="Compile the model: a later start, and faster tokens.")] = True,
    threads: models.Threads = None,
    as_json: AsJson = False,
) -> None:
    """Stream an answer from a language model, or chat with it."""
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    sampling: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    Sampling(**sampling)  # refuses a bad value before the model loads
    models.set_up_cores(threads)
    source = models.Source(name)
    source.require_causal()
    conversation = Conversation(source, system, raw)
    text = _request(prompt, source.context)
    request = None if text is None else conversation.prompt(text, max_new_tokens)
    model = source.load_packed(scheme, calibration=calibrate)
    speaker = _Speaker(model, conversation.tokenizer, compile, as_json, **sampling)
    if request:
        speaker.answer(*request)
    else:
        _chat(conversation, speaker, max_new_tokens)
