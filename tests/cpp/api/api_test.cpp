// The public API, in a process without Python. It is one file because libtorch's headers take so long to compile.
#include <gtest/gtest.h>
#include <plait/plait.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/map.h>
#include <torch/data/datasets/tensor.h>
#include <torch/data/samplers/sequential.h>
#include <torch/data/transforms/stack.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/modules/pooling.h>
#include <torch/nn/modules/transformerlayer.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using torch::Tensor;

class Api : public testing::Test {
 protected:
  Api() {
    plait::sync(/*wait=*/true);
    plait::reset_metrics();
    plait::manual_seed(0);
  }

  static plait::Mesh start() {
    setenv("PLAIT_PLATFORM", "cpu", /*overwrite=*/0);
    plait::use_spmd(4);
    return plait::make_mesh({{"fsdp", 2}, {"tp", 2}});
  }

  Tensor put(const Tensor& tensor, const plait::PartitionSpec& spec) const {
    return plait::ShardingSpec{mesh, spec}.apply(tensor.detach()).requires_grad_(tensor.requires_grad());
  }

  // The models are in float64, so that nothing but a wrong result can exceed the tolerance.
  template <typename Optimizer, typename Options>
  void expect_to_train(const std::function<nn::Sequential()>& make, const Options& options, const Tensor& x,
                       const std::function<Tensor(const Tensor&)>& loss_of, bool in_one_execution = true) {
    const auto train = [&](auto& model, const auto& forward, c10::Device device) {
      Optimizer optimizer(model->parameters(), options);
      std::vector<Tensor> losses;
      for (int step = 0; step < 3; ++step) {
        optimizer.zero_grad();
        losses.push_back(loss_of(forward(x.to(device))));
        losses.back().backward();
        optimizer.step();
        plait::sync();
      }
      return losses;
    };
    const auto new_model = [&] {
      torch::manual_seed(0);
      nn::Sequential model = make();
      for (Tensor& tensor : plait::tensors_in(model->parameters(), model->buffers())) {
        if (tensor.is_floating_point()) tensor.set_data(tensor.to(torch::kDouble));
      }
      return model;
    };
    nn::Sequential plain = new_model();
    const auto expected = train(plain, [&](const Tensor& input) { return plain->forward(input); }, torch::kCPU);
    plait::SpmdFullyShardedDataParallel model(new_model(), mesh, "tp");
    const auto losses = train(model, [&](const Tensor& input) { return model(input); }, plait::device());

    const plait::RuntimeMetrics metrics = plait::metrics();
    EXPECT_EQ(metrics.executions == 3, in_one_execution) << metrics.executions;
    EXPECT_EQ(metrics.gathered_ops, (std::map<std::string, int64_t>{}));
    EXPECT_GT(metrics.collectives.at("all_gather"), 0);
    const auto ours = plait::tensors_in(losses, model->parameters(), model->buffers());
    const auto theirs = plait::tensors_in(expected, plain->parameters(), plain->buffers());
    for (size_t i = 0; i < ours.size(); ++i) EXPECT_TRUE(ours[i].cpu().allclose(theirs[i], 1e-7, 1e-7)) << i;
  }

  const plait::Mesh mesh = start();
};

template <typename Call>
std::string refusal(const Call& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "nothing";
}

#define EXPECT_REFUSAL(call, words) EXPECT_PRED_FORMAT2(testing::IsSubstring, words, refusal([&] { call; }))

Tensor classification_loss(const Tensor& logits) {
  const Tensor rows = logits.flatten(0, -2);
  return torch::cross_entropy_loss(rows, torch::arange(rows.size(0), rows.device()) % rows.size(1));
}

TEST_F(Api, AnMlpTrainsInOneExecutionAStep) {
  const auto make = [] {
    return nn::Sequential(nn::Linear(6, 16), nn::BatchNorm1d(16), nn::ReLU(), nn::Linear(16, 12), nn::SiLU(),
                          nn::Linear(12, 12), nn::PReLU(), nn::LayerNorm(nn::LayerNormOptions({12})), nn::Tanh(),
                          nn::Linear(12, 3));
  };
  const auto loss = [](const Tensor& y) {
    const Tensor target = torch::where(y > 0, 0.75, 0.25).to(y.dtype());
    return torch::mse_loss(y, target) + torch::l1_loss(y, target) + torch::huber_loss(y, target) +
           torch::binary_cross_entropy_with_logits(y, target) + torch::binary_cross_entropy(y.sigmoid(), target);
  };
  expect_to_train<optim::RMSprop>(make, optim::RMSpropOptions(1e-3).eps(1e-4),
                                  torch::randn({10, 6}, torch::kDouble), loss);
}

