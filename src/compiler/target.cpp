#include "compiler/target.h"

namespace plait {
namespace {

// A server's core with Gloo, and an H100 with NVLink and InfiniBand.
const Cluster kCores{1, 1, 0, 8e10, 2e10, 1.2e10, 6e9, 1e9, 4e-6, 4e-6, 1e-4, &kCpu};
const Cluster kCards{1, 1, 0, 4.7e13, 6.9e14, 2.7e12, 3.6e11, 4e10, 5e-6, 2e-5, 5e-5, &kCuda, 0, 5e10};

}  // namespace

// A core must hold several rows in its cache.
const Platform kCpu{.name = "CPU",
                    .is_asynchronous = false,
                    .shares_memory = true,
                    .max_row_width = 1 << 17,
                    .max_resident_width = 1 << 17,
                    .batch_bytes = 0,
                    .convolution_copies = true,
                    .widens_statistics = false,
                    .lag = 2e-4,
                    .tile_rows = 256,
                    .tile_bytes = 4 << 20};

// One block of threads takes a row, and keeps its sums over columns in registers.
const Platform kCuda{.name = "GPU",
                     .is_asynchronous = true,
                     .shares_memory = false,
                     .max_row_width = 1 << 20,
                     .max_resident_width = 1 << 13,
                     .batch_bytes = 128 << 20,
                     .convolution_copies = false,
                     .widens_statistics = true,
                     .lag = 5e-5,
                     .matmul_unit = 8,
                     .offloads = true,
                     .fuses_attention_dropout = true,
                     .tile_rows = 4096,
                     .tile_bytes = 256 << 20,
                     .block_bytes = 512,
                     .scratch_bytes = 1 << 18};

// A message between processes costs about as much as sending 2 MiB. Within one it costs nothing.
Target::Target(const Platform& platform, int64_t devices_per_process, int64_t processes)
    : cluster(&platform == &kCuda ? kCards : kCores),
      bucket_bytes(processes > 1 ? 2 << 20 : 0),
      shared_memory(joined({{1, platform.shares_memory ? devices_per_process : 1}})) {
  cluster.devices = devices_per_process * processes;
  cluster.devices_per_host = devices_per_process;
}

}  // namespace plait
