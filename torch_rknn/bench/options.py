"""What the user asked to have measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    """An empty field leaves the choice to each suite: `options.rows or (1, 8)`."""

    quick: bool = False  # fewer cases, for about 30 s a suite
    parts: Sequence[str] = ()
    schemes: Sequence[str] = ()
    rows: Sequence[int] = ()
    shapes: Sequence[tuple[int, int]] = ()  # (k, n)
    model: str | None = None
    text: Path | None = None

    def wants(self, part: str) -> bool:
        """Whether to run a part that the suite lists in its `PARTS`."""
        return not self.parts or part in self.parts