TEST_F(Api, AConvolutionalNetworkTrainsInOneExecutionAStep) {
  const auto make = [] {
    return nn::Sequential(nn::Conv2d(nn::Conv2dOptions(3, 8, 3).padding(1)), nn::BatchNorm2d(8), nn::ReLU(true),
                          nn::MaxPool2d(2), nn::ConvTranspose2d(nn::ConvTranspose2dOptions(8, 4, 2).stride(2)),
                          nn::GroupNorm(2, 4), nn::Hardtanh(), nn::AvgPool2d(2), nn::AdaptiveAvgPool2d(2),
                          nn::Flatten(), nn::Linear(16, 5));
  };
  expect_to_train<optim::SGD>(make, optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.01),
                              torch::randn({8, 3, 12, 12}, torch::kDouble), classification_loss);
}

TEST_F(Api, AnOpWithNoShapeFunctionStaysInTheGraph) {
  const auto loss = [](const Tensor& y) {
    return torch::glu(torch::pixel_shuffle(y.view({8, 4, 2, 2}), 2)).square().mean();
  };
  expect_to_train<optim::Adam>([] { return nn::Sequential(nn::Embedding(10, 16)); },
                               optim::AdamOptions(0.1).amsgrad(true), torch::randint(10, {8}, torch::kLong), loss);
}

// Its attention reads whether the queries equal the keys, which cuts the step.
TEST_F(Api, LibtorchsOwnTransformerLayerTrains) {
  const auto make = [] {
    const auto options = nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(16).dropout(0);
    return nn::Sequential(nn::Embedding(10, 8), nn::TransformerEncoderLayer(options), nn::Linear(8, 10));
  };
  expect_to_train<optim::AdamW>(make, optim::AdamWOptions(0.01).eps(1e-4), torch::randint(10, {8, 4}, torch::kLong),
                                classification_loss, /*in_one_execution=*/false);
}

TEST_F(Api, DropoutFollowsTheSeedOnAnyMeshAndCutsNothing) {
  const auto gradient = [&](const plait::PartitionSpec& spec, uint64_t seed) {
    plait::manual_seed(seed);
    const Tensor x = put(torch::ones({8, 8}, torch::requires_grad()), spec);
    nn::Dropout(0.5)(x).sum().backward();
    return x.grad().cpu();
  };
  const Tensor first = gradient({"fsdp", "tp"}, 1);
  EXPECT_EQ(plait::metrics().executions, 1);
  EXPECT_TRUE(first.equal(gradient({{}, {"tp", "fsdp"}}, 1)));
  EXPECT_FALSE(first.equal(gradient({"fsdp", "tp"}, 2)));
}

TEST_F(Api, AShardedModuleSavesAndLoadsAsAPlainOne) {
  plait::SpmdFullyShardedDataParallel model(nn::Linear(4, 6), mesh);
  std::stringstream file;
  torch::save(model.module(), file);
  nn::Linear plain(4, 6);
  torch::load(plain, file, torch::kCPU);
  EXPECT_TRUE(plain->weight.equal(model->weight.cpu()));
}

TEST_F(Api, ShardsAreWhereTheSpecSays) {
  const Tensor whole = torch::arange(30).view({5, 6});
  const Tensor x = put(whole, {"fsdp", "tp"});
  EXPECT_EQ(to_hlo(plait::sharding_of(x).value_or(plait::Sharding{})), "{devices=[2,2]0,1,2,3}");
  std::vector<Tensor> parts;
  for (const plait::LocalShard& shard : plait::local_shards(x)) parts.push_back(shard.data);
  EXPECT_TRUE(parts.at(2).equal(whole.slice(0, 3).slice(1, 0, 3)));
  EXPECT_TRUE(plait::from_local_shards(parts, mesh, {0, 1}, {5, 6}).cpu().equal(whole));
  EXPECT_EQ(plait::visualize_tensor_sharding(put(whole[0].slice(0, 1), {{"fsdp", "tp"}})),
            "┌─────────┬─────────┬─────────┬─────────┐\n"
            "│  CPU 0  │  CPU 1  │  CPU 2  │  CPU 3  │\n"
            "│  [0:2]  │  [2:4]  │  [4:5]  │  [5:5]  │\n"
            "└─────────┴─────────┴─────────┴─────────┘\n");
}

TEST_F(Api, AShardingsTextHasTheSamePictureAsItsTensor) {
  EXPECT_EQ(plait::visualize_sharding("{devices=[2,2]<=[2,2]T(1,0)}"),
            plait::visualize_tensor_sharding(put(torch::ones({4, 4}), {"tp", "fsdp"})));
}

