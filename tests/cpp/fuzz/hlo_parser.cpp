// For libFuzzer (`make fuzz`), and for the seeded mutations in hlo_test.cpp.
#include <set>

#include "base/message.h"
#include "sharding/hlo.h"

// Any text is either refused with a position, or gives a grid that distinct devices fill.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    const plait::TileGrid grid = plait::parse_hlo({reinterpret_cast<const char*>(data), size});
    PLAIT_ASSERT(std::ssize(grid.devices) == grid.replicas() * plait::product(grid.tiles));
    PLAIT_ASSERT(std::ssize(grid.devices) <= plait::kMaxParsedDevices);
    PLAIT_ASSERT(grid.devices.size() > 4096 ||
                 std::set(grid.devices.begin(), grid.devices.end()).size() == grid.devices.size());
  } catch (const std::invalid_argument& error) {
    PLAIT_ASSERT(std::string_view(error.what()).starts_with("bad sharding string at position "));
  }
  return 0;
}
