"""A slice of `make models`, and the faults that it must notice."""

import os
import time

import pytest

import plait
from model_sweep import Result, check_apart, check_architecture, page, shortfall

LLAMA = "LlamaForCausalLM"
SLICE = [
    "MixtralForCausalLM",
    "ModernBertForMaskedLM",
    "Qwen2AudioForConditionalGeneration",
    "PoolFormerForImageClassification",
]


def test_a_slice_matches_the_cpu_and_makes_a_page():
    results = {name: check_architecture(name) for name in SLICE}
    assert {name: result.detail for name, result in results.items() if result.kind != "matches"} == {}
    assert shortfall(results) is None
    assert "| Masked | 1 | 0 | 0 | 0 |" in page(results)
    assert "| `index.Tensor`, `masked_select` | `qwen2_audio` |" in page(results)


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_one_wrong_gradient_is_noticed(factor):
    def with_a_fault(model, mesh, plan):
        plait.parallelize(model, mesh, plan)
        model.model.layers[1].self_attn.k_proj.weight.register_hook(lambda gradient: gradient * factor)
        return model

    result = check_architecture(LLAMA, with_a_fault)
    assert "gradient 1 of model.layers.1.self_attn.k_proj.weight" in result.detail
    assert shortfall({LLAMA: result}) == f"Wrong results: {LLAMA}"


def test_rounding_does_not_excuse_a_wrong_gradient_in_a_deep_net_of_batch_norms():
    def with_a_fault(model, mesh, plan):
        plait.parallelize(model, mesh, plan)
        next(model.parameters()).register_hook(lambda gradient: gradient * 1.0001)
        return model

    result = check_architecture("MobileNetV1ForImageClassification", with_a_fault)
    assert "in float64, the gradient 1 of mobilenet_v1.conv_stem.convolution.weight" in result.detail


@pytest.mark.parametrize(
    "parallelize",
    [
        lambda model, mesh, plan: model.to(plait.device()),
        lambda model, mesh, plan: plait.parallelize(model, mesh["fsdp"]),
    ],
    ids=["at all", "over tp"],
)
def test_weights_that_are_not_split_are_noticed(parallelize):
    result = check_architecture(LLAMA, parallelize)
    assert result.kind == "wrong"
    assert "is in only" in result.detail


@pytest.mark.parametrize(("message", "kind"), [("plait has no sparse tensors", "refused"), ("index 3", "wrong")])
def test_only_a_clear_error_is_a_refusal(message, kind):
    def failing(model, mesh, plan):
        raise RuntimeError(message)

    result = check_architecture(LLAMA, failing)
    assert result.kind == kind
    assert message in result.detail


def test_too_many_refusals_fail_the_sweep():
    def results(refused):
        return {str(n): Result("refused" if n < refused else "matches") for n in range(100)}

    assert shortfall(results(3)) is None
    assert shortfall(results(4)) == "Only 96 of the 100 that were built match."


def crashing(model, mesh, plan):
    os._exit(1)


def hanging(model, mesh, plan):
    time.sleep(600)


@pytest.mark.parametrize(("parallelize", "seconds"), [(crashing, 60), (hanging, 1)])
def test_a_crash_or_a_hang_is_one_wrong_result(parallelize, seconds):
    assert check_apart(LLAMA, seconds, parallelize).kind == "wrong"
