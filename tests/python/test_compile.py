"""torch.compile(backend="plait"), which records a graph in one call."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import plait
from support import assert_same, llama, put, relative_error
from test_llama import Training


def compiled(function, **options):
    torch.compiler.reset()  # its guards take two models of one class for the same, whatever their hooks
    return torch.compile(function, backend="plait", **options)


@pytest.mark.parametrize("sizes", [{"fsdp": 2, "tp": 2}, {"pp": 2, "cp": 2}], ids=str)
def test_a_whole_llama_is_one_graph_and_follows_a_changing_rate(sizes):
    reference = llama()
    model = plait.parallelize(copy.deepcopy(reference), plait.make_mesh(**sizes))
    expected, actual = Training(reference), Training(compiled(model, fullgraph=True))
    for step, ids in enumerate(torch.randint(128, (6, 8, 16))):
        if step == 3:
            plait.reset_metrics()
        assert actual.step(ids) == pytest.approx(expected.step(ids), rel=1e-4)
    assert plait.metrics()["compiles"] == 0
    assert plait.metrics()["collectives"]["reduce_scatter"] == 3 * len(list(model.parameters()))
    for name, weight in reference.named_parameters():
        assert relative_error(model.get_parameter(name), weight) < 1e-4, name


def test_later_calls_dispatch_no_op():
    calls = []

    class Counting(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **kwargs or {})

    function, x = compiled(lambda x: (x.sin() * torch.tensor([1.0, 2.0], device=x.device)).T), put(torch.ones(3, 2))
    with Counting():
        function(x)
        assert torch.ops.aten.sin.default in calls
        calls.clear()
        result = function(x + 1)
    assert calls == [torch.ops.aten.add.Tensor]
    assert_same(result, (torch.full((3, 2), 2.0).sin() * torch.tensor([1.0, 2.0])).T)


def test_random_numbers_are_those_of_the_same_code_without_it():
    def noisy(x):
        return F.dropout(x, 0.5) + torch.rand_like(x)

    draws = []
    for function in noisy, compiled(noisy):
        torch.manual_seed(1)
        draws.append([function(put(torch.ones(40))).tolist() for _ in range(3)])
    assert draws[0] == draws[1]
    assert draws[1][1] != draws[1][2]


def test_nothing_from_the_host_is_frozen_in():
    function = compiled(lambda x, number, on_cpu: x * number + on_cpu + torch.rand(2).to(x.device))
    for number in 1, 2, 3, 0.5, 0.25, 0.125:
        torch.manual_seed(int(number * 8))
        actual = function(put(torch.ones(2)), number, torch.tensor(10 * number))
        torch.manual_seed(int(number * 8))
        assert_same(actual, 11 * number + torch.rand(2))


def test_changing_shapes_views_and_buffers():
    reference = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Linear(6, 2))
    model = plait.SpmdFullyShardedDataParallel(copy.deepcopy(reference), plait.make_mesh(fsdp=4))
    function = compiled(model, fullgraph=True)
    for rows, start in (5, 0), (5, 2), (7, 1), (9, 1), (7, 3):
        x = torch.randn(12, 4)
        for side, given in (reference, x), (function, put(x)):
            side(given[start : start + rows]).square().sum().backward()
    for name, weight in reference.named_parameters():
        assert_same(model.get_parameter(name).grad, weight.grad, rtol=1e-4, atol=1e-5)
    assert_same(model[1].running_var, reference[1].running_var)


def test_a_graph_that_reads_its_data_runs_op_by_op():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        function = compiled(lambda x: x[x > 0].sum(), fullgraph=True)
        assert [function(put(torch.tensor(x))).item() for x in ([1.0, -1.0], [2.0, 3.0])] == [1, 5]


def test_a_failure_inside_leaves_the_weights():
    table = nn.Embedding(3, 2).to("plait")
    before, function = table.weight.detach().cpu(), compiled(table)
    with pytest.raises(IndexError, match=r"out of range[\s\S]*test_compile.py"):
        function(put(torch.tensor([3]))).sum().backward()
        table.weight.data.add_(table.weight.grad)
        plait.sync(wait=True)
    assert_same(table.weight, before)


def test_the_default_backend_is_plaits():
    assert torch.compile(lambda x: x.sin() + 1)(put(torch.zeros(2))).tolist() == [1, 1]


def test_inputs_that_a_graph_only_views_keep_their_own_shapes(mesh):
    transposed = compiled(lambda x: x.t(), dynamic=False)
    for whole in torch.randn(8, 1), torch.randn(8, 6):
        x = put(whole, mesh, ("x", None))
        view = transposed(x)
        plait.sync()
        assert_same(x, whole)
        assert_same(view, whole.t())


def test_ctrl_c_while_a_graph_is_captured_is_raised_and_forgotten():
    def double(x):
        if interrupts:
            raise interrupts.pop()
        return [x * 2]

    interrupts, graph, x = [KeyboardInterrupt()], plait._C.CompiledGraph(double), put(torch.ones(2))
    with pytest.raises(KeyboardInterrupt):
        graph.call([x])
    assert_same(graph.call([x])[0], torch.full((2,), 2.0))


def test_a_checkpoint_may_have_attention_and_dropout():
    def block(x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x), 0.5).sin()

    whole, gradients = torch.randn(2, 2, 4, 8, requires_grad=True), []
    for function in block, compiled(lambda x: checkpoint(block, x, use_reentrant=False)):
        torch.manual_seed(1)
        function(x := put(whole)).sum().backward()
        gradients.append(x.grad)
    assert_same(gradients[1], gradients[0].cpu())


def test_per_device_code_inside_and_outside_a_compiled_function(mesh):
    def total(x):
        return plait.all_reduce("sum", x.sin(), groups="x")

    def mapped(function):
        return plait.shard_map(function, mesh, [("x", None)], (None, None))

    whole, inner = torch.randn(2, 4, requires_grad=True), mapped(total)
    for function in compiled(lambda x: inner(x * 1)), mapped(compiled(total)):
        result = function(x := put(whole))
        result.sum().backward()
        assert_same(result, whole.sin().sum(0, keepdim=True))
        assert_same(x.grad, whole.cos())


@pytest.mark.skipif(
    not torch._C._dispatch_has_kernel_for_dispatch_key(
        "aten::_scaled_dot_product_fused_attention_overrideable_backward", "Meta"
    ),
    reason="this PyTorch cannot trace the op",
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_with_dropout_stays_one_op(dynamic):
    def attend(q):
        return torch.nn.functional.scaled_dot_product_attention(q, q * 2, q[..., :4], dropout_p=0.3).sin()

    q, results = put(torch.randn(2, 3, 12, 8, requires_grad=True)), []
    for function in attend, torch.compile(attend, dynamic=dynamic):
        torch.manual_seed(1)
        outputs = [function(q) for _ in range(3)]
        results.append([t.cpu() for t in (*outputs, *torch.autograd.grad(sum(outputs).sum(), q))])
        assert "plait::attention" in {event.name for event in plait.explain(function, q).timeline}
    torch.testing.assert_close(*results)
