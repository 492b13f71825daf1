"""The text that a user hands to a subcommand."""

import io
from typing import BinaryIO

CHARACTERS_PER_TOKEN = 32  # far above any real text's mean, so it bounds how much is worth reading


def read_text(stream: BinaryIO, name: str, characters: int) -> str:
    """Up to `characters` of UTF-8, without its byte order mark and with plain line ends."""
    with io.TextIOWrapper(stream, "utf-8-sig") as reader:
        try:
            text = reader.read(characters)
        except UnicodeDecodeError as error:
            raise ValueError(f"{name} is not UTF-8 text ({error.reason}): convert it to UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{name} is not UTF-8 text (it holds NUL bytes): convert it to UTF-8")
    return text
