#pragma once

// Which devices are known to hold the same elements of a per-device value.
//
// On the mesh (x: 2, y: 2), a shard of a tensor that is split over x has the classes 0, 0, 2, 2. An op's result
// varies wherever an operand does, and an all-reduce over x makes it the same everywhere again.

#include <atomic>
#include <functional>
#include <memory>

#include "ir/collective.h"

namespace plait {

class Variation {
 public:
  // The same on every device.
  Variation() = default;
  // Devices with equal labels have the same value.
  Variation(int64_t devices, const std::function<Key(int64_t)>& label);

  // That of a value which depends on both.
  Variation operator|(const Variation& other) const;
  // That of the result of a collective on this value, among that many devices.
  Variation after(const Collective& collective, int64_t devices) const;

  bool varies() const { return classes_ != nullptr; }
  bool varies_along(const Axes& axes) const;
  // By device: the first device with the same value. Only if it varies.
  const Shape& classes() const { return *classes_; }

  // Until it is set, no value varies, and ops need not ask.
  static inline std::atomic<bool> is_in_use{false};

 private:
  int64_t class_of(int64_t device) const { return varies() ? classes()[device] : 0; }

  std::shared_ptr<const Shape> classes_;
};

}  // namespace plait
