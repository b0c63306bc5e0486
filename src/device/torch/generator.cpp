#include "device/torch/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/PhiloxRNGEngine.h>

#include <cstring>

namespace plait {
namespace {

class GeneratorImpl final : public c10::GeneratorImpl {
 public:
  explicit GeneratorImpl(RandomCall next)
      : c10::GeneratorImpl({c10::kPrivateUse1, 0}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        next_(next) {}

  void set_current_seed(uint64_t seed) override { next_ = {seed, 0}; }
  uint64_t current_seed() const override { return next_.seed; }
  void set_offset(uint64_t offset) override { next_.call = offset; }
  uint64_t get_offset() const override { return next_.call; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return next_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(next_), "plait: a random state has ", sizeof(next_), " bytes, not ",
                state.numel());
    std::memcpy(&next_, state.data(), sizeof(next_));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(next_)}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &next_, sizeof(next_));
    return state.getIntrusivePtr();
  }

 private:
  GeneratorImpl* clone_impl() const override { return new GeneratorImpl(next_); }

  RandomCall next_;
};

}  // namespace

at::Generator new_generator(uint64_t seed) { return at::make_generator<GeneratorImpl>(RandomCall{seed, 0}); }

const at::Generator& default_generator() {
  // Starting from the CPU's seed honours a torch.manual_seed that came before the device existed.
  static const auto& generator =
      *new at::Generator(new_generator(at::detail::getDefaultCPUGenerator().current_seed()));
  return generator;
}

RandomCall next_random_call(const std::optional<at::Generator>& generator) {
  const at::Generator& source = generator && generator->defined() ? *generator : default_generator();
  TORCH_CHECK(source.device().is_privateuseone(), "Expected a 'plait' device type for generator but found '",
              source.device().type(), "'. Make one with torch.Generator('plait').");
  c10::GeneratorImpl& state = *source.unsafeGetGeneratorImpl();
  const std::scoped_lock lock(state.mutex_);
  const RandomCall taken{state.current_seed(), state.get_offset()};
  state.set_offset(taken.call + 1);
  return taken;
}

at::Generator host_generator(const std::optional<at::Generator>& generator) {
  const RandomCall taken = next_random_call(generator);
  return at::detail::createCPUGenerator(at::Philox4_32(taken.seed, taken.call)());
}

}  // namespace plait
