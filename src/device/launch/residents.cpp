#include "device/launch/residents.h"

#include "compiler/analysis/cost.h"

namespace plait {

void Residents::add(const LazyPtr& value) {
  if (!value->buffer) return;
  const auto& [shape, dtype] = value->buffer->type;
  const int64_t elements = product(local_shape(value->buffer->constraint->sharding, shape, 0));
  residents_.push_back({value, value->buffer, elements * element_bytes(dtype)});
}

void Residents::for_each_idle(const Flush& flush, c10::function_ref<void(Buffer&, int64_t)> visit) {
  std::erase_if(residents_, [&](const Resident& resident) {
    const LazyPtr value = resident.value.lock();
    if (!value || !value->buffer || value->buffer != resident.buffer.lock()) return true;
    if (flush.outlives(*value) && !flush.reads(*value)) visit(*value->buffer, resident.bytes);
    return false;
  });
}

MemoryLimits Residents::limits_for(const Flush& flush) {
  const Topology& topology = runtime_.topology();
  // By local device.
  Shape on_device(topology.local_count);
  Shape on_host(topology.local_count);
  for_each_idle(flush, [&](const Buffer& buffer, int64_t bytes) {
    for (int64_t local = 0; local < topology.local_count; ++local) {
      if (!buffer.constraint->sharding.stage.has(topology.first_device() + local)) continue;
      buffer.on_host ? on_host[local] += pinned_bytes(bytes) : on_device[local] += bytes;
    }
  });
  return {limits_.device, std::max<int64_t>(limits_.host - std::ranges::max(on_host), 0),
          std::ranges::max(on_device)};
}

void Residents::move(Buffer& buffer, bool to_host) {
  if (buffer.on_host == to_host) return;
  runtime_.wait_for_all();
  const Topology& topology = runtime_.topology();
  for (const int64_t device : topology.local_devices()) {
    Stream& stream = runtime_.backend().stream(device - topology.first_device());
    if (const at::Tensor shard = buffer.shard(device); shard.defined())
      buffer.replace_shard(device, to_host ? stream.offload_now(shard) : stream.upload_now(shard));
  }
  buffer.on_host = to_host;
}

void Residents::arrange_for(const Flush& flush, const Graph& program, bool offloads_idle) {
  if (!runtime_.backend().platform().offloads) return;
  if (offloads_idle) for_each_idle(flush, [&](Buffer& buffer, int64_t /*bytes*/) { move(buffer, true); });
  // What leaves makes room for what comes.
  for (const bool to_host : {true, false}) {
    for (size_t i = 0; i < program.inputs.size(); ++i) {
      const BufferPtr& buffer = flush.input_values()[i]->buffer;
      if (buffer && program.values[program.inputs[i]].on_host == to_host) move(*buffer, to_host);
    }
  }
}

}  // namespace plait
