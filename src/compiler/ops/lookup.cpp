#include "compiler/ops/lookup.h"

#include "compiler/ops/families.h"

namespace plait {

Lookup::Lookup(const Op& op) : table(op.slot(0)) {
  if (op.has("dim")) {
    if (table.rank() > 0) indices.push_back({op.dims("dim", table.rank())[0], op.tensor("index")});
  } else if (op.tensor("indices")) {
    indices.push_back({0, op.tensor("indices")});
  }
  const std::vector<Slot> listed = op.tensors("indices");
  for (int64_t d = 0; d < std::ssize(listed); ++d) {
    if (listed[d]) indices.push_back({d, listed[d]});
  }

  Shape indexed;
  for (const auto& [dim, slot] : indices) {
    indexed.push_back(dim);
    shape = broadcast(shape, slot.type.shape);
    has_mask |= slot.type.dtype == DType::boolean || slot.type.dtype == DType::uint8;
  }
  if (op.family() == "gather" || op.family().starts_with("scatter")) return;
  // These take an index without dimensions for a list of one.
  if (op.has("dim")) shape = {product(shape)};
  kept = rules::other_dims(indexed, table.rank());
  const bool adjacent = !indexed.empty() && indexed.back() - indexed.front() + 1 == std::ssize(indexed);
  start = adjacent ? indexed.front() : 0;
}

bool Lookup::picks_few() const {
  if (has_mask || indices.empty() || !can_be_picked(table.type.dtype)) return false;
  const int64_t picked = product(shape) * product(permuted(table.type.shape, kept));
  return picked > 0 && 2 * picked <= product(table.type.shape);
}

bool can_be_picked(DType dtype) { return is_named(dtype) && dtype < DType::uint16 && dtype != DType::complex32; }

}  // namespace plait
