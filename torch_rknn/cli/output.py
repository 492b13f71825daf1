"""How the subcommands speak."""

import json
import sys
from typing import Annotated, Any

from typer import Option

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    """JSON has no NaN or infinity, so they become null."""
    print(json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=1))
