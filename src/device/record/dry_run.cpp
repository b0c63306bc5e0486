#include "device/record/dry_run.h"

#include <c10/util/ScopeExit.h>

#include "compiler/compile.h"
#include "device/record/backward_lines.h"

namespace plait {

DryRun::DryRun(const Trace& trace, uint64_t last_serial)
    : first_serial_(last_serial + 1), first_cell_(Cell::next_number), earlier_writes_(trace.writes) {}

void DryRun::remember(Cell& cell) {
  if (has_made(cell) || before_.contains(&cell)) return;
  before_.emplace(&cell, Before{weak_reference(cell), cell.content(), cell.view_annotations});
  // A read in the meantime must not let go of it.
  if (cell.content().value) ++cell.content().value->holders;
}

ModuleName DryRun::current_module(bool has_line) {
  if (has_line) {
    forward_modules_.try_emplace(last_autograd_node(), module_);
    return module_;
  }
  const std::optional<uint64_t> node = running_autograd_node();
  const auto known = node ? forward_modules_.find(*node) : forward_modules_.end();
  return known != forward_modules_.end() ? known->second : ModuleName::unknown;
}

std::unique_ptr<Flush> DryRun::flush(Trace& trace) {
  Trace part;
  std::ranges::copy_if(trace.entries, std::back_inserter(part.entries),
                       [&](const Entry& entry) { return entry.serial >= next_to_flush_; });
  if (!part.entries.empty()) next_to_flush_ = part.entries.back().serial + 1;
  trace.writes.clear();
  const auto count_holders = [&](int change) {
    for (const auto& [cell, before] : before_) {
      if (before.content.value) before.content.value->holders += change;
    }
  };
  count_holders(-1);
  const auto hold_again = c10::make_scope_exit([&] { count_holders(1); });
  return std::make_unique<Flush>(part, nullptr);
}

void DryRun::add(const Flush& flush, Graph graph, bool runs) {
  Graph program = distribute(graph);
  for (size_t i = 0; i < flush.outputs().size() && !runs; ++i)
    placed_.emplace_back(flush.outputs()[i])->planned = program.values[program.outputs[i]].constraint;
  programs_.push_back({std::move(graph), std::move(program), flush.donated(), flush.input_values()});
}

std::vector<PlannedProgram> DryRun::end(Trace& trace) {
  for (const LazyPtr& value : placed_) value->planned = nullptr;
  for (auto& [address, before] : before_) {
    const LazyPtr value = before.content.value;
    if (const auto cell = before.cell.lock()) {
      cell->set(std::move(before.content));
      cell->view_annotations = std::move(before.view_annotations);
    }
    if (value) --value->holders;
  }
  const auto never_ran = std::make_exception_ptr(std::runtime_error(
      "plait: this tensor was made inside plait.explain, which runs nothing, so it has no value."));
  std::erase_if(trace.entries, [&](const Entry& entry) {
    if (entry.serial < first_serial_) return false;
    for (const LazyPtr& result : entry.results) result->error = never_ran;
    return true;
  });
  trace.writes = std::move(earlier_writes_);
  return std::move(programs_);
}

}  // namespace plait
