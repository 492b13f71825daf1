"""How a float parameter maps to packed matrices."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_rknn import npu
from torch_rknn.packing import pack_weight, packed_size, read_header
from torch_rknn.schemes import Scheme


@dataclass(frozen=True)
class Form:
    """A float parameter as `count` matrices of [n, k].

    One matrix packs to a flat blob. Several (experts, or attention's q, k and v) pack to one row each.
    """

    name: str  # for errors, and the seed of the rotation
    shape: tuple[int, ...]
    dtype: torch.dtype
    count: int = 1
    transposed: bool = False  # the parameter holds each matrix as [k, n]
    is_table: bool = False  # an embedding looks rows up in it

    @property
    def n(self) -> int:
        return self.shape[-1] if self.transposed else math.prod(self.shape[:-1]) // self.count

    @property
    def k(self) -> int:
        return self.shape[-2] if self.transposed else self.shape[-1]

    @property
    def strides(self) -> tuple[int, ...]:
        """Those of the parameter over the matrices laid out as dense [count, n, k]."""
        matrix = (1, self.k) if self.transposed else (self.k, 1)
        return (self.n * self.k, *matrix)[-len(self.shape) :]

    def placeholder(self, scheme: Scheme) -> Tensor:
        size = packed_size(self.n, self.k, scheme)
        return torch.empty((self.count, size) if self.count > 1 else size, dtype=torch.int8, device="meta")

    def pack(self, weight: Tensor, scheme: Scheme, statistics: Any = None) -> Tensor:
        if weight.is_meta:
            return self.placeholder(scheme)
        seed = zlib.crc32(self.name.encode())
        options = {"statistics": statistics, "seed": seed, "shared_with_embedding": self.is_table}
        return self._stack(weight, scheme, lambda _, matrix: pack_weight(matrix, scheme, **options))

    def repack(self, blob: Tensor, weight: Tensor) -> Tensor:
        """New values in the scheme of `blob`.

        The rotation is a new one. On the old grid, a change of under half a step would round to nothing.
        """
        scheme = self.scheme_of(blob)
        options = {"seed": zlib.crc32(blob.detach().numpy().data), "shared_with_embedding": self.is_table}
        return self._stack(weight, scheme, lambda _, matrix: pack_weight(matrix, scheme, **options))

    def _stack(self, weight: Tensor, scheme: Scheme, pack: Any) -> Tensor:
        if weight.shape != self.shape:
            raise ValueError(f"{self.name}: expected shape {list(self.shape)}, got {list(weight.shape)}")
        matrices = (weight.mT if self.transposed else weight).detach().reshape(self.count, self.n, self.k)
        try:
            if self.count == 1:
                return pack(0, matrices[0])
            blob = torch.empty_like(self.placeholder(scheme), device="cpu")
            for index, matrix in enumerate(matrices):
                blob[index] = pack(index, matrix)
            return blob
        except (ValueError, TypeError) as error:
            raise type(error)(f"{self.name}: {error}") from None

    def unpack(self, blob: Tensor, dtype: torch.dtype, start: int, stop: int) -> Tensor:
        """Rows `start` to `stop` of the matrices laid end to end, as [stop - start, k]."""
        parts = []
        for index in range(start // self.n, -(-stop // self.n)):
            first, last = max(start - index * self.n, 0), min(stop - index * self.n, self.n)
            rows = torch.arange(first, last, device=blob.device)
            parts.append(torch.ops.rknn.embedding(rows, self.matrix(blob, index), self.k, dtype))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def matrix(self, blob: Tensor, index: int) -> Tensor:
        return blob[index] if self.count > 1 else blob

    def scheme_of(self, blob: Tensor) -> Scheme:
        return read_header(self.matrix(blob, 0)).scheme

    def check(self, blob: Tensor) -> None:
        """Raises unless `blob` is a whole packed tensor of this form."""
        if blob.dtype != torch.int8 or blob.shape[:-1] != ((self.count,) if self.count > 1 else ()):
            raise ValueError(
                f"{self.name}: expected {self.count} packed int8 matrix(es) of [{self.n}, {self.k}], "
                f"got {blob.dtype} of shape {list(blob.shape)}"
            )
        for index in range(self.count):
            try:
                header = read_header(self.matrix(blob, index))
            except (ValueError, RuntimeError) as error:
                raise ValueError(f"{self.name}: {error}") from None
            if (header.n, header.k) != (self.n, self.k):
                raise ValueError(
                    f"{self.name}: expected a weight packed from [{self.n}, {self.k}], "
                    f"got one from [{header.n}, {header.k}]"
                )

    # A stack is one tensor, so it stays in ordinary memory and in the neutral tiling.
    def place(self, blob: Tensor) -> Tensor:
        return blob if self.count > 1 or blob.is_meta else npu.place(blob)

    def neutral(self, blob: Tensor) -> Tensor:
        return blob if self.count > 1 or blob.is_meta else npu.neutral(blob)

    def store(self, parameter: Tensor, blob: Tensor) -> None:
        """Gives `parameter` new contents, which every module that shares it sees."""
        parameter.data = self.place(blob)
        torch.autograd.graph.increment_version(parameter)
