#include "device/record/lazy.h"

#include <ATen/EmptyTensor.h>

#include <bit>
#include <mutex>

#include "ir/view.h"
#include "runtime/dtype.h"
#include "runtime/threads.h"

namespace plait {
namespace {

std::mutex cells_mutex;
Cell* newest_cell = nullptr;

void drop_cell(void* cell) {
  if (!in_forked_child()) c10::intrusive_ptr<Cell>::reclaim(static_cast<Cell*>(cell));
}

c10::Storage storage_over(c10::intrusive_ptr<Cell> cell, size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, allocate_cell(bytes, std::move(cell)),
          c10::GetAllocator(c10::kPrivateUse1), /*resizable=*/true};
}

}  // namespace

at::Tensor tensor_over(c10::Storage storage, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                       c10::ScalarType dtype, int64_t offset) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

LayoutPtr layout_like(const at::Tensor& tensor) {
  TensorType type{tensor.sizes().vec(), from_torch(tensor.scalar_type())};
  if (!tensor.is_non_overlapping_and_dense()) return contiguous_layout(std::move(type));
  return std::make_shared<Layout>(std::move(type), tensor.strides().vec());
}

LayoutPtr contiguous_layout(TensorType type) {
  Shape strides = contiguous_strides(type.shape);
  return std::make_shared<Layout>(std::move(type), std::move(strides));
}

void Lazy::rethrow_if_failed() const {
  if (error) std::rethrow_exception(error);
  if (buffer && buffer->error) std::rethrow_exception(buffer->error);
}

Cell::Cell() {
  const std::scoped_lock lock(cells_mutex);
  older_ = std::exchange(newest_cell, this);
  if (older_ != nullptr) older_->newer_ = this;
}

Cell::~Cell() {
  set({});
  const std::scoped_lock lock(cells_mutex);
  if (older_ != nullptr) older_->newer_ = newer_;
  (newer_ != nullptr ? newer_->older_ : newest_cell) = older_;
}

Cell* Cell::at_address(const void* address) {
  const std::scoped_lock lock(cells_mutex);
  Cell* cell = newest_cell;
  while (cell != nullptr && cell->address != address) cell = cell->older_;
  return cell;
}

void Cell::set(Content content) {
  set_value(std::move(content.value));
  content_.layout = std::move(content.layout);
  content_.annotation = std::move(content.annotation);
  content_.annotated_at = content.annotated_at;
}

void Cell::set_value(LazyPtr value) {
  if (value) ++value->holders;
  if (content_.value) --content_.value->holders;
  content_.value = std::move(value);
}

bool is_plait(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone()) return false;
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.has_storage() || tensor.layout() == c10::kStrided,
                              "plait has no sparse tensors. Use to_dense().");
  return true;
}

const at::TensorBase& base_of(const at::TensorBase& tensor) {
  return *(tensor.is_view() ? &tensor._base() : &tensor);
}

Cell& cell_of(const c10::Storage& storage) {
  Cell* cell = storage.data_ptr().cast_context<Cell>(&drop_cell);
  // pickle reads and writes a storage through a tensor that it makes from the bare address.
  if (cell == nullptr && storage.data() != nullptr) cell = Cell::at_address(storage.data());
  TORCH_CHECK(cell != nullptr,
              "plait: this tensor was made from a raw address, but tensors on the plait device have no memory that "
              "other code can reach. Move the data with .cpu() and .to('plait') instead.");
  return *cell;
}

c10::weak_intrusive_ptr<Cell> weak_reference(Cell& cell) {
  return c10::weak_intrusive_ptr<Cell>(c10::intrusive_ptr<Cell>::reclaim_copy(&cell));
}

c10::DataPtr allocate_cell(size_t bytes, c10::intrusive_ptr<Cell> cell) {
  // No processor maps these addresses, so a stray read faults instead of giving wrong numbers.
  static std::atomic<uint64_t> next{0};
  const uint64_t address = (uint64_t{1} << 62) + next.fetch_add(bytes / 64 * 64 + 64) % (uint64_t{1} << 61);
  void* data = bytes == 0 ? nullptr : std::bit_cast<void*>(address);
  cell->address = data;
  return {data, cell.release(), &drop_cell, {c10::kPrivateUse1, 0}};
}

c10::Storage new_storage(const LayoutPtr& layout, LazyPtr value) {
  auto cell = c10::make_intrusive<Cell>();
  cell->set({std::move(value), layout, nullptr});
  return storage_over(std::move(cell), layout->type.bytes());
}

at::Tensor new_tensor(const LayoutPtr& layout, LazyPtr value) {
  const TensorType& type = layout->type;
  return tensor_over(new_storage(layout, std::move(value)), type.shape, layout->strides, to_torch(type.dtype));
}

at::Tensor new_empty_tensor(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype) {
  at::detail::check_size_nonnegative(sizes);
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype));
  at::Tensor tensor = tensor_over(storage_over(c10::make_intrusive<Cell>(), bytes), sizes, strides, dtype);
  cell_of(tensor).set({nullptr, covering_layout(tensor), nullptr});
  return tensor;
}

LayoutPtr covering_layout(const at::Tensor& tensor) {
  const bool covers = tensor.storage_offset() == 0 && tensor.is_non_overlapping_and_dense() &&
                      tensor.nbytes() == tensor.storage().nbytes();
  return covers ? layout_like(tensor) : nullptr;
}

bool has_layout(const at::Tensor& tensor, const Layout& layout) {
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  if (tensor.storage_offset() != 0 || from_torch(tensor.scalar_type()) != layout.type.dtype ||
      !sizes.equals(layout.type.shape)) {
    return false;
  }
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1 && strides[d] != layout.strides[d]) return false;
  }
  return true;
}

void append_geometry(Key& key, const at::Tensor& tensor) {
  key.push_back(static_cast<int64_t>(tensor.scalar_type()));
  append_list(key, tensor.sizes());
  append_list(key, tensor.strides());
}

void append_key(Key& key, const TensorType& type) {
  key.push_back(static_cast<int64_t>(type.dtype));
  append_list(key, type.shape);
}

}  // namespace plait
