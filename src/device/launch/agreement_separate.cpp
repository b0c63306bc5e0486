// The part of agreement.h for processes that each have data of their own.
#include <algorithm>

#include "base/hash.h"
#include "base/message.h"
#include "device/launch/agreement.h"

namespace plait {
namespace {

// In place of the hash of a program's exchanges.
constexpr int64_t kAtCollective = -1;

// One process may be preparing the data meanwhile. By default this gives the half hour that c10d waits.
constexpr int kPatienceAtCollective = 3;

constexpr const char* kAdvice =
    "\nThe weights are split over the processes, as under FSDP, so all must run the model together: its forward "
    "and backward passes, its update, and generate. One alone may save it, and may compute with a copy: "
    "model.cpu(), or weight.cpu().";

Key fingerprints_of(const Flush& flush, const std::vector<Witness>& witnesses) {
  Key fingerprints;
  for (const auto& [input, origin, user] : witnesses) {
    // Weights that each process has read by itself have no fingerprint that tells them apart.
    const Lazy* value = input >= 0 ? flush.input_values()[input].get() : nullptr;
    fingerprints.push_back(static_cast<int64_t>(
        value == nullptr ? flush.running()[origin]->fingerprint
                         : mix(value->fingerprint, value->buffer ? value->buffer->number : 0)));
  }
  return fingerprints;
}

bool any_at_collective(const std::vector<Key>& summaries) {
  return std::ranges::any_of(summaries, [](const Key& summary) { return summary[0] == kAtCollective; });
}

}  // namespace

Program Agreement::agree_on_common_part(std::unique_ptr<Flush>& flush, Trace& trace, const Lazy* target,
                                        ProgramCache& programs, const MemoryLimits& limits) {
  Program program;
  const auto compare = [&] {
    program = programs.get(*flush, /*by_all=*/true, limits);
    const uint64_t data = hash_of(fingerprints_of(*flush, *program.witnesses));
    return share(summary(
        *flush,
        {program.executable->common_part, data, programs.settings(), 0, 0, 0, program.refusal.empty() ? 0U : 1U},
        0));
  };
  std::vector<Key> summaries = compare();
  if (any_at_collective(summaries)) {
    refuse_meeting(flush->empty() ? "runs a step" : "runs " + describe(*flush->running().back()));
  }
  const auto differ = [&] { return !all_agree(summaries, kOps) || !all_agree(summaries, kData); };
  const auto witnesses_by_rank = [&] { return share(fingerprints_of(*flush, *program.witnesses)); };
  check_settings(summaries);
  if (differ()) {
    hold_the_same(flush, trace, target);
    summaries = compare();
  }
  if (differ()) {
    // One process may have stopped earlier, to read or to save. The others then run only as far.
    const std::vector<Key> lists = witnesses_by_rank();
    const size_t count = first_difference(lists);
    if (std::ranges::any_of(lists, [&](const Key& list) { return list.size() == count; })) {
      uint64_t last = Flush::kNoLast;
      if (count < program.witnesses->size()) {
        last = 0;
        for (size_t i = 0; i < count; ++i)
          last = std::max(last, flush->running()[program.witnesses->at(i).user]->serial);
        trace.merge(flush->take_back());
        flush = std::make_unique<Flush>(trace, target, Flush::Extent::shared, Flush::Fingerprints{}, last);
      }
      hold_the_same(flush, trace, target, last);
      summaries = compare();
    }
  }
  if (differ()) {
    const size_t first = first_difference(witnesses_by_rank());
    const std::string where = first < program.witnesses->size()
                                  ? describe(*flush->running()[program.witnesses->at(first).user])
                                  : "nothing more before the step is cut";
    TORCH_CHECK_WITH(DistError, false,
                     "plait: the processes differ in what they do with the weights, or in the values ",
                     "that they give them, first here:", by_rank(where), kAdvice);
  }
  check_replicas(*flush);
  forget_unheld(summaries);
  program.refused_from.reset();
  const auto refuses = std::ranges::find_if(summaries, [](const Key& theirs) { return theirs[kRefuses] != 0; });
  if (const auto rank = refuses - summaries.begin(); refuses != summaries.end())
    program.refusal =
        concat(peers_.share(kAgreement, program.refusal, kActivity)[rank], "\nThat is on rank ", rank, ".");
  return program;
}

void Agreement::meet_at_collective(const std::string& op, Location line) {
  const std::vector<Key> summaries = share(Key{kAtCollective}, kPatienceAtCollective);
  if (!all_agree(summaries, kOps)) refuse_meeting(concat("waits in ", op, " at ", to_string(line)));
}

void Agreement::refuse_meeting(const std::string& doing) {
  TORCH_CHECK_WITH(DistError, false, "plait: the processes would wait for each other for ever:", by_rank(doing),
                   kAdvice);
}

}  // namespace plait
