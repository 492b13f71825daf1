"""Shared by the tests of the compile backend."""

import torch
from torch.utils._pytree import tree_map_only

from torch_rknn.compile import backend, summaries

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def fresh(function, *, dynamic=None, fullgraph=True, **options):
    """`function` compiled from scratch; `summaries` then holds only its graphs."""
    torch._dynamo.reset()
    summaries.clear()
    return torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=fullgraph, options=options)


def run(function, *args, **settings):
    """The compiled result, and what became of the graph."""
    with torch.no_grad():
        return fresh(function, **settings)(*args), summaries[-1]


def in_doubles(function, *args):
    """The oracle: ATen in float64."""
    with torch.no_grad():
        return function(
            *tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)
        )


def assert_near(got, want, tolerance=None):
    tolerance = tolerance or TOLERANCES[got.dtype]
    torch.testing.assert_close(got.double(), want.double(), rtol=tolerance, atol=tolerance, equal_nan=True)


def relative_error(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())
