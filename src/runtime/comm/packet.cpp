#include "runtime/comm/packet.h"

#include <ATen/EmptyTensor.h>

#include <cstring>

namespace plait {
namespace {

constexpr int64_t kMaxInlineBytes = 512 << 10;

// After it come the sizes, the strides, and then the elements unless they follow.
struct Header {
  Tag tag;
  c10::ScalarType dtype;
  int64_t rank;
};

}  // namespace

at::Tensor new_packet() { return at::detail::empty_cpu({kPacketBytes}, at::kByte); }

at::Tensor bytes_of(const at::Tensor& tensor) {
  at::Tensor bytes = at::detail::empty_cpu({0}, at::kByte);
  return bytes.set_(tensor.storage(), tensor.storage_offset() * tensor.element_size(),
                    {static_cast<int64_t>(tensor.nbytes())}, {1});
}

at::Tensor text_tensor(std::string_view text) {
  at::Tensor tensor = at::detail::empty_cpu({std::ssize(text)}, at::kByte);
  std::ranges::copy(text, static_cast<char*>(tensor.data_ptr()));
  return tensor;
}

std::string text_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.data_ptr()), tensor.nbytes()};
}

// A packet starts with its length.
PacketWriter::PacketWriter() : bytes_(new_packet()), used_(sizeof(int64_t)) {}

bool PacketWriter::add(const Tag& tag, const at::Tensor& tensor) {
  const auto bytes = static_cast<int64_t>(tensor.nbytes());
  const int64_t dims = tensor.dim() * static_cast<int64_t>(sizeof(int64_t));
  const bool follows = bytes > kMaxInlineBytes;
  if (used_ + static_cast<int64_t>(sizeof(Header)) + 2 * dims + (follows ? 0 : bytes) > kPacketBytes) return false;
  const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.clone();
  const auto write = [&](const void* data, int64_t size) {
    if (size > 0) std::memcpy(bytes_.mutable_data_ptr<uint8_t>() + std::exchange(used_, used_ + size), data, size);
  };
  const Header header{tag, dense.scalar_type(), dense.dim()};
  write(&header, sizeof(header));
  write(dense.sizes().data(), dims);
  write(dense.strides().data(), dims);
  follows ? following_.push_back(bytes_of(dense)) : write(dense.const_data_ptr(), bytes);
  return true;
}

std::vector<at::Tensor> PacketWriter::finish() {
  std::memcpy(bytes_.data_ptr(), &used_, sizeof(used_));
  following_.insert(following_.begin(), bytes_.narrow(0, 0, std::exchange(used_, sizeof(int64_t))));
  return std::exchange(following_, {});
}

std::vector<Parcel> read_packet(const at::Tensor& packet) {
  int64_t at = 0;
  const auto read = [&](void* data, size_t size) {
    if (size > 0)
      std::memcpy(data, packet.const_data_ptr<uint8_t>() + std::exchange(at, at + static_cast<int64_t>(size)),
                  size);
  };
  int64_t length = 0;
  read(&length, sizeof(length));
  std::vector<Parcel> parcels;
  while (at < length) {
    Header header{};
    read(&header, sizeof(header));
    std::vector<int64_t> sizes(header.rank);
    std::vector<int64_t> strides(header.rank);
    read(sizes.data(), sizes.size() * sizeof(int64_t));
    read(strides.data(), strides.size() * sizeof(int64_t));
    const at::Tensor tensor = at::detail::empty_strided_cpu(sizes, strides, header.dtype);
    parcels.push_back({header.tag, tensor, tensor.nbytes() > kMaxInlineBytes});
    if (!parcels.back().follows) read(tensor.data_ptr(), tensor.nbytes());
  }
  return parcels;
}

}  // namespace plait
