"""The backend's contract: current weights, few graphs, fresh results, and ATen for the rest."""

import copy
import gc
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_near, fresh, relative_error, run
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from torch_rknn.compile import backend, refresh, summaries, weights

ROOT = Path(__file__).parent.parent


def mlp():
    return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32)).eval()


def assert_follows(compiled, model, x):
    with torch.no_grad():
        assert relative_error(compiled(x), model(x)) < 2e-3


@pytest.fixture
def packs(monkeypatch):
    """The schemes of the weights packed so far."""
    seen, pack = [], weights.pack_weight
    monkeypatch.setattr(weights, "pack_weight", lambda w, scheme: seen.append(scheme) or pack(w, scheme))
    return seen


def test_the_name_needs_no_import(tmp_path):
    section = (ROOT / "pyproject.toml").read_text().split("[project.entry-points.torch_dynamo_backends]")[1]
    entry = section.strip().splitlines()[0].replace('"', "")
    (info := tmp_path / "torch_rknn-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_rknn\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\n{entry}\n")
    program = """if True:
        import sys, torch
        layer = torch.nn.Linear(8, 8).requires_grad_(False)
        layer.compile(backend="rknn")
        torch.compile(lambda x: layer.forward(x), backend="rknn")(torch.ones(8))
        assert sys.modules["torch_rknn.compile"].summaries[0].products == 1
    """
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "PYTHONPATH": path}, check=True)


def test_bad_options_are_named():
    with pytest.raises(Exception, match="expected the options scheme, fuse; got schema"):
        fresh(mlp(), schema="w8a8")(torch.ones(64))
    with pytest.raises(Exception, match="expected one of the schemes"):
        fresh(mlp(), scheme="w3")(torch.ones(64))


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [({}, 1e-5, 1e-3), ({"scheme": "w8a8"}, 2e-3, 2e-2), ({"scheme": "w4a8"}, 3e-2, 0.2)],
)
def test_each_kind_of_product_is_packed(options, least, most):
    w, bias, full = nn.Parameter(torch.randn(64, 64)), torch.randn(64), torch.randn(5, 64)

    def products(x):
        sliced = F.linear(x, w[16:48], bias[:32])
        return (
            F.linear(x, w),
            torch.addmm(bias, x, w),
            torch.addmm(full, x, w),
            x[None] @ w.T,
            x.mm(w),
            sliced,
        )

    x = torch.randn(64, 5).T
    results, summary = run(products, x, **options)
    assert summary.products == 6 and not summary.left_to_aten
    for got, want in zip(results, products(x), strict=True):
        assert got.shape == want.shape and least < relative_error(got, want.detach()) < most


def test_a_head_keeps_eight_bits(packs):
    model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 32), nn.Linear(32, 100))
    run(model, torch.arange(4), scheme="w4a8")
    assert packs == ["w4a8", "w8a8"]


