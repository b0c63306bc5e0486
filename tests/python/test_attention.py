"""plait's own attention and matrix kernels, and attention round a ring."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import plait
from support import activation_bytes, assert_same, in_new_process, llama, put, relative_error


def masks(queries, keys):
    some = torch.rand(2, 1, queries, keys) > 0.6
    some[0, 0, 0] = False  # a row that sees nothing
    padding = torch.arange(keys) < torch.tensor([keys, 1])[:, None, None, None]
    return {
        "none": {"scale": 0.3},
        "causal": {"is_causal": True},
        "some": {"attn_mask": some},
        "padding": {"attn_mask": padding},
        "bias": {"attn_mask": torch.randn(queries, keys)},
    }


def check_attention(spec, queries, keys, width, kind, dtype=torch.float32, bound=2e-6):
    mesh, options = plait.make_mesh(x=2, y=2), masks(queries, keys)[kind]
    inputs = [
        torch.randn(2, s, h, width).to(dtype).transpose(1, 2) for h, s in [(6, queries), (2, keys), (2, keys)]
    ]
    moved = [put(t.requires_grad_(), mesh, spec) for t in inputs]
    expected = F.scaled_dot_product_attention(*inputs, **options, enable_gqa=True)
    options = {name: put(value) if name == "attn_mask" else value for name, value in options.items()}
    actual = F.scaled_dot_product_attention(*moved, **options, enable_gqa=True)
    gradient = torch.randn_like(expected)
    expected.backward(gradient)
    actual.backward(put(gradient))
    plait.sync()
    for ours, theirs in [(actual, expected), *((a.grad, b.grad) for a, b in zip(moved, inputs, strict=True))]:
        assert relative_error(ours.float(), theirs.float()) < bound


@pytest.mark.parametrize("kind", masks(1, 1))
@pytest.mark.parametrize(("queries", "keys", "width"), [(2, 5, 3), (53, 53, 20), (30, 70, 32), (70, 17, 8)])
def test_whole_sequences(queries, keys, width, kind):
    check_attention(("x", "y", None, None), queries, keys, width, kind)


@pytest.mark.parametrize("kind", masks(1, 1))
@pytest.mark.parametrize("length", [4, 5, 32, 35])
@pytest.mark.parametrize("spec", [(None, None, ("x", "y"), None), (None, "x", "y", None)], ids=str)
def test_split_sequences_go_round_a_ring(spec, length, kind):
    check_attention(spec, length, length, 8, kind)
    collectives = plait.metrics()["collectives"]
    steps = 2 if spec[1] else 4
    assert collectives["collective_permute"] == 3 * steps - 2
    assert collectives["all_gather"] == 0


def test_a_ring_in_bfloat16():
    check_attention((None, None, ("x", "y"), None), 32, 32, 8, "causal", torch.bfloat16, 1e-2)


def test_a_nan_is_not_lost():
    q, k, v = torch.randn(3, 1, 4, 32, 8)  # PyTorch's own kernel loses it if the keys do not fill a vector
    q[0, 1, 2, 3] = torch.nan
    expected = F.scaled_dot_product_attention(q, k, v)
    for spec in (None,) * 4, (None, None, 0, None):
        moved = [put(t, plait.get_1d_mesh(), spec) for t in (q, k, v)]
        assert_same(F.scaled_dot_product_attention(*moved), expected, equal_nan=True)


def activations_of_a_long_sequence(cp):
    model = plait.parallelize(llama(4, max_position_embeddings=4096), plait.make_mesh(cp=cp))
    return activation_bytes(model, torch.randint(128, (1, 1, 2048)))


def test_context_parallelism_divides_the_activations():
    one, four = (in_new_process(cp, activations_of_a_long_sequence, cp) for cp in (1, 4))
    assert four < 0.35 * one


@pytest.mark.filterwarnings("ignore:plait has compiled")
@pytest.mark.parametrize(
    ("m", "k", "n"), [(12, 1, 16), (17, 37, 45), (64, 300, 31), (1030, 130, 20), (70, 20, 300)]
)
def test_products_of_any_layout(m, k, n):
    def layouts(rows, columns):
        base = torch.randn(2 * rows, 2 * columns)
        yield base, lambda t: t[:rows, 1 : columns + 1]
        yield base.T.contiguous(), lambda t: t.T[:rows, :columns]
        yield base, lambda t: t[::2, ::2]
        yield base, lambda t: t[:1, :columns].expand(rows, -1)

    for (a, view_a), (b, view_b) in itertools.product(layouts(m, k), layouts(k, n)):
        error = (view_a(put(a)) @ view_b(put(b))).cpu() - view_a(a).double() @ view_b(b).double()
        assert (error.abs() <= k * 2**-24 * (view_a(a).abs() @ view_b(b).abs())).all()  # the bound of a float32 sum
