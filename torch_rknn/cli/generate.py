"""`torch-rknn generate`."""

import sys
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

from torch_rknn.cli import models
from torch_rknn.cli.output import AsJson, note, print_json

Message = dict[str, str]


class _Conversation:
    """Turns text into tokens and back, and keeps what has been said within the model's context."""

    def __init__(self, source: models.Source, system: str | None, raw: bool) -> None:
        self.tokenizer = source.tokenizer()
        self._context = source.context
        self._is_chat = bool(self.tokenizer.chat_template) and not raw
        if system and not self._is_chat:
            raise ValueError("--system needs a model with a chat template, and no --raw")
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []

    def prompt(self, text: str, max_new_tokens: int) -> tuple[list[int], int]:
        """The tokens that ask `text`, and how many may follow them."""
        tokens = self._encode([], text)
        if len(tokens) >= self._context:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, and the model's context holds {self._context}"
            )
        while self._turns:
            longer = self._encode(self._turns, text)
            if len(longer) + min(max_new_tokens, self._context // 4) <= self._context:
                tokens = longer
                break
            del self._turns[:2]
            note("The context is full: forgetting the oldest exchange.")
        return tokens, min(max_new_tokens, self._context - len(tokens))

    def _encode(self, turns: list[Message], text: str) -> list[int]:
        if not self._is_chat:
            return self.tokenizer(text, verbose=False)["input_ids"]
        messages = [*self._opening, *turns, {"role": "user", "content": text}]
        rendered = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.tokenizer(rendered, add_special_tokens=False, verbose=False)["input_ids"]

    def remember(self, text: str, answer: str) -> None:
        if self._is_chat:
            self._turns += [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]

    def clear(self) -> None:
        self._turns.clear()


class _Speaker:
    """Runs the model, and shows its answers as they come."""

    def __init__(self, model: Any, tokenizer: Any, compile: bool, as_json: bool, **sampling: Any) -> None:
        from torch_rknn.generation import Generator, Sampling

        given = {name: value for name, value in sampling.items() if value is not None}
        self._sampling = Sampling(**(_model_sampling(model.generation_config) | given))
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


def _model_sampling(config: Any) -> dict[str, Any]:
    if not config.do_sample:
        return {}
    defaults = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # transformers' own
    return defaults | {name: value for name in defaults if (value := getattr(config, name)) is not None}


def _chat(conversation: _Conversation, speaker: _Speaker, max_new_tokens: int) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)

    note("Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves.")
    while True:
        try:
            text = input("> ").strip()
        except EOFError:
            return note("")
        try:
            if text == "/clear":
                conversation.clear()
            elif text:
                conversation.remember(text, speaker.answer(*conversation.prompt(text, max_new_tokens)))
        except KeyboardInterrupt:
            note("[stopped]")
        except ValueError as error:
            note(f"error: {error}")


def _request(prompt: str | None) -> str | None:
    """The argument, followed by what is piped in. None asks for a chat."""
    if sys.stdin.isatty() and prompt is None:
        return None
    try:
        piped = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8 text ({error.reason})") from None
    text = "\n\n".join(filter(None, [prompt, piped.replace("\r\n", "\n")]))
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
    text = _request(prompt)
    models.set_up_cores(threads)
    source = models.Source(name)
    source.require_causal()
    conversation = _Conversation(source, system, raw)
    request = None if text is None else conversation.prompt(text, max_new_tokens)
    model = source.load_packed(scheme, calibration=calibrate)
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    speaker = _Speaker(model, conversation.tokenizer, compile, as_json, **sampling)
    if request:
        speaker.answer(*request)
    else:
        _chat(conversation, speaker, max_new_tokens)
