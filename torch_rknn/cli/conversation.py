"""Turns text into a model's prompt, and keeps what has been said within its context."""

from torch_rknn.cli import models
from torch_rknn.cli.output import note

Message = dict[str, str]


class Conversation:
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
        if any("\ud800" <= character <= "\udfff" for character in text):  # how Python keeps stray bytes
            raise ValueError("the prompt is not UTF-8 text")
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
