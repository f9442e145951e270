// A vendor's way to pack and unpack on the device, for one stream and one thread. Every call needs
// the device's context. bounce.h builds the staged path on it, and frame_packer.h the direct one.
#pragma once

#include "devices/resources.h"

namespace kvxferd {

class Packing {
 public:
  static constexpr size_t kFrameBytesMax = size_t{1} << 30;
  static constexpr size_t kTrialBytes = 64 << 10;

  virtual ~Packing() = default;

  // Every address, size and pitch of a move, and the address of a sum, are multiples of this.
  virtual size_t alignment() const = 0;
  // The copies lie back to back from `frame` on, whatever their `host`, and none is empty.
  // kToHost fills the frame.
  virtual void move(Direction direction, std::span<const Copy> copies, uintptr_t frame) = 0;
  // These three are as in Packer.
  virtual void pack(std::span<const Copy> copies, uintptr_t frame, uint32_t index);
  virtual void sum(uintptr_t address, size_t bytes, uint32_t index) = 0;
  virtual uint32_t checksum(uint32_t index) = 0;

  bool is_aligned(const Copy& copy) const;
  Lack misaligned() const;

  // Packs and unpacks known bytes in kTrialBytes of `scratch`, and throws unless the host gets the
  // same. It waits for the stream. So kernels are loaded before any transfer needs them.
  void try_out(uintptr_t scratch, bool with_checksum);

 protected:
  Packing(Driver& driver, Stream stream)
      : driver_(driver), stream_(stream), tables_(driver, stream) {}

  virtual uint32_t checksum_on_host(std::span<const std::byte> frame) const = 0;

  Driver& driver_;
  const Stream stream_;
  TableRing tables_;
};

// Gives the fix for an error that names none.
Lack lack_of(const std::runtime_error& error);

// Calls take(part, offset) for consecutive parts of the copies, none of which is empty. `offset`
// counts the bytes of the earlier parts. A row is cut only if it is longer than `bytes_max`.
template <typename Take>
void in_parts(std::span<const Copy> copies, size_t bytes_max, size_t copies_max, Take take) {
  if (copies.size() <= copies_max && bytes_of(copies) <= bytes_max) {
    if (!copies.empty()) take(copies, size_t{0});
    return;
  }
  std::vector<Copy> part;
  size_t offset = 0, bytes = 0;
  const auto flush = [&] {
    take(std::span<const Copy>(part), offset);
    offset += std::exchange(bytes, 0);
    part.clear();
  };
  const auto add = [&](Copy copy) {
    while (copy.rows > 0) {
      if (part.size() == copies_max || bytes + copy.bytes > bytes_max) flush();
      const size_t rows = std::min(copy.rows, (bytes_max - bytes) / copy.bytes);
      part.emplace_back(copy).rows = rows;
      bytes += rows * copy.bytes;
      copy.host += rows * copy.bytes;
      copy.device += rows * copy.pitch;
      copy.rows -= rows;
    }
  };
  for (const Copy& copy : copies) {
    if (copy.bytes <= bytes_max) {
      add(copy);
      continue;
    }
    for (size_t row = 0; row < copy.rows; ++row) {
      for (size_t at = 0; at < copy.bytes; at += bytes_max) {
        add({copy.host + row * copy.bytes + at, copy.device + row * copy.pitch + at,
             std::min(bytes_max, copy.bytes - at), 1, 0});
      }
    }
  }
  flush();
}

}  // namespace kvxferd
