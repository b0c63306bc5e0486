#include "device/record/trace.h"

#include <algorithm>
#include <iterator>

namespace plait {
namespace {

template <typename Item>
void merge_by_serial(std::vector<Item>& into, std::vector<Item>& earlier) {
  into.insert(into.begin(), std::make_move_iterator(earlier.begin()), std::make_move_iterator(earlier.end()));
  std::ranges::stable_sort(into, {}, &Item::serial);
}

}  // namespace

void Trace::note_parameter_write(const Lazy& value) {
  if (entries.empty()) return;
  const bool is_last = entries.back().serial == value.serial;
  const auto entry =
      is_last ? entries.end() - 1 : std::ranges::lower_bound(entries, value.serial, {}, &Entry::serial);
  if (entry != entries.end() && entry->serial == value.serial && entry->phase == Phase::forward)
    entry->phase = Phase::update;
}

void Trace::merge(Trace other) {
  merge_by_serial(entries, other.entries);
  merge_by_serial(writes, other.writes);
}

void Trace::forget_writes(const Cell& cell) {
  std::erase_if(writes, [&](const Write& write) { return write.cell._unsafe_get_target() == &cell; });
}

void Trace::fail_from(uint64_t serial, const std::exception_ptr& error) {
  for (; !writes.empty() && writes.back().serial >= serial; writes.pop_back()) {
    if (const auto cell = writes.back().cell.lock()) cell->set(std::move(writes.back().before));
  }
  const auto has_failed = [](const LazyPtr& value) {
    return value->error || (value->buffer && value->buffer->error);
  };
  std::vector<Entry> survivors;
  for (Entry& entry : entries) {
    // An assertion from later on would not have been reached.
    const bool unreached = entry.results.empty() && entry.serial > serial;
    if (entry.serial == serial || unreached || std::ranges::any_of(entry.operands, has_failed)) {
      for (const LazyPtr& result : entry.results) result->error = error;
    } else {
      survivors.push_back(std::move(entry));
    }
  }
  entries = std::move(survivors);
}

}  // namespace plait
