#include "device/record/backward_lines.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <array>
#include <atomic>

namespace plait {

Location with_backward_line(Location location) {
  // By autograd's number for a node. Each entry has the number's low half above the line, to tell a stale one.
  static std::array<std::atomic<uint64_t>, 1 << 16> lines;
  if (location != Location::unknown) {
    const uint64_t number = last_autograd_node();
    std::atomic<uint64_t>& entry = lines[number % lines.size()];
    // Later ops that make no node see the same number.
    if (entry.load(std::memory_order_relaxed) >> 32 != (number & 0xffffffff) || number == 0) {
      entry.store(number << 32 | static_cast<uint32_t>(location), std::memory_order_relaxed);
    }
    return location;
  }
  const std::optional<uint64_t> number = running_autograd_node();
  if (!number) return location;
  const uint64_t entry = lines[*number % lines.size()].load(std::memory_order_relaxed);
  return entry >> 32 == (*number & 0xffffffff) ? Location(entry & 0xffffffff) : location;
}

uint64_t last_autograd_node() { return at::sequence_number::peek() - 1; }

std::optional<uint64_t> running_autograd_node() {
  const auto node = torch::autograd::get_current_node();
  return node ? std::optional(node->sequence_nr()) : std::nullopt;
}

bool in_backward() { return torch::autograd::get_current_node() != nullptr; }

}  // namespace plait
