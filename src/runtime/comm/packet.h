// Several small messages travel as one packet of bytes. A large tensor follows its packet as it lies in memory.
#pragma once

#include <vector>

#include "runtime/comm/peers.h"

namespace plait {

inline constexpr int64_t kPacketBytes = 4 << 20;

at::Tensor new_packet();

struct Parcel {
  Tag tag;
  at::Tensor tensor;
  // Its elements are not in the packet.
  bool follows = false;
};

class PacketWriter {
 public:
  PacketWriter();

  // Returns false, and adds nothing, if the packet is full.
  bool add(const Tag& tag, const at::Tensor& tensor);
  // The packet, and the memory of each tensor that follows it.
  std::vector<at::Tensor> finish();

 private:
  at::Tensor bytes_;
  int64_t used_;
  std::vector<at::Tensor> following_;
};

// The tensors that follow are made, but not filled.
std::vector<Parcel> read_packet(const at::Tensor& packet);
// A dense tensor's memory.
at::Tensor bytes_of(const at::Tensor& tensor);

at::Tensor text_tensor(std::string_view text);
std::string text_of(const at::Tensor& tensor);

}  // namespace plait
