"""A model on `meta` gets real values, or an error that names what has none."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import plait
from support import assert_same, put

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")


@pytest.fixture(params=[plait.parallelize, plait.SpmdFullyShardedDataParallel], ids=["parallelize", "wrapper"])
def shard(request):
    return lambda model: request.param(model, plait.make_mesh(fsdp=4))


def on_meta(make):
    with torch.device("meta"):
        return make()


VALUES = torch.linspace(-1, 2, 24).reshape(4, 6).square() - 1


class Fixed(nn.Linear):
    """Its initial values are the same on every device."""

    def __init__(self, bias=True):
        super().__init__(6, 4, bias)

    @torch.no_grad()
    def reset_parameters(self):
        self.weight.copy_(VALUES)
        if self.bias is not None:
            self.bias.fill_(0.5)


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


REPARAMETRISED = {
    "weight_norm": lambda: parametrizations.weight_norm(Fixed()),
    "weight_norm without a bias": lambda: parametrizations.weight_norm(Fixed(False), dim=None),
    "old weight_norm": lambda: nn.utils.weight_norm(Fixed(), dim=1),
    "spectral_norm": lambda: parametrizations.spectral_norm(Fixed()).eval(),
    "old spectral_norm": lambda: nn.utils.spectral_norm(Fixed(), n_power_iterations=15),
    "both": lambda: parametrizations.spectral_norm(parametrizations.weight_norm(Fixed())).eval(),
    "no inverse": lambda: parametrize.register_parametrization(Fixed(), "bias", Doubled()),
}


@pytest.mark.parametrize("kind", REPARAMETRISED)
def test_a_reparametrised_weight_is_that_of_a_model_made_on_the_cpu(kind, shard):
    reference, model, x = REPARAMETRISED[kind](), shard(on_meta(REPARAMETRISED[kind])), torch.randn(8, 6)
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_same(ours, theirs, msg=name)
    assert_same(model(put(x)), reference(x))
    assert all(max(plait.sharding_of(p).tiles) == 4 for p in model.parameters() if p.dim())


def test_weight_norm_has_the_random_values_of_the_plain_layer(shard):
    plain = shard(on_meta(lambda: nn.Linear(2, 2)))
    torch.manual_seed(0)
    normed = shard(on_meta(lambda: parametrizations.weight_norm(nn.Linear(2, 2))))
    assert plain.weight.all()
    assert_same(normed.weight, plain.weight.cpu())


def test_a_reset_that_goes_through_all_parameters_gives_weight_norm_its_values(shard):
    cell = shard(on_meta(lambda: parametrizations.weight_norm(nn.GRUCell(4, 4), "weight_hh")))
    assert 0.2 < cell.weight_hh.std().item() < 0.4  # uniform within 0.5 of zero
    assert_same(cell.weight_hh, cell.parametrizations.weight_hh.original1.cpu())


def test_an_orthogonal_weight_is_orthogonal(shard):
    layer = shard(on_meta(lambda: parametrizations.orthogonal(nn.Linear(6, 4))))
    assert_same(layer.weight @ layer.weight.T, torch.eye(4))


class Custom(nn.Module):
    def __init__(self, reset, dtype=torch.float32):
        super().__init__()
        self.w = nn.Parameter(torch.empty(4, 6))
        self.register_buffer("b", torch.empty(4, dtype=dtype))
        self.reset = reset

    @torch.no_grad()
    def reset_parameters(self):
        self.reset(self)


def rows(*numbers):
    return torch.tensor(numbers, device="cpu")


INCOMPLETE = {
    "scaled": (lambda m: (m.w.mul_(0.5), m.b.zero_()), "w"),
    "scaled by zero": (lambda m: (m.w.data.mul_(0), m.b.zero_()), "w"),
    "scaled out of place": (lambda m: (setattr(m.w, "data", m.w.data * 2), m.b.zero_()), "w"),
    "scaled as a list": (lambda m: (torch._foreach_mul_([m.w], 2), m.b.zero_()), "w"),
    "clamped": (lambda m: (m.w.clamp_(1, 2), m.b.zero_()), "w"),
    "read": (lambda m: (m.w.sum().item(), m.b.zero_()), "w"),
    "from a number that was read": (lambda m: (m.w.fill_(m.w.mean().item() + 1), m.b.zero_()), "w"),
    "one row": (lambda m: (m.w[0].zero_(), m.b.zero_()), "w"),
    "the diagonal": (lambda m: (m.w.fill_diagonal_(1), m.b.zero_()), "w"),
    "some rows by index": (lambda m: (m.w.index_fill_(0, rows(0, 1, 3).to("plait"), 1), m.b.zero_()), "w"),
    "from an empty one": (lambda m: (m.w.copy_(torch.empty(4, 6)), m.b.zero_()), "w"),
    "from itself": (lambda m: (torch.add(m.w, 1, out=m.w), m.b.zero_()), "w"),
    "from one written later": (lambda m: (m.b.copy_(m.w.sum(1)), m.w.zero_()), "b"),
    "spoilt in part": (lambda m: (m.w.zero_(), m.w[:, 0].add_(m.b), m.b.zero_()), "w"),
    "a counter": (lambda m: (m.w.zero_(), m.b.add_(1)), "b"),
    "replaced by an empty one": (lambda m: (m.w.zero_(), setattr(m, "b", torch.empty(4))), "b"),
}


@pytest.mark.parametrize("kind", INCOMPLETE)
def test_being_read_scaled_or_partly_written_is_not_being_initialised(kind, shard):
    reset, name = INCOMPLETE[kind]
    model = on_meta(lambda: Custom(reset, torch.int64 if kind == "a counter" else torch.float32))
    with pytest.raises(ValueError, match=rf"nothing initialised {name}\. "):
        shard(model)


def test_a_second_attempt_is_refused_too_until_the_tensor_is_filled(shard):
    model = on_meta(lambda: Custom(INCOMPLETE["one row"][0]))
    for _ in range(2):
        with pytest.raises(ValueError, match="nothing initialised w"):
            shard(model)
    model.w.data.copy_(VALUES)
    assert_same(shard(model).w, VALUES)


COMPLETE = {
    "written, then scaled": lambda m: (m.w.fill_(3).mul_(2), m.b.copy_(m.w.sum(1))),
    "read, then written": lambda m: (m.w.sum().item(), m.w.fill_(3), m.b.zero_()),
    "in parts": lambda m: (m.w[:, ::2].fill_(1), m.w[:, ::2].mul_(3), m.w[:, 1::2].fill_(2), m.b.zero_()),
    "by index": lambda m: (m.w.__setitem__(rows(0, 2), 1), m.w.__setitem__(rows(3, 1), 2), m.b.zero_()),
    "by mask": lambda m: (
        m.w.zero_(),
        [m.b.masked_fill_((rows(0, 1, 0, 1) == i).to(m.b.device), i) for i in (0, 1)],
    ),
    "as a result": lambda m: (nn.init.eye_(m.w), torch.arange(4, out=m.b)),
    "like itself": lambda m: (m.w.copy_(torch.ones_like(m.w)), m.b.copy_(m.w.new_full((4,), torch.nan))),
    "replaced": lambda m: (setattr(m, "w", nn.Parameter(torch.ones(4, 6))), setattr(m, "b", torch.arange(4.0))),
    "new data": lambda m: (setattr(m.w, "data", torch.empty(4, 6).fill_(2)), m.b.zero_()),
}


@pytest.mark.parametrize("kind", COMPLETE)
def test_any_way_of_writing_every_element_initialises(kind, shard):
    reference, model = Custom(COMPLETE[kind]), shard(on_meta(lambda: Custom(COMPLETE[kind])))
    reference.reset_parameters()
    assert_same(model.w, reference.w)
    assert_same(model.b, reference.b, equal_nan=True)
    assert plait.sharding_of(model.w).tiles == (1, 4)


def test_a_mask_that_only_the_constructor_knew_is_named(shard):
    with pytest.raises(ValueError, match=r"nothing initialised .*weight_mask"):
        shard(on_meta(lambda: prune.identity(nn.Linear(4, 4), "weight")))


def test_a_parents_reset_follows_its_childrens(shard):
    model = on_meta(lambda: nn.Sequential(Fixed()))
    model.reset_parameters = lambda: model[0].weight.mul_(0.5)
    assert_same(shard(model)[0].weight, VALUES * 0.5)


def test_parallelize_may_be_inside_the_meta_context(shard):
    with torch.device("meta"):
        model = shard(Custom(COMPLETE["replaced"]))
    assert model.b.tolist() == [0, 1, 2, 3]


SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
CONVOLUTIONS = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [4], "num_conv_pos_embedding_groups": 2}


@pytest.mark.parametrize(
    ("kind", "settings"), [("bert", {"vocab_size": 32}), ("wav2vec2", CONVOLUTIONS), ("vit", {"image_size": 32})]
)
def test_a_transformers_model_has_the_spread_of_one_made_on_the_cpu(kind, settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    reference = transformers.AutoModel.from_config(config).state_dict()
    model = on_meta(lambda: transformers.AutoModel.from_config(config)).to("meta")
    for name, t in plait.parallelize(model, plait.make_mesh(fsdp=4)).state_dict().items():
        assert t.cpu().norm() == pytest.approx(reference[name].norm(), rel=0.5), name
