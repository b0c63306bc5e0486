// An axis is one digit of a device's position in a mesh's device order.
//
// In a (2, 4) mesh the axes are {stride 4, size 2} and {stride 1, size 4}; the device at position 6 has the
// indices 1 and 2. A flattened axis is a list of digits, and a part of an axis is a smaller digit, so meshes
// of different shapes over one order need no translation.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/shape.h"

namespace plait {

// A permutation of the devices. Orders are interned, so equal ones are one pointer; null is 0, 1, 2, ...
struct DeviceOrder {
  // The same in every process, and not 0.
  int64_t id;
  Shape device_at;
  Shape position_of;
};

const DeviceOrder* intern_order(const Shape& device_ids);
inline int64_t device_at(const DeviceOrder* order, int64_t position) {
  return order != nullptr ? order->device_at[position] : position;
}
inline int64_t position_of(const DeviceOrder* order, int64_t device) {
  return order != nullptr ? order->position_of[device] : device;
}

// Time splits a tensor as devices do. A node that works on one tile runs as if on a device whose id has further
// digits, from these strides on: one set for a loop of tiles, and one for a loop within that.
inline constexpr int64_t kOuterTime = int64_t{1} << 32;
inline constexpr int64_t kInnerTime = int64_t{1} << 47;

struct Axis {
  int64_t stride = 1;
  int64_t size = 1;
  const DeviceOrder* order = nullptr;

  int64_t end() const { return stride * size; }
  // The least stride of its kind: 1 for devices, or one of the two above.
  int64_t base() const { return stride >= kInnerTime ? kInnerTime : stride >= kOuterTime ? kOuterTime : 1; }
  bool is_time() const { return stride >= kOuterTime; }
  bool operator==(const Axis&) const = default;
};

// Major to minor.
using Axes = std::vector<Axis>;

int64_t tile_count(const Axes& axes);
// The number that the device's digits spell.
int64_t tile_index(const Axes& axes, int64_t device);
// The device whose digits spell `index` on `axes`, and equal those of `device` everywhere else.
int64_t with_tile_index(const Axes& axes, int64_t device, int64_t index);

// Whether every combination of indices occurs on equally many devices. Only such axes can split one tensor.
bool independent(const Axis& a, const Axis& b);
bool independent(const Axes& a, const Axes& b);
bool independent(const Axes& axes);

Axes operator+(Axes major, const Axes& minor);
// Drops axes of size 1 and joins neighbours that form one digit. Equal splits are then equal lists.
Axes joined(const Axes& axes);
// The joined form of axes whose order has no meaning.
Axes as_set(Axes axes);
// Cuts digits where one of `others` begins or ends, so that each piece lies inside or outside of them.
Axes cut_at(const Axes& axes, const Axes& others);
Axes without(const Axes& axes, const Axes& others);
inline Axes shared_axes(const Axes& axes, const Axes& others) { return without(axes, without(axes, others)); }
// The leading axes that make `count` tiles, and the rest; nothing if no cut gives that count.
std::optional<std::pair<Axes, Axes>> split_axes(const Axes& axes, int64_t count);
// The digits of a position that `used` leaves over, major first.
Axes remaining_axes(const Axes& used, int64_t device_count);

// "2:4" is the digit with size 2 and stride 4.
std::string to_string(const Axes& axes);

}  // namespace plait
