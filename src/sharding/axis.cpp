#include "sharding/axis.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/hash.h"
#include "base/message.h"

namespace plait {

const DeviceOrder* intern_order(const Shape& device_ids) {
  if (std::ranges::is_sorted(device_ids)) return nullptr;
  static std::mutex mutex;
  static auto& orders = *new std::map<Shape, DeviceOrder>;  // worker threads may outlive static destructors
  const std::scoped_lock lock(mutex);
  const auto id = static_cast<int64_t>(hash_of(device_ids) >> 1 | 1);
  return &orders.try_emplace(device_ids, DeviceOrder{id, device_ids, inverse_permutation(device_ids)})
              .first->second;
}

int64_t tile_count(const Axes& axes) {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.size;
  return count;
}

int64_t tile_index(const Axes& axes, int64_t device) {
  int64_t index = 0;
  for (const Axis& axis : axes) {
    const int64_t digits = !axis.is_time()            ? position_of(axis.order, device % kOuterTime)
                           : axis.stride < kInnerTime ? device % kInnerTime
                                                      : device;
    index = index * axis.size + digits / axis.stride % axis.size;
  }
  return index;
}

int64_t with_tile_index(const Axes& axes, int64_t device, int64_t index) {
  for (size_t i = axes.size(); i-- > 0;) {
    const Axis& axis = axes[i];
    const int64_t position = position_of(axis.order, device);
    const int64_t change = index % axis.size - position / axis.stride % axis.size;
    device = device_at(axis.order, position + change * axis.stride);
    index /= axis.size;
  }
  return device;
}

bool independent(const Axis& a, const Axis& b) {
  return a.base() != b.base() || (a.order == b.order && (a.stride % b.end() == 0 || b.stride % a.end() == 0));
}

bool independent(const Axes& a, const Axes& b) {
  return std::ranges::all_of(
      a, [&](const Axis& x) { return std::ranges::all_of(b, [&](const Axis& y) { return independent(x, y); }); });
}

bool independent(const Axes& axes) {
  for (size_t i = 0; i < axes.size(); ++i) {
    for (size_t j = 0; j < i; ++j) {
      if (!independent(axes[i], axes[j])) return false;
    }
  }
  return true;
}

Axes operator+(Axes major, const Axes& minor) {
  major.insert(major.end(), minor.begin(), minor.end());
  return major;
}

Axes joined(const Axes& axes) {
  Axes result;
  for (const Axis& axis : axes) {
    if (axis.size == 1) continue;
    if (!result.empty() && result.back().order == axis.order && result.back().stride == axis.end()) {
      result.back() = {axis.stride, axis.size * result.back().size, axis.order};
    } else {
      result.push_back(axis);
    }
  }
  return result;
}

Axes as_set(Axes axes) {
  std::ranges::stable_sort(axes, std::greater<>(), &Axis::stride);
  return joined(axes);
}

Axes cut_at(const Axes& axes, const Axes& others) {
  Axes pieces = axes;
  for (const Axis& other : others) {
    for (const int64_t cut : {other.stride, other.end()}) {
      auto piece = std::ranges::find_if(pieces, [&](const Axis& axis) {
        return axis.base() == other.base() && axis.order == other.order && axis.stride < cut && cut < axis.end() &&
               cut % axis.stride == 0 && axis.end() % cut == 0;
      });
      if (piece == pieces.end()) continue;
      const Axis major{cut, piece->end() / cut, piece->order};
      piece->size = cut / piece->stride;
      pieces.insert(piece, major);
    }
  }
  return pieces;
}

Axes without(const Axes& axes, const Axes& others) {
  Axes pieces = cut_at(axes, others);
  std::erase_if(pieces, [&](const Axis& piece) { return !independent(Axes{piece}, others); });
  return joined(pieces);
}

std::optional<std::pair<Axes, Axes>> split_axes(const Axes& axes, int64_t count) {
  Axes major;
  Axes minor;
  for (const Axis& axis : axes) {
    if (count == 1) {
      minor.push_back(axis);
    } else if (count % axis.size == 0) {
      major.push_back(axis);
      count /= axis.size;
    } else if (axis.size % count == 0) {
      minor.push_back({axis.stride, axis.size / count, axis.order});
      major.push_back({minor.back().end(), count, axis.order});
      count = 1;
    } else {
      return std::nullopt;
    }
  }
  if (count != 1) return std::nullopt;
  return std::pair{major, minor};
}

Axes remaining_axes(const Axes& used, int64_t device_count) {
  const DeviceOrder* order = used.empty() ? nullptr : used.front().order;
  return without({{1, device_count, order}}, used);
}

std::string to_string(const Axes& axes) {
  return join(axes, ",", [](const Axis& axis) {
    return concat(axis.size, ":", axis.stride, axis.order != nullptr ? concat("@", axis.order->id % 1000) : "");
  });
}

}  // namespace plait
