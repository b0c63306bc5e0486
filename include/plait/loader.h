// Brings batches to the device.
#pragma once

#include <iterator>
#include <utility>

#include "plait/nested.h"
#include "plait/sharding.h"

namespace plait {

// Wraps a range of batches, such as a torch::data loader, for a range-based `for`. It uploads each batch, and syncs
// between batches, so the devices work while the next is read. See `visit_tensors` for what a batch may be.
template <typename Batches>
class MpDeviceLoader {
  using Position = decltype(std::begin(std::declval<Batches&>()));
  using End = decltype(std::end(std::declval<Batches&>()));

 public:
  // `batches` must outlive the loader. A tensor takes the first spec of its rank, and is replicated if there is
  // none.
  MpDeviceLoader(Batches& batches, c10::Device target, std::vector<ShardingSpec> input_sharding = {},
                 int64_t batches_per_execution = 1)
      : batches_(batches), specs_(std::move(input_sharding)), batches_per_execution_(batches_per_execution) {
    if (target.type() != device().type())
      throw std::invalid_argument("MpDeviceLoader: device must be plait::device(), but got " + target.str() + ".");
    if (batches_per_execution < 1) {
      throw std::invalid_argument("MpDeviceLoader: batches_per_execution must be at least 1, but got " +
                                  std::to_string(batches_per_execution) + ".");
    }
  }

  class Iterator {
   public:
    Iterator(const MpDeviceLoader& loader, Position position) : loader_(loader), position_(std::move(position)) {}

    auto operator*() {
      auto batch = *position_;
      visit_tensors(batch, [&](at::Tensor& tensor) { tensor = loader_.upload(tensor); });
      return batch;
    }

    Iterator& operator++() {
      if (++count_ % loader_.batches_per_execution_ == 0) sync();
      ++position_;
      return *this;
    }

    bool operator==(const End& end) const {
      if (position_ != end) return false;
      sync();
      return true;
    }

   private:
    const MpDeviceLoader& loader_;
    Position position_;
    int64_t count_ = 0;
  };

  Iterator begin() const {
    sync();
    return {*this, std::begin(batches_)};
  }

  End end() const { return std::end(batches_); }

 private:
  at::Tensor upload(const at::Tensor& tensor) const {
    for (const ShardingSpec& spec : specs_) {
      if (spec.can_apply(tensor)) return spec.apply(tensor);
    }
    return tensor.to(device());
  }

  Batches& batches_;
  std::vector<ShardingSpec> specs_;
  int64_t batches_per_execution_;
};

}  // namespace plait
