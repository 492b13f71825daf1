"""How a float parameter maps to packed matrices."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_rknn import npu
from torch_rknn.balance import Statistics
from torch_rknn.packing import pack_weight, packed_size, read_header, repack_weight
from torch_rknn.placement import place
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

    @property
    def height(self) -> int:
        """The rows that one matrix takes in the parameter."""
        return math.prod(self.shape[:-1]) // self.count

    @property
    def n(self) -> int:
        return self.shape[-1] if self.transposed else self.height

    @property
    def k(self) -> int:
        return self.height if self.transposed else self.shape[-1]

    @property
    def strides(self) -> list[int]:
        return [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]

    def placeholder(self, scheme: Scheme) -> Tensor:
        size = packed_size(self.n, self.k, scheme)
        return torch.empty((self.count, size) if self.count > 1 else size, dtype=torch.int8, device="meta")

    def pack(self, weight: Tensor, scheme: Scheme, statistics: Statistics | None = None) -> Tensor:
        if weight.is_meta:
            return self.placeholder(scheme)
        seed = zlib.crc32(self.name.encode())
        return self._stack(
            weight, scheme, lambda _, w: pack_weight(w, scheme, statistics=statistics, seed=seed)
        )

    def repack(self, blob: Tensor, weight: Tensor) -> Tensor:
        """New values in the scheme and balance of `blob`.

        The rotation is a new one. On the old grid, a change of under half a step would round to nothing.
        """
        seed = zlib.crc32(blob.detach().numpy().data)
        return self._stack(
            weight, self.scheme_of(blob), lambda i, w: repack_weight(self.matrix(blob, i), w, seed)
        )

    def _stack(self, weight: Tensor, scheme: Scheme, pack: Callable[[int, Tensor], Tensor]) -> Tensor:
        if weight.shape != self.shape:
            raise ValueError(f"{self.name}: expected shape {list(self.shape)}, got {list(weight.shape)}")
        matrices = weight.detach().reshape(self.count, self.height, -1)
        matrices = matrices.mT if self.transposed else matrices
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
        """Rows `start` to `stop` of the parameter, with its leading dimensions flattened."""
        parts = []
        for index in range(start // self.height, -(-stop // self.height)):
            rows = slice(max(start - index * self.height, 0), stop - index * self.height)
            channels = torch.arange(self.n, device=blob.device)[slice(None) if self.transposed else rows]
            part = torch.ops.rknn.embedding(channels, self.matrix(blob, index), self.k, dtype)
            parts.append(part.T[rows].contiguous() if self.transposed else part)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def matrix(self, blob: Tensor, index: int) -> Tensor:
        return blob[index] if self.count > 1 else blob

    def scheme_of(self, blob: Tensor) -> Scheme:
        return read_header(self.matrix(blob, 0)).scheme

    def check(self, blob: Tensor) -> None:
        """Raises unless `blob` is a whole packed tensor of this form."""
        if blob.dtype != torch.int8 or blob.shape[:-1] != ((self.count,) if self.count > 1 else ()):
            expected = f"a stack of {self.count} packed weights" if self.count > 1 else "a packed weight"
            raise ValueError(
                f"{self.name}: expected {expected}, got {blob.dtype} of shape {list(blob.shape)}"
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

    def neutral(self, blob: Tensor) -> Tensor:
        return blob if self.count > 1 else npu.neutral(blob)

    def store(self, parameter: Tensor, blob: Tensor) -> None:
        """Gives `parameter` new contents, which every module that shares it sees."""
        parameter.data = place(blob)
        torch.autograd.graph.increment_version(parameter)
