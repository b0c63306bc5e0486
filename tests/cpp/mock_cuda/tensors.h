// How the mock's ATen kernels, which are the CPU's, get at a GPU's tensors.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>

#include "memory.h"
#include "streams.h"

namespace mock {

inline int index_of(c10::Device device) { return device.has_index() ? device.index() : this_thread.gpu; }
inline StreamId stream_on(c10::Device device) { return this_thread.streams.at(index_of(device)); }
inline Allocation& allocation_of(const c10::DataPtr& data) { return *static_cast<Allocation*>(data.get_context()); }

// The tensor's memory as a CPU tensor, for work on a stream.
inline at::Tensor opened(const at::Tensor& tensor, StreamId stream, bool writes, const std::string& op) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  Allocation& allocation = allocation_of(tensor.storage().data_ptr());
  timeline.use(allocation.usage, stream, writes, op);
  char* start = allocation.memory.get() + tensor.storage_offset() * tensor.element_size();
  return at::from_blob(start, tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

// For a kernel on that GPU's current stream.
inline at::Tensor read(const at::Tensor& tensor, c10::Device gpu, const std::string& op) {
  if (tensor.defined() && tensor.device() != gpu) fail(op + " has tensors of several devices");
  return opened(tensor, stream_on(gpu), false, op);
}

// Gives `target`.
inline at::Tensor written(const at::Tensor& target, const at::Tensor& values) {
  opened(target, stream_on(target.device()), true, "a result").copy_(values);
  return target;
}

inline at::Tensor on_gpu(const at::Tensor& result, c10::Device gpu) {
  if (!result.defined()) return result;
  const at::Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
  return written(at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(gpu)), dense);
}

inline bool starts_at_16_bytes(const at::Tensor& tensor) {
  return tensor.storage_offset() * tensor.element_size() % 16 == 0;
}

}  // namespace mock
