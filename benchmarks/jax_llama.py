"""The same Llama and AdamW for JAX, starting from the same weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from workloads import BY_COLUMN, BY_ROW, Llama

Weights = dict[str, Any]


def _norm(x: Any, weight: Any) -> Any:
    return weight * x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def _rotate(x: Any) -> Any:
    width = x.shape[-1]
    angles = np.outer(np.arange(x.shape[1]), 10000.0 ** (-np.arange(0, width, 2) / width)).astype(np.float32)
    cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]
    low, high = jnp.split(x, 2, -1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def _layer(workload: Llama, weights: Weights, prefix: str, x: Any) -> Any:
    def linear(name: str, value: Any) -> Any:
        return value @ weights[f"{prefix}{name}.weight"].T

    normed = _norm(x, weights[f"{prefix}input_layernorm.weight"])
    heads = (*x.shape[:2], -1, workload.hidden // workload.heads)
    q, k, v = (linear(f"self_attn.{name}_proj", normed).reshape(heads) for name in "qkv")
    x += linear(
        "self_attn.o_proj", jax.nn.dot_product_attention(_rotate(q), _rotate(k), v, is_causal=True).reshape(x.shape)
    )
    normed = _norm(x, weights[f"{prefix}post_attention_layernorm.weight"])
    return x + linear("mlp.down_proj", jax.nn.silu(linear("mlp.gate_proj", normed)) * linear("mlp.up_proj", normed))


def _loss(workload: Llama, activations: Any, weights: Weights, ids: Any) -> Any:
    x = weights["model.embed_tokens.weight"][ids]
    for index in range(workload.layers):
        x = _layer(workload, weights, f"model.layers.{index}.", jax.lax.with_sharding_constraint(x, activations))
    logits = _norm(x, weights["model.norm.weight"]) @ weights["lm_head.weight"].T
    scores = jax.nn.log_softmax(jax.lax.with_sharding_constraint(logits, activations)[:, :-1])
    return -jnp.take_along_axis(scores, ids[:, 1:, None], -1).mean()


def _spec(name: str, shape: tuple[int, ...], tensor_parallel: bool) -> Any:
    if not tensor_parallel:
        return PartitionSpec(*[None] * int(np.argmax(shape)), "x")
    module = name.removesuffix(".weight")
    if module.endswith(BY_COLUMN):
        return PartitionSpec("x")
    return PartitionSpec(None, "x") if module.endswith(BY_ROW) else PartitionSpec()


def make_step(workload: Llama, devices: int, tensor_parallel: bool) -> Callable[[], float]:
    jax.config.update("jax_num_cpu_devices", devices)
    mesh = Mesh(jax.devices("cpu"), ("x",))
    initial = {name: p.detach().numpy() for name, p in workload.model().named_parameters()}
    placed = {name: NamedSharding(mesh, _spec(name, w.shape, tensor_parallel)) for name, w in initial.items()}
    rows = NamedSharding(mesh, PartitionSpec() if tensor_parallel else PartitionSpec("x"))
    tree = jax.tree.map

    def update(state: Any, count: Any, ids: Any) -> tuple[Any, Any]:
        weights, first, second = state
        loss, gradients = jax.value_and_grad(partial(_loss, workload, rows))(weights, ids)
        first = tree(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
        second = tree(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
        rate, correction = 1e-3 / (1 - 0.9**count), jnp.sqrt(1 - 0.999**count)
        weights = tree(
            lambda w, m, v: w * (1 - 1e-5) - rate * m / (jnp.sqrt(v) / correction + 1e-8), weights, first, second
        )
        return (weights, first, second), loss

    compiled = jax.jit(update, donate_argnums=0, out_shardings=((placed,) * 3, None))
    state = jax.device_put((initial, tree(np.zeros_like, initial), tree(np.zeros_like, initial)), (placed,) * 3)
    ids = workload.inputs()["input_ids"].numpy()
    count = 0.0

    def step() -> float:
        nonlocal state, count
        count += 1
        state, loss = jax.block_until_ready(compiled(state, count, jax.device_put(ids, rows)))
        return float(loss)

    return step
