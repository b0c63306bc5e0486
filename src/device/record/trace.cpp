#include "device/record/trace.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <unordered_set>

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

void Trace::fail_from(uint64_t serial, const std::exception_ptr& error, std::map<Author, uint64_t>& stopped) {
  const auto has_failed = [](const LazyPtr& value) {
    return value->error || (value->buffer && value->buffer->error);
  };
  std::vector<Entry> survivors;
  for (Entry& entry : entries) {
    // An assertion from later on would not have been reached.
    const bool unreached = entry.results.empty() && stopped.contains(entry.author);
    if (entry.serial == serial || unreached || std::ranges::any_of(entry.operands, has_failed) ||
        std::ranges::any_of(entry.results, has_failed)) {
      for (const LazyPtr& result : entry.results) result->error = error;
      stopped.try_emplace(entry.author, entry.serial);
    } else {
      survivors.push_back(std::move(entry));
    }
  }
  entries = std::move(survivors);

  // A copy of a failed value makes no entry.
  std::unordered_set<const Cell*> seen;
  for (const Write& write : writes | std::views::reverse) {
    const auto cell = write.cell.lock();
    if (cell && seen.insert(cell.get()).second && cell->content().value && has_failed(cell->content().value))
      stopped.try_emplace(write.author, write.serial);
  }
  const auto is_undone = [&](const Write& write) {
    const auto stop = stopped.find(write.author);
    return stop != stopped.end() && write.serial >= stop->second;
  };
  for (Write& write : writes | std::views::reverse) {
    if (const auto cell = write.cell.lock(); cell && is_undone(write)) cell->set(std::move(write.before));
  }
  std::erase_if(writes, is_undone);
}

}  // namespace plait
