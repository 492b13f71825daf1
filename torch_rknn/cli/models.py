"""The model that a subcommand names, and the options that say how to run it."""

import atexit
import functools
import gc
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Option

import torch_rknn
from torch_rknn import npu
from torch_rknn.cli.text import CHARACTERS_PER_TOKEN, read_text
from torch_rknn.cores import big_cores, use_big_cores
from torch_rknn.samples import text_samples
from torch_rknn.schemes import SCHEMES, find_scheme

ModelName = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face hub name, or a folder.")]
SchemeName = Annotated[
    str | None,
    Option(
        "--scheme",
        "-s",
        callback=lambda name: name and find_scheme(name).name,
        help=f"How to pack a float model: {', '.join(SCHEMES)}. Default: w8a8.",
    ),
]
Calibrate = Annotated[bool, Option(help="Calibrate a float model while packing it: slower, and more exact.")]
Threads = Annotated[int | None, Option(min=1, max=1024, help="CPU threads. Default: one for each big core.")]

_SAMPLE_TOKENS = 512
_UNBOUNDED_CONTEXT = 1 << 20  # for recurrent models, which state none


def set_up_cores(threads: int | None) -> None:
    """Keeps to the big cores, unless the user asks for more threads than they can run."""
    if (threads or 0) <= len(big_cores()):
        use_big_cores()
    if threads:
        torch.set_num_threads(threads)


def describe_engines() -> str:
    return f"{npu.describe()}, {torch_rknn.kernel_set()} kernels, {torch.get_num_threads()} threads"


@functools.cache
def _import_transformers() -> Any:
    """Its modules last as long as the process, and collecting among them took a quarter of a short run."""
    gc.disable()
    try:
        import transformers
        import transformers.modeling_utils
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(gc.freeze)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers


class Source:
    """A checkpoint whose configuration has been read, so that a bad request fails before the weights load."""

    def __init__(self, name: str) -> None:
        path = Path(name)
        is_local = path.exists() or name.startswith((".", "/", "~"))
        if is_local and not (path / "config.json").is_file():
            raise ValueError(f"expected a model folder with a config.json, but {path} {_describe(path)}")
        transformers = _import_transformers()
        self.name = name
        try:
            self.config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        except OSError as error:
            if is_local:
                raise
            raise OSError(
                f"there is no folder {name} here, and the hub gave no such model: {error}"
            ) from error
        architecture = (self.config.architectures or [""])[0]
        self._class = getattr(transformers, architecture, transformers.AutoModelForCausalLM)
        quantization = getattr(self.config, "quantization_config", None) or {}
        if (method := quantization.get("quant_method", "rknn")) != "rknn":
            raise ValueError(f"{name} is quantized with {method}: start from the float model")
        self.scheme: str | None = quantization.get("scheme")  # None for a float model

    @property
    def context(self) -> int:
        """The most tokens that the model can attend to."""
        positions = getattr(self.config.get_text_config(decoder=True), "max_position_embeddings", None)
        return positions if positions and positions > 1 else _UNBOUNDED_CONTEXT

    def require_causal(self) -> None:
        generates = not hasattr(self._class, "can_generate") or self._class.can_generate()
        if self.config.is_encoder_decoder or not generates:
            raise ValueError(f"expected a causal language model, but {self.name} is a {self._class.__name__}")

    def require_float(self) -> None:
        if self.scheme:
            raise ValueError(f"expected a float model, but {self.name} is already packed as {self.scheme}")

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except ValueError as error:
            raise ValueError(f"could not load the tokenizer of {self.name}: {error}") from error
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes up an empty one
            raise ValueError(f"{self.name} has no tokenizer files")
        return tokenizer

    def samples(self, path: Path, tokens: int) -> list[dict[str, torch.Tensor]]:
        """The first `tokens` tokens of a text file, in runs that fit the model."""
        if (
            self.config.is_encoder_decoder
            or getattr(self._class, "main_input_name", "input_ids") != "input_ids"
        ):
            raise ValueError(f"a {self._class.__name__} cannot run on --text alone: calibrate it from Python")
        text = read_text(path.open("rb"), str(path), tokens * CHARACTERS_PER_TOKEN)
        (whole,) = text_samples(self.tokenizer(), text, 1, tokens)
        return [{"input_ids": run} for run in whole["input_ids"].split(min(_SAMPLE_TOKENS, self.context), 1)]

    def load(self, **options: Any) -> Any:
        """The checkpoint as it is. Activations are fp32, as these CPUs have no bf16 arithmetic."""
        model, found = self._class.from_pretrained(
            self.name, dtype=torch.float32, output_loading_info=True, **options
        )
        if missing := sorted(found["missing_keys"]):  # transformers has filled them with random numbers
            raise ValueError(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}")
        return model

    def load_packed(self, scheme: str | None, **packing: Any) -> Any:
        if not self.scheme:
            return self.load(quantization_config=torch_rknn.RknnConfig(scheme or "w8a8", **packing))
        if scheme not in (None, self.scheme):
            raise ValueError(f"{self.name} is packed as {self.scheme}: convert the float model for {scheme}")
        return self.load()


def _describe(path: Path) -> str:
    return "has none" if path.is_dir() else "is a file" if path.exists() else "does not exist"
