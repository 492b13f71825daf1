import logging

import hypothesis
import pytest
import torch

import torch_rknn
from torch_rknn._native import control

pytest_plugins = ["on_npu"]
collect_ignore = ["arm"]  # `make test-arm` names its file

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# pytest listens to each logger that does not propagate, and for a listener Dynamo describes all that it does.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=torch_rknn.kernel_sets())
def kernel_set(request):
    """Runs a test once on each kernel set of this CPU."""
    before = torch_rknn.kernel_set()
    yield control("kernel_set", request.param)
    control("kernel_set", before)
