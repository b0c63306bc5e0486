// Trains a small transformer under FSDP and tensor parallelism on a 2x2 mesh, and checks its losses against those
// of plain libtorch.
#include <plait/plait.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/adamw.h>

#include <cmath>
#include <iostream>

namespace nn = torch::nn;

constexpr int64_t kVocabulary = 96, kLength = 16, kWidth = 32, kHeads = 4, kLayers = 2, kRows = 8, kSteps = 10;

struct Block : nn::Module {
  nn::LayerNorm norm1 = register_module("norm1", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  nn::LayerNorm norm2 = register_module("norm2", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  nn::Linear query = linear("query", kWidth, kWidth), key = linear("key", kWidth, kWidth);
  nn::Linear value = linear("value", kWidth, kWidth), mix = linear("mix", kWidth, kWidth);
  nn::Linear up = linear("up", kWidth, 4 * kWidth), down = linear("down", 4 * kWidth, kWidth);

  nn::Linear linear(const std::string& name, int64_t in, int64_t out) {
    return register_module(name, nn::Linear(nn::LinearOptions(in, out).bias(false)));
  }

  torch::Tensor forward(torch::Tensor x) {
    const torch::Tensor normed = norm1(x);
    const auto heads = [&](nn::Linear& layer) { return layer(normed).unflatten(2, {kHeads, -1}).transpose(1, 2); };
    const torch::Tensor attended =
        torch::scaled_dot_product_attention(heads(query), heads(key), heads(value), {}, 0, /*is_causal=*/true);
    x = x + mix(attended.transpose(1, 2).flatten(2));
    return x + down(torch::gelu(up(norm2(x))));
  }
};

struct Transformer : nn::Module {
  nn::Embedding tokens = register_module("tokens", nn::Embedding(kVocabulary, kWidth));
  torch::Tensor positions = register_parameter("positions", torch::randn({kLength, kWidth}));
  nn::Linear head = register_module("head", nn::Linear(kWidth, kVocabulary));
  std::vector<std::shared_ptr<Block>> blocks;

  Transformer() {
    for (int64_t i = 0; i < kLayers; ++i)
      blocks.push_back(register_module("block" + std::to_string(i), std::make_shared<Block>()));
  }

  // The loss of predicting each next token.
  torch::Tensor forward(const torch::Tensor& ids) {
    torch::Tensor x = tokens(ids.narrow(1, 0, kLength)) + positions;
    for (const auto& block : blocks) x = block->forward(x);
    return torch::cross_entropy_loss(head(x).flatten(0, 1), ids.narrow(1, 1, kLength).flatten());
  }
};

std::shared_ptr<Transformer> new_model() {
  torch::manual_seed(0);
  return std::make_shared<Transformer>();
}

// The loop is the same with and without plait.
template <typename Forward, typename Batches>
std::vector<double> train(const std::vector<torch::Tensor>& parameters, Forward forward, Batches& batches) {
  torch::optim::AdamW optimizer(parameters, 1e-2);
  std::vector<double> losses;
  for (const torch::Tensor& ids : batches) {
    optimizer.zero_grad();
    const torch::Tensor loss = forward(ids);
    loss.backward();
    optimizer.step();
    losses.push_back(loss.item<double>());
  }
  return losses;
}

int main() {
  torch::manual_seed(1);
  std::vector<torch::Tensor> batches;  // each row counts upwards
  for (int64_t step = 0; step < kSteps; ++step)
    batches.push_back((torch::randint(kVocabulary, {kRows, 1}, torch::kLong) + torch::arange(kLength + 1)) %
                      kVocabulary);

  const auto plain = new_model();
  const std::vector<double> expected =
      train(plain->parameters(), [&](auto ids) { return plain->forward(ids); }, batches);

  plait::use_spmd(4);
  const plait::Mesh mesh = plait::make_mesh({{"fsdp", 2}, {"tp", 2}});
  const std::shared_ptr<Transformer> module = new_model();
  module->to(plait::device());
  for (const auto& block : module->blocks) {
    for (const auto& columns : {block->query, block->key, block->value, block->up})
      plait::mark_sharding(columns->weight, mesh, {"tp", "fsdp"});
    for (const auto& rows : {block->mix, block->down}) plait::mark_sharding(rows->weight, mesh, {"fsdp", "tp"});
  }
  plait::SpmdFullyShardedDataParallel model(module, mesh);  // splits the other parameters
  plait::MpDeviceLoader loader(batches, plait::device(), {plait::ShardingSpec{mesh, {"fsdp", {}}}});
  const std::vector<double> losses = train(model->parameters(), model, loader);
  std::cout << plait::visualize_tensor_sharding(model->blocks[0]->up->weight);

  bool same = true;
  std::cout.precision(8);
  for (int64_t step = 0; step < kSteps; ++step) {
    std::cout << "step " << step + 1 << ": " << losses[step] << ", and in plain libtorch " << expected[step]
              << "\n";
    same = same && std::abs(losses[step] - expected[step]) <= 1e-5 * expected[step];
  }
  const plait::RuntimeMetrics metrics = plait::metrics();
  std::cout << metrics.executions << " executions of " << metrics.compiles << " programs, with "
            << metrics.gathered_ops.size() << " ops gathered\n";
  std::cout << (same ? "The losses match.\n" : "The losses differ.\n");
  return same ? 0 : 1;
}
