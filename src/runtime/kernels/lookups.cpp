// Reads and writes by index, where each device has one range of an indexed dimension. A plait::check has held the
// indices against the whole table.
#include <ATen/ops/index.h>

#include "compiler/ops/lookup.h"
#include "compiler/ops/op_info.h"
#include "runtime/kernel.h"
#include "runtime/pieces.h"

namespace plait {
namespace {

using at::Tensor;

bool is_split(const Value& table, const Lookup& lookup) {
  return std::ranges::any_of(lookup.indices,
                             [&](const Lookup::Index& index) { return !table.sharding.dims[index.dim].empty(); });
}

// Makes the indices count from the start of the device's shard. Gives where they point outside it, and are now 0.
Tensor localize(Frame& frame, const Lookup& lookup) {
  const Value& table = frame.operand_value(0);
  Tensor foreign;
  for (const auto& [dim, slot] : lookup.indices) {
    if (table.sharding.dims[dim].empty()) continue;
    const Range own = frame.ranges(table, dim)[0];
    Tensor& ids = frame.operands[slot.index];
    ids = ids.to(at::kLong).remainder(table.type.shape[dim]).sub_(own.start);
    const Tensor outside = ids.lt(0).logical_or_(ids.ge(own.size()));
    ids.masked_fill_(outside, 0);
    foreign = foreign.defined() ? foreign.logical_or(outside) : outside;
  }
  return foreign;
}

Kernel read(const Graph& program, const Node& node) {
  const Lookup lookup(Op(program, node));
  if (!is_split(program.values[node.operands[0]], lookup)) return {};
  return [lookup, kernel = aten_kernel(node)](Frame& frame) {
    Tensor foreign = localize(frame, lookup);
    kernel(frame);
    for (int64_t d = lookup.start; d < std::ssize(lookup.kept); ++d) foreign = foreign.unsqueeze(-1);
    frame.results[0].masked_fill_(foreign, minus_zero(frame.result_dtype()));
  };
}

// Leaves one list of the places that are this device's, and the values for those.
void drop_foreign(Frame& frame, const Lookup& lookup, const Tensor& foreign, const Slot& values) {
  const Tensor own = foreign.logical_not().expand(lookup.shape).flatten().nonzero().squeeze(1);
  for (const Lookup::Index& index : lookup.indices) {
    Tensor& ids = frame.operands[index.slot.index];
    ids = ids.expand(lookup.shape).flatten().index_select(0, own);
  }
  if (!values) return;
  Shape listed = permuted(frame.operands[0].sizes().vec(), lookup.kept);
  Shape whole = listed;
  whole.insert(whole.begin() + lookup.start, lookup.shape.begin(), lookup.shape.end());
  listed.insert(listed.begin() + lookup.start, product(lookup.shape));
  Tensor& given = frame.operands[values.index];
  given = given.expand(whole).reshape(listed).index_select(lookup.start, own);
}

Restore saved_elements(const Frame& frame, const Lookup& lookup) {
  const Tensor& table = frame.operands[0];
  c10::List<std::optional<Tensor>> places;
  for (const auto& [dim, slot] : lookup.indices) {
    places.resize(dim);
    places.push_back(frame.operands[slot.index]);
  }
  return [=, saved = at::index(table, places)](const Tensor& target) { target.index_put_(places, saved); };
}

// A sum needs no list of the device's own places, which a GPU's host would wait for. What belongs elsewhere adds
// nothing to the first element.
void blank_foreign(Tensor& terms, const Tensor& foreign) {
  terms = terms.as_strided(foreign.sizes(), terms.strides()).masked_fill(foreign, minus_zero(terms.scalar_type()));
}

// Leaves a scatter into the flattened table, of the elements that are this device's.
void flatten_scatter(Frame& frame, const Lookup::Index& index, const Tensor& foreign, const Slot& values) {
  const std::vector<Tensor> own = foreign.logical_not().nonzero().unbind(1);
  const c10::List<std::optional<Tensor>> places(std::vector<std::optional<Tensor>>(own.begin(), own.end()));
  const Tensor table = frame.operands[0].contiguous();
  Tensor& ids = frame.operands[index.slot.index];
  ids = at::index(ids, places).mul_(table.stride(index.dim));
  for (int64_t d = 0; d < table.dim(); ++d) {
    if (d != index.dim) ids.add_(own[d], table.stride(d));
  }
  if (values) frame.operands[values.index] = at::index(frame.operands[values.index], places);
  frame.operands[0] = table.view(-1);
}

Kernel scatter(const Graph& program, const Node& node) {
  const Op op(program, node);
  const Lookup lookup(op);
  const bool splits = is_split(program.values[node.operands[0]], lookup);
  if (!splits && !can_be_undone(op)) return {};
  const bool flattens = splits && op.family() != "scatter_add";
  auto call = std::make_shared<Call>(*node.call);
  if (flattens) call->set("dim", int64_t{0});
  return [=, values = op.tensor("src"), kernel = aten_kernel({call})](Frame& frame) {
    const Tensor foreign = splits ? localize(frame, lookup) : Tensor();
    const auto& [dim, index] = lookup.indices[0];
    if (frame.restore != nullptr) {
      const Tensor ids = frame.operands[index.index];
      *frame.restore = [dim, ids, saved = frame.operands[0].gather(dim, ids)](const Tensor& target) {
        target.scatter_(dim, ids, saved);
      };
    }
    if (flattens) flatten_scatter(frame, lookup.indices[0], foreign, values);
    if (splits && !flattens) blank_foreign(frame.operands[values.index], foreign);
    kernel(frame);
    if (flattens) frame.results[0] = frame.results[0].view(frame.result_shapes[0]);
  };
}

Kernel write(const Graph& program, const Node& node) {
  const Op op(program, node);
  const Lookup lookup(op);
  const bool splits = is_split(program.values[node.operands[0]], lookup);
  if (!splits && !can_be_undone(op)) return {};
  return [=, values = op.tensor(op.has("source") ? "source" : "values"), kernel = aten_kernel(node)](Frame& frame) {
    if (splits) drop_foreign(frame, lookup, localize(frame, lookup), values);
    if (frame.restore != nullptr) *frame.restore = saved_elements(frame, lookup);
    kernel(frame);
  };
}

}  // namespace

void add_lookup_kernels(KernelTable& table) {
  for (const char* family : {"embedding", "index", "index_select", "gather"}) table[family] = read;
  for (const char* family : {"scatter", "scatter_add", "scatter_reduce"}) table[family] = scatter;
  for (const char* family :
       {"index_add", "index_copy", "index_fill", "index_reduce", "index_put", "_index_put_impl"})
    table[family] = write;
}

}  // namespace plait
