"""The schemes: how weights are stored, and whether a layer's inputs are quantized."""

import enum
from dataclasses import dataclass


class Encoding(enum.IntEnum):
    """As in csrc/core/chips.h."""

    INT8 = 0
    FLOAT16 = 1
    INT4 = 2
    STEPPED4 = 3


@dataclass(frozen=True)
class Scheme:
    name: str
    encoding: Encoding
    float_activations: bool

    def __str__(self) -> str:
        return self.name


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("w8a8", Encoding.INT8, float_activations=False),
        Scheme("w4a8", Encoding.STEPPED4, float_activations=False),
        Scheme("fp16", Encoding.FLOAT16, float_activations=True),
        Scheme("w8a16", Encoding.INT8, float_activations=True),
        Scheme("w4a16", Encoding.STEPPED4, float_activations=True),
    )
}


def find_scheme(scheme: str | Scheme) -> Scheme:
    name = scheme.name if isinstance(scheme, Scheme) else scheme
    if not isinstance(name, str) or name not in SCHEMES:
        raise ValueError(f"expected one of the schemes {', '.join(SCHEMES)}; got {scheme!r}")
    return SCHEMES[name]
