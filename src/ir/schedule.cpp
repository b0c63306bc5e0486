#include "ir/schedule.h"

#include <array>

#include "base/message.h"

namespace plait {

std::string to_string(const std::vector<Instruction>& order) {
  static constexpr std::array names{"compute ", "start ", "done ",       "send",
                                    "check ",   "commit", "late_commit", "free %"};
  return join(order, "; ", [](const Instruction& instruction) {
    return names.at(static_cast<size_t>(instruction.kind)) +
           (instruction.subject < 0 ? "" : concat(instruction.subject));
  });
}

std::string to_string(const Schedule& schedule) {
  return concat(to_string(schedule.graph), "# ", to_string(schedule.order), "\n");
}

}  // namespace plait
