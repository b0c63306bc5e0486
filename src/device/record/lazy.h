// What stands behind a tensor on the plait device.
//
// A tensor is an ordinary TensorImpl with true sizes and strides. Its storage has no memory, only a cell, which
// holds the storage's current content as a lazy value. Values never change; a write gives the cell a new one.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <deque>
#include <memory>
#include <thread>

#include "base/cache.h"
#include "device/record/integer_range.h"
#include "device/record/variation.h"
#include "runtime/buffer.h"

namespace plait {

// How a value's elements lie in a storage. It is dense, and starts at offset 0.
struct Layout {
  TensorType type;
  Shape strides;
};

using LayoutPtr = std::shared_ptr<const Layout>;
using TypePtr = std::shared_ptr<const TensorType>;

LayoutPtr contiguous_layout(TensorType type);
inline TypePtr type_of(const LayoutPtr& layout) { return {layout, &layout->type}; }

// It is on the host, on the devices, failed, or else pending: the result of an op on the trace.
struct Lazy {
  explicit Lazy(TypePtr of) : type(std::move(of)) {}

  TypePtr type;
  // A private snapshot, of which each device takes its shard at the first use.
  at::Tensor host;
  BufferPtr buffer;
  std::exception_ptr error;

  // That of an annotation. A buffer has its own.
  ConstraintPtr constraint;
  Location annotated_at = Location::unknown;
  // During a dry run: what its buffer would have.
  ConstraintPtr planned;
  bool parameter = false;
  bool from_parameter = false;
  bool per_device = false;
  // For a per-device value: how its elements vary, and how the shards that it comes from do. The two differ for
  // `zeros_like(shard)`. Random numbers for it follow the second.
  Variation variation;
  Variation shards;
  // It is made of parameters alone.
  bool of_weights = false;
  // With automatic sharding: data meets a weight in the op that makes it, so its step may be split.
  bool invites_splitting = false;
  // The trace's epoch at which its upload was last counted.
  uint64_t counted_in = 0;
  // For int64 that came from the host, or from ops whose results have known bounds.
  std::optional<IntegerRange> range;
  // That of the entry that made it.
  uint64_t serial = 0;
  // See fingerprint.h.
  uint64_t fingerprint = 0;
  // The cells whose content it is. Only values that something holds are computed.
  std::atomic<int> holders{0};

  // Scratch space for flushing. It is valid if `stamp` is the current flush's.
  uint64_t stamp = 0;
  ValueId id = -1;
  bool needed = false;
  bool kept = false;
  bool shared = false;
  bool feeds_shared = false;

  bool is_pending() const { return !host.defined() && !buffer && !error; }
  // Null unless it is computed.
  const ConstraintPtr& computed_constraint() const { return buffer ? buffer->constraint : planned; }
  const ConstraintPtr& known_constraint() const {
    return computed_constraint() ? computed_constraint() : constraint;
  }
  void rethrow_if_failed() const;
};

using LazyPtr = std::shared_ptr<Lazy>;

// What a cell holds.
struct Content {
  // Null until something is written. Reading it then gives zeros.
  LazyPtr value;
  // Null until a tensor has used the storage.
  LayoutPtr layout;
  // Every value that is written is constrained to it.
  ConstraintPtr annotation;
  Location annotated_at = Location::unknown;
};

class Cell final : public c10::intrusive_ptr_target {
 public:
  Cell();
  ~Cell() override;
  Cell(const Cell&) = delete;
  Cell& operator=(const Cell&) = delete;
  // Searches all the cells. Null if none has that address.
  static Cell* at_address(const void* address);
  void release_resources() override { set({}); }

  const Content& content() const { return content_; }
  void set(Content content);
  void set_value(LazyPtr value);

  // The annotations of views that cover only a part, by their geometry, the newest last.
  std::vector<std::pair<Key, ConstraintPtr>> view_annotations;
  // Counts the cells of the process.
  static inline std::atomic<uint64_t> next_number{0};
  const uint64_t number = next_number++;
  bool parameter = false;
  // If it was made like another tensor: that one's `Lazy::shards`.
  std::optional<Variation> made_like;
  // With automatic sharding: whether it has been part of a training step, which decided its sharding.
  std::atomic<bool> has_trained{false};
  // Whether a tensor is registered to have its gradient follow the annotation.
  bool tracked = false;
  // The thread that last used it in a forward pass, and so the one that may touch that gradient.
  std::thread::id trainer;
  // The trace's epoch at the last write, and the last flush that has seen the cell.
  std::atomic<uint64_t> written_in{0};
  uint64_t stamp = 0;
  std::atomic<const void*> address{nullptr};

 private:
  Content content_;
  // The living cells form a list.
  Cell* older_ = nullptr;
  Cell* newer_ = nullptr;
};

bool is_plait(const at::Tensor& tensor);
// The tensor itself, unless it is a view.
const at::TensorBase& base_of(const at::TensorBase& tensor);
Cell& cell_of(const c10::Storage& storage);
c10::weak_intrusive_ptr<Cell> weak_reference(Cell& cell);
inline Cell& cell_of(const at::Tensor& tensor) { return cell_of(tensor.storage()); }

// Gives each storage a cell, and a range of addresses that is its own but is never dereferenced.
c10::DataPtr allocate_cell(size_t bytes, c10::intrusive_ptr<Cell> cell = c10::make_intrusive<Cell>());

c10::Storage new_storage(const LayoutPtr& layout, LazyPtr value);
at::Tensor tensor_over(c10::Storage storage, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                       c10::ScalarType dtype, int64_t offset = 0);
// A tensor that is the whole of a new storage.
at::Tensor new_tensor(const LayoutPtr& layout, LazyPtr value);
// The same with any strides, and no content.
at::Tensor new_empty_tensor(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype);

// With the tensor's strides if they are dense, and otherwise contiguous.
LayoutPtr layout_like(const at::Tensor& tensor);
// The layout of a tensor that is the whole of its storage; otherwise null.
LayoutPtr covering_layout(const at::Tensor& tensor);
// Whether the tensor sees the storage exactly as `layout` does.
bool has_layout(const at::Tensor& tensor, const Layout& layout);
void append_geometry(Key& key, const at::Tensor& tensor);
void append_key(Key& key, const TensorType& type);

}  // namespace plait
