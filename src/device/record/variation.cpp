#include "device/record/variation.h"

#include <algorithm>
#include <map>

namespace plait {

Variation::Variation(int64_t devices, const std::function<Key(int64_t)>& label) {
  std::map<Key, int64_t> first;
  Shape classes;
  for (int64_t device = 0; device < devices; ++device)
    classes.push_back(first.try_emplace(label(device), device).first->second);
  if (first.size() <= 1) return;
  classes_ = std::make_shared<Shape>(std::move(classes));
  is_in_use = true;
}

Variation Variation::operator|(const Variation& other) const {
  if (!other.varies() || classes_ == other.classes_) return *this;
  if (!varies() || classes() == other.classes()) return other;
  return {std::ssize(classes()), [&](int64_t device) { return Key{class_of(device), other.class_of(device)}; }};
}

Variation Variation::after(const Collective& collective, int64_t devices) const {
  std::vector<Key> labels(devices);
  for (int64_t device = 0; device < std::ssize(collective.sources); ++device) {
    const int64_t source = collective.sources[device];
    labels[device] = {source < 0 ? -1 : class_of(source)};
  }
  // Groups whose members bring the same values in the same order get the same results.
  std::map<Key, int64_t> kinds;
  for (const Shape& group : collective.groups) {
    Key members;
    for (const int64_t device : group) members.push_back(class_of(device));
    const int64_t kind = kinds.try_emplace(members, std::ssize(kinds)).first->second;
    for (int64_t place = 0; place < std::ssize(group); ++place)
      labels[group[place]] = {kind, collective.split_dim < 0 ? 0 : place};
  }
  return {devices, [&](int64_t device) { return labels[device]; }};
}

bool Variation::varies_along(const Axes& axes) const {
  return varies() && std::ranges::any_of(iota(classes().size()), [&](int64_t device) {
           return class_of(device) != class_of(with_tile_index(axes, device, 0));
         });
}

}  // namespace plait
