// Access to the trace. It holds the engine's mutex for as long as it lives (see engine.h for what that forbids).
#pragma once

#include "device/launch/engine.h"

namespace plait {

class Recorder {
 public:
  Recorder();

  SignatureCache& signatures() { return engine_.signatures_; }
  ViewPlanner& views() { return engine_.views_; }

  // Records an op, and gives its results.
  const Lazies& append(SignaturePtr signature, Lazies operands, Scalars scalars = {});
  LazyPtr apply(SignaturePtr signature, Lazies operands, Scalars scalars = {}) {
    return append(std::move(signature), std::move(operands), std::move(scalars))[0];
  }

  // Of the last op, whose one result is the same in every process though its operands are not.
  void set_fingerprint(uint64_t fingerprint);

  // The elements that a tensor sees, and new ones for it, of its shape and dtype.
  LazyPtr read(const at::Tensor& tensor);
  void write(const at::Tensor& tensor, LazyPtr value);
  // The same with one element for those that the tensor repeats, which only a fill may do.
  void write_distinct(const at::Tensor& tensor, LazyPtr value);

  // The value of the tensor's storage, in the storage's layout.
  const LazyPtr& read_whole(const at::Tensor& tensor);

  // The whole of a computed value, on the host. It must not be written to.
  at::Tensor assemble(const Buffer& buffer);

  // Makes the range of int64 exact, if the host can work them out.
  void find_exact_range(Lazy& value);
  // `snapshot` is a CPU tensor that nothing else refers to.
  LazyPtr upload(at::Tensor snapshot);
  LazyPtr full(const TensorType& type, const c10::Scalar& value);
  // Changes the dtype, then broadcasts.
  LazyPtr conform(LazyPtr value, const TensorType& type);
  // `line` is that of the annotation, if it is not the current one.
  LazyPtr constrain(LazyPtr value, const ConstraintPtr& constraint, bool parameter = false,
                    std::optional<Location> line = std::nullopt);

  // On a tensor that covers its storage, the annotation is the storage's from then on. On a part of a storage, it
  // constrains the reads of that view. A null constraint removes it.
  void annotate(const at::Tensor& tensor, const ConstraintPtr& constraint, bool parameter);
  // Constrains an activation's present value with an open constraint. Of an annotated one, only the stage.
  void hint(const at::Tensor& tensor, ConstraintPtr constraint);
  // The processes have no name for shards that each brought by itself until those have been part of a program. This
  // puts them into the next one.
  void introduce_to_peers(const at::Tensor& tensor);
  // The one that was made on exactly this view.
  static ConstraintPtr annotation_of(const at::Tensor& tensor);
  // Gives a storage more or less room, keeping what fits.
  void resize(const c10::Storage& storage, size_t bytes);

  // These are done at each full flush.
  void place_gradient(const at::Tensor& parameter, const at::Tensor& gradient);
  void keep_updated_tensors_in_place();

 private:
  // The tensor's cell, for a read or a change.
  Cell& touch(const at::Tensor& tensor);
  void count_upload(Lazy& value);
  const Content& content_or_zeros(const at::Tensor& tensor);
  void note_parameter(const at::Tensor& tensor, Cell& cell);
  LazyPtr follow(const Chain& chain, LazyPtr value);
  LazyPtr read_storage(const at::Tensor& tensor);
  LazyPtr apply_sign_bits(const at::Tensor& tensor, LazyPtr value);
  LazyPtr record_constraint(LazyPtr value, const ConstraintPtr& constraint, bool parameter, Location line);
  LazyPtr with_view_annotation(const at::Tensor& tensor, LazyPtr value);
  // Makes a tensor that covers its storage the storage's own layout.
  void rebase(const at::Tensor& tensor, LayoutPtr layout);
  void store(Cell& cell, LazyPtr value);

  Engine& engine_;
  Location location_;
  ModuleName module_ = ModuleName::unknown;
  Phase phase_;
  Author author_;
  std::scoped_lock<std::mutex> lock_;
};

TensorType type_of(const at::Tensor& tensor);
// The shape with 1 where the tensor repeats an element.
TensorType distinct_type_of(const at::Tensor& tensor);

// What `view` would see if its storage held `whole` in that layout. It may share memory with `whole`.
at::Tensor view_on_host(const at::Tensor& whole, const Layout& layout, const at::Tensor& view);

}  // namespace plait