def test_rows_vary_without_new_graphs_or_packing(packs):
    model = mlp()
    compiled = fresh(model)
    for rows in range(1, 21):
        assert_follows(compiled, model, torch.randn(rows, 64))
    assert len(summaries) <= 3 and len(packs) == 2


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(mlp().state_dict()),
    "assign": lambda model: model.load_state_dict(mlp().state_dict(), assign=True),
    "one element": lambda model: model[1].weight[5, 7].add_(30),
    "data in place": lambda model: model[1].weight.data.mul_(2),
    "data replaced": lambda model: setattr(model[1].weight, "data", torch.randn(96, 64)),
    "one element of data": lambda model: (model[1].weight.data[5, 7].add_(30), refresh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_results_follow_the_weights(change):
    model, x = mlp(), torch.randn(3, 64)
    compiled, before = fresh(model), copy.deepcopy(model)
    assert_follows(compiled, model, x)
    with torch.no_grad():
        CHANGES[change](model)
        assert relative_error(before(x), model(x)) > 0.05
    assert_follows(compiled, model, x)


def test_a_second_instance_has_its_own_weights(packs):
    function, models, x = fresh(lambda model, x: model(x)), [mlp(), mlp()], torch.randn(3, 64)
    for model in models * 2:
        assert_follows(lambda x, model=model: function(model, x), model, x)
    assert len(summaries) == 1 and len(packs) == 4


def test_a_weight_changed_inside_the_graph():
    w = nn.Parameter(torch.eye(8), requires_grad=False)
    (first, second), _ = run(lambda x: (F.linear(x, w), F.linear(x, w.mul_(2))), torch.ones(8))
    assert first.tolist() == [1] * 8 and second.tolist() == [2] * 8


def test_packed_weights_die_with_their_model():
    model = mlp()
    run(model, torch.ones(64))
    key = id(model[1].weight)
    assert key in weights._entries
    del model
    torch._dynamo.reset()
    gc.collect()
    assert key not in weights._entries


def test_inference_mode():
    with torch.inference_mode():
        model, x = mlp(), torch.randn(3, 64)
        compiled = fresh(lambda x: model(x).add_(1))
        for _ in range(2):
            assert relative_error(compiled(x), model(x) + 1) < 2e-3
            model.load_state_dict(mlp().state_dict())
    assert summaries[-1].products == 2


def test_results_are_never_overwritten():
    model = mlp()
    compiled = fresh(lambda x: model(x)[1:].T)
    with torch.no_grad():
        first = compiled(torch.randn(3, 64))
        kept = first.clone()
        compiled(torch.randn(3, 64))
    assert torch.equal(first, kept)


def test_gradients_are_left_to_aten_with_one_warning():
    model, x = mlp(), torch.randn(3, 64)
    reference, compiled = copy.deepcopy(model), fresh(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled(x[:2])
        compiled(x).sum().backward()
    reference(x).sum().backward()
    assert sum("no_grad" in str(warning.message) for warning in caught) == 1
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert torch.equal(got.grad, want.grad)


def test_threads_share_a_fresh_model(packs):
    function, x = fresh(lambda model, x: model(x)), torch.randn(4, 40, 64)
    first, second = mlp().requires_grad_(False), mlp().requires_grad_(False)
    function(first, x[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: function(second, x[i % 4]), range(40)))
    assert len(packs) == 4
    assert all(torch.equal(result, function(second, x[i % 4])) for i, result in enumerate(results))


def test_a_forked_worker_gets_the_serial_result():
    layer, x = nn.Linear(1024, 1024).requires_grad_(False), torch.randn(64, 1024)
    compiled = fresh(lambda x: layer(x).tanh(), scheme="w8a8")
    want = compiled(x)
    loader = torch.utils.data.DataLoader(
        [x], None, collate_fn=compiled, num_workers=1, multiprocessing_context="fork", timeout=600
    )
    assert torch.equal(next(iter(loader)), want)


def shifted_in_place(x):
    y = x * 2
    view = y[1:]
    y.add_(1)
    y[0] = 5
    view.mul_(y[:-1].clone())
    x.sub_(y)
    return view, y.cumsum(0) + x


def grad_mode_inside(x):
    with torch.enable_grad():
        y = x.sin()
    return y + 1


ODD_GRAPHS = {
    "between replays": lambda x: (x + 1).sort().values.softmax(0) * x,
    "in place": shifted_in_place,
    "changed shape": lambda x: (x + 1).t_() * 2,
    "out argument": lambda x: torch.add(x, 1, out=torch.empty(0)) * 2,
    "data-dependent size": lambda x: (x[x > 0] * 2).sum() + x,
    "item": lambda x: x * (x + 1).sum().item(),
    "doubles": lambda x: (x.double() * 1e200 / 1e199).float(),
    "integers": lambda x: ((x * 9).int() * 3 + 1).long() / 2,
    "complex": lambda x: (torch.fft.fft(x + 1).conj() * 2).imag + 1,
    "keywords": lambda x: torch.add(x, x, alpha=3) + torch.div(x, 0.3, rounding_mode="floor"),
    "empty": lambda x: torch.cat([x[:0] + 1, x]),
    "seven dimensions": lambda x: x[None, None, None, None, None] + 1,
    "convolution": lambda x: F.conv1d(x.T[None] + 1, x.new_ones(2, 6, 3)) * 2,
    "computed weight": lambda x: F.linear(x, x + 1),
    "sizes": lambda x: (x + 1).reshape(x.shape[::-1]).roll(x.size(0) // 2, 0) * (x * 2).numel(),
    "reinterpreted": lambda x: (x + 1).view(torch.int32).view(torch.float32) * 2,
    "signed zeros": lambda x: (1 / (x * 0.0), 1 / (x * -0.0)),
    "dropout": lambda x: F.dropout(x, 1.0, True) + F.dropout(x, 0.5, False),
    "branches": lambda x: torch.cond((x + 1).sum() > 0, lambda y: y * 2, lambda y: y * 3, (x + 1,)) + 1,
    "vmap": lambda x: torch.vmap(lambda row: row * 2 + x[0])(x + 1) * 2,
    "grad mode": grad_mode_inside,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ODD_GRAPHS)
def test_whatever_is_not_recognised_still_runs(name, dynamic):
    function = ODD_GRAPHS[name]
    compiled = fresh(function, dynamic=dynamic, fullgraph=name != "out argument")
    for rows, start in [(4, 0), (4, 1), (9, 2)]:
        ours = torch.randn(12, 6)
        theirs = ours.clone()
        with torch.no_grad():
            got, want = compiled(ours[start : start + rows]), function(theirs[start : start + rows])
        torch.testing.assert_close((got, ours), (want, theirs), check_stride=True)


def test_a_subclass_keeps_its_behaviour():
    a, b = torch.randn(2, 4)
    got, _ = run(lambda x: torch.sin(x) + 1, TwoTensor(a.clone(), b.clone()))
    assert torch.equal(got.a, a.sin() + 1) and torch.equal(got.b, b.sin() + 1)


def test_an_operator_whose_fake_gives_other_strides():
    @torch.library.custom_op("compile_test::column_major", mutates_args=())
    def column_major(x: torch.Tensor) -> torch.Tensor:
        return x.T.contiguous().T

    column_major.register_fake(lambda x: x.new_empty(x.shape))
    x = torch.randn(3, 5)
    assert_near(run(lambda x: column_major(x) + 1, x)[0], x + 1)


def test_module_compile_takes_a_mode():
    model, x = mlp(), torch.randn(3, 64)
    reference = copy.deepcopy(model)
    wrapper = nn.Sequential(model)
    assert_follows(torch.compile(wrapper, backend=backend, mode="reduce-overhead"), reference, x)