TEST_F(Api, TheLoaderShardsEachBatchAndSyncsAfterIt) {
  const Tensor data = torch::randn({12, 3});
  const auto batches = torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(
      torch::data::datasets::TensorDataset(data).map(torch::data::transforms::Stack<torch::data::TensorExample>()),
      4);
  std::vector<Tensor> doubled;
  for (const auto& batch : plait::MpDeviceLoader(*batches, plait::device(), {{mesh, {{"fsdp", "tp"}, {}}}})) {
    EXPECT_EQ(plait::local_shards(batch.data).at(3).data.sizes(), torch::IntArrayRef({1, 3}));
    doubled.push_back(batch.data * 2);
  }
  EXPECT_EQ(plait::metrics().executions, 3);
  EXPECT_TRUE(torch::cat(doubled).cpu().equal(data * 2));
}

TEST_F(Api, PerDeviceCodeGivesTheWholeProductAndItsGradient) {
  const auto multiply = [&](const torch::Tensor& x, const torch::Tensor& w) {
    return plait::all_reduce("sum", x.mm(w), 1, {mesh, "tp"});
  };
  const auto product = plait::shard_map(multiply, mesh, {{"fsdp", "tp"}, {"tp", {}}}, {{"fsdp", {}}});

  const Tensor x = torch::randn({4, 6}, torch::kDouble);
  const Tensor w = torch::randn({6, 2}, torch::kDouble).requires_grad_();
  const Tensor own = put(w, {{}, {}});
  const Tensor y = product(x.to(plait::device()), own);
  y.square().sum().backward();
  x.mm(w).square().sum().backward();
  EXPECT_TRUE(y.cpu().allclose(x.mm(w)));
  EXPECT_TRUE(own.grad().cpu().allclose(w.grad()));
}

TEST_F(Api, CollectivesTakeAllDevicesOrListsOfThem) {
  const auto exchange = [&](const Tensor& x, int factor) {
    const Tensor all = plait::all_gather(x * factor);
    return std::vector{all, plait::reduce_scatter("sum", all, 0.5, 0, 4),
                       plait::all_reduce("max", x, 1, {{0, 3}, {1, 2}}),
                       plait::collective_permute(x, {{0, 1}}) + plait::axis_index(mesh, "tp")};
  };
  const plait::PartitionSpec each{{"fsdp", "tp"}};
  const Tensor x = torch::tensor({1, 2, 3, 4}).to(plait::device());
  const auto results = plait::shard_map(exchange, mesh, {each}, {{{}}, each, each, each})(x, 10);
  const Tensor expected = torch::tensor({{10, 20, 30, 40}, {20, 40, 60, 80}, {4, 3, 3, 4}, {0, 2, 0, 1}});
  EXPECT_TRUE(torch::stack(results).cpu().equal(expected));
}

TEST_F(Api, MistakesAreRefusedWithTheirCause) {
  const Tensor x = torch::ones({4, 4}).to(plait::device());
  const std::vector<Tensor> batches;
  EXPECT_REFUSAL(plait::use_spmd(2), "already started with 4");
  EXPECT_REFUSAL(plait::make_mesh({{"x", 3}}), "needs 3 devices");
  EXPECT_REFUSAL(plait::mark_sharding(x, mesh, {"fsdp"}), "has 1 entry");
  EXPECT_REFUSAL(plait::mark_sharding(x.cpu(), mesh, {"fsdp", "tp"}), "is on cpu");
  EXPECT_REFUSAL(plait::mark_sharding(Tensor(), mesh, {}), "undefined");
  EXPECT_REFUSAL(plait::fsdp_data_axes(mesh.view({"tp"}), {}), "no axis 'fsdp'");
  EXPECT_REFUSAL(plait::MpDeviceLoader(batches, torch::kCPU), "but got cpu");
  EXPECT_REFUSAL(plait::all_gather(x), "got a whole tensor");
  EXPECT_REFUSAL(plait::shard_map(std::identity(), mesh, {}, {})(x), "got 1 tensors as arguments, but 0 specs");
  EXPECT_THROW(x.mm(x.slice(0, 1)), c10::Error);
  const plait::Mesh too_large = plait::Mesh::of_sizes({{"x", 8}}, 8);
  EXPECT_THROW(plait::mark_sharding(x + 1, too_large, {"x", {}}).sum().item(), c10::Error);
}

TEST(ApiDeathTest, AProgramMayEndWhileItsStepIsRunning) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto program = [] {
    const Tensor bad =
        torch::arange(4, plait::device()).index_select(0, torch::arange(8.0, plait::device()).to(torch::kLong));
    plait::sync();
    std::exit(0);
  };
  EXPECT_EXIT(program(), testing::ExitedWithCode(1), "a step failed as the program was ending.*out of");
}

}  // namespace
