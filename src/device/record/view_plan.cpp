#include "device/record/view_plan.h"

#include <algorithm>

#include "base/message.h"
#include "ir/ops.h"
#include "ir/view.h"
#include "runtime/dtype.h"

namespace plait {
namespace {

// Builds a chain, leaving out the ops that would change nothing.
class ChainWriter {
 public:
  ChainWriter(SignatureCache& signatures, TensorType type) : signatures_(signatures), type_(std::move(type)) {}

  const TensorType& type() const { return type_; }

  void permute(const Shape& order) {
    order_ = order_.empty() ? order : permuted(order_, order);
    type_.shape = permuted(type_.shape, order);
  }

  void reshape(const Shape& shape) { change(ops::kReshape, {shape, type_.dtype}); }
  void expand(const Shape& shape) { change(ops::kExpand, {shape, type_.dtype}); }
  void bitcast(const TensorType& type) { change(ops::kBitcast, type); }

  Chain finish() {
    flush();
    return std::exchange(chain_, {});
  }

 private:
  // Permutations wait, since the next one often undoes them.
  void flush() {
    const Shape order = std::exchange(order_, {});
    if (std::ranges::is_sorted(order)) return;
    const TensorType before{permuted(type_.shape, inverse_permutation(order)), type_.dtype};
    chain_.push_back(
        {signatures_.own(ops::kPermute, {&before}, type_, order, [&](Signature&) { return ops::permute(order); }),
         {}});
  }

  void change(const char* op, const TensorType& type) {
    if (type == type_) return;
    flush();
    chain_.push_back({signatures_.own(op, {&type_}, type, {}, [&](Signature&) { return ops::unary(op); }), {}});
    type_ = type;
  }

  SignatureCache& signatures_;
  TensorType type_;
  Shape order_;
  Chain chain_;
};

// The same bytes, as a contiguous tensor of another dtype. Only the last dimension changes, if it can.
struct Reinterpretation {
  Shape before;
  TensorType after;

  Reinterpretation(const TensorType& type, DType dtype) : before(type.shape) {
    const int64_t from = element_bytes(type.dtype);
    const int64_t to = element_bytes(dtype);
    TORCH_CHECK(type.bytes() % to == 0, "plait cannot view a storage of ", type.bytes(), " bytes as ",
                to_torch(dtype));
    if (before.empty() || before.back() * from % to != 0) before = {product(before)};
    after = {before, dtype};
    after.shape.back() = before.back() * from / to;
  }
};

// The op that takes a part of `whole`, or with `update` the one that replaces it.
Link window_link(SignatureCache& signatures, const char* op, const TensorType& whole, const TensorType& part,
                 bool update, const char* list_name, const Shape& list, const Scalars& starts) {
  const auto make = [&](Signature&) {
    Call call{op, {{"self", Operand{0}, update ? 0 : -1}}};
    if (update) call.set("update", Operand{1});
    call.set(list_name, list);
    for (int i = 0; i < std::ssize(starts); ++i) call.set(concat("start", i), Lifted{i});
    return call;
  };
  return {update ? signatures.own(op, {&whole, &part}, whole, list, make)
                 : signatures.own(op, {&whole}, part, list, make),
          starts};
}

ViewPlan make_plan(SignatureCache& signatures, const Layout& stored, const at::Tensor& view) {
  const DType dtype = from_torch(view.scalar_type());
  const Shape sizes = view.sizes().vec();
  const Shape strides = view.strides().vec();
  const Shape memory_order = stride_order(stored.type.shape, stored.strides);
  const Shape in_memory = permuted(stored.type.shape, memory_order);

  ChainWriter open(signatures, stored.type);
  open.permute(memory_order);
  std::optional<Reinterpretation> cast;
  if (dtype != stored.type.dtype) {
    cast.emplace(open.type(), dtype);
    open.reshape(cast->before);
    open.bitcast(cast->after);
  }
  const Shape base = open.type().shape;
  int64_t last = view.storage_offset();
  for (size_t d = 0; d < sizes.size(); ++d) last += (sizes[d] - 1) * strides[d];
  TORCH_CHECK(last < product(base), "plait: a tensor of shape ", view.sizes(), " reaches beyond its storage");
  const std::optional<ViewPath> path =
      decode_view(base, contiguous_strides(base), sizes, strides, view.storage_offset());

  Shape distinct = sizes;
  for (size_t d = 0; d < sizes.size(); ++d) distinct[d] = strides[d] == 0 ? 1 : sizes[d];
  const bool covers = path && path->window == path->grid;
  ViewPlan plan;
  TensorType part{distinct, dtype};
  if (covers) {
    part = open.type();
  } else {
    const size_t kept = path ? 0 : shared_leading_dims(base, sizes, strides, view.storage_offset());
    Shape rows(base.begin(), base.begin() + static_cast<int64_t>(kept));
    rows.push_back(product(base) / product(rows));
    open.reshape(path ? path->grid : rows);
    plan.open = open.finish();
    Scalars starts;
    if (path) {
      part.shape = path->window;
      for (size_t d = 0; d < path->grid.size(); ++d) {
        if (path->window[d] != path->grid[d]) starts.emplace_back(path->starts[d]);
      }
    } else {
      starts.emplace_back(view.storage_offset());
    }
    const char* name = path ? "steps" : "strides";
    const Shape list = path ? path->steps : Shape(strides.begin() + static_cast<int64_t>(kept), strides.end());
    plan.take = {
        window_link(signatures, path ? ops::kSlice : ops::kStrided, open.type(), part, false, name, list, starts)};
    plan.put = {window_link(signatures, path ? ops::kUpdateSlice : ops::kUpdateStrided, open.type(), part, true,
                            name, list, starts)};
  }

  // Without a window in between, one chain does the whole of each direction, so that its permutations can cancel.
  ChainWriter gather(signatures, {distinct, dtype});
  ChainWriter present = covers ? open : ChainWriter(signatures, part);
  if (path) {
    present.reshape(path->packed);
    present.permute(path->order);
    gather.permute(inverse_permutation(path->order));
    gather.reshape(part.shape);
  }
  present.expand(sizes);
  plan.present = present.finish();
  if (!covers) plan.gather = gather.finish();

  ChainWriter close = covers ? gather : ChainWriter(signatures, open.type());
  close.reshape(base);
  if (cast) close.bitcast({cast->before, stored.type.dtype});
  close.reshape(in_memory);
  close.permute(inverse_permutation(memory_order));
  plan.close = close.finish();
  return plan;
}

}  // namespace

std::shared_ptr<const ViewPlan> ViewPlanner::plan(const Layout& base, const at::Tensor& view) {
  key_.assign({view.storage_offset()});
  append_geometry(key_, view);
  append_key(key_, base.type);
  append_list(key_, base.strides);
  if (const auto* known = plans_.find(key_)) return *known;
  return plans_.insert(key_, std::make_shared<ViewPlan>(make_plan(signatures_, base, view)));
}

}  // namespace plait
