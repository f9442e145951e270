#include "devices/frame_packer.h"

#include <algorithm>

#include "devices/packing.h"

namespace kvxferd {
namespace {

constexpr size_t kDetourBytes = 1 << 20;

class Registrable final : public DeviceMemory {
 public:
  Registrable(std::shared_ptr<Driver> driver, size_t bytes)
      : driver_(std::move(driver)),
        slack_(driver_->registered_alignment() - 1),
        buffer_(*driver_, std::max(bytes, bytes + slack_)) {}

  uintptr_t address() const override { return (buffer_.address() + slack_) & ~slack_; }

 private:
  const std::shared_ptr<Driver> driver_;
  const size_t slack_;
  const DeviceBuffer buffer_;
};

class FramePacker final : public Packer {
 public:
  FramePacker(std::shared_ptr<Driver> driver, Stream stream)
      : driver_(std::move(driver)),
        stream_(stream),
        scratch_(*driver_, stream),
        packing_(driver_->open_packing(stream, kChecksumsMax)) {
    try {
      packing_->try_out(scratch_.at_least(Packing::kTrialBytes), true);
    } catch (const std::runtime_error&) {
      driver_->synchronize(stream_);
      throw;
    }
  }

  void pack(std::span<const Copy> copies, uint32_t index) override {
    check(index);
    const Entered entered(*driver_);
    const uintptr_t frame = take(copies);
    if (is_aligned(frame)) return packing_->pack(copies_, frame, index);
    detour(Direction::kToHost, copies_, frame);
    sum(frame, bytes_of(copies_), index);
  }

  void unpack(std::span<const Copy> copies) override {
    const Entered entered(*driver_);
    const uintptr_t frame = take(copies);
    is_aligned(frame) ? packing_->move(Direction::kToDevice, copies_, frame)
                      : detour(Direction::kToDevice, copies_, frame);
  }

  void sum(uintptr_t address, size_t bytes, uint32_t index) override {
    check(index);
    check_size(bytes);
    const Entered entered(*driver_);
    if (bytes != 0 && address % packing_->alignment() != 0) {
      const Copy frame{nullptr, address, bytes, 1, 0};
      detour(Direction::kToHost, {&frame, 1}, address = scratch_.at_least(bytes));
    }
    packing_->sum(address, bytes, index);
  }

  uint32_t checksum(uint32_t index) override {
    check(index);
    return packing_->checksum(index);
  }

 private:
  static void check(uint32_t index) {
    if (index >= kChecksumsMax) throw std::out_of_range("a packer has no such checksum");
  }
  static void check_size(size_t bytes) {
    if (bytes > Packing::kFrameBytesMax) throw std::out_of_range("a frame has at most 1 GiB");
  }

  // Keeps the copies that are not empty, and returns their frame's address.
  uintptr_t take(std::span<const Copy> copies) {
    check_size(bytes_of(copies));
    copies_.clear();
    std::ranges::copy_if(copies, std::back_inserter(copies_),
                         [](const Copy& copy) { return copy.bytes * copy.rows != 0; });
    return copies_.empty() ? 0 : reinterpret_cast<uintptr_t>(copies_[0].host);
  }

  bool is_aligned(uintptr_t frame) const {
    return frame % packing_->alignment() == 0 &&
           std::ranges::all_of(copies_, [&](const Copy& c) { return packing_->is_aligned(c); });
  }

  // Through the host, whose copies take any alignment. Only an NPU comes here, and it reads the
  // buffer in the stream's order.
  void detour(Direction direction, std::span<const Copy> copies, uintptr_t frame) {
    if (!detour_) detour_.emplace(*driver_, kDetourBytes);
    driver_->note("packing", packing_->misaligned());
    in_parts(copies, kDetourBytes, SIZE_MAX, [&](std::span<const Copy> part, size_t offset) {
      std::vector<Copy> pieces(part.begin(), part.end());
      Copy whole{detour_->data(), frame + offset, 0, 1, 0};
      for (Copy& piece : pieces) {
        piece.host = whole.host + whole.bytes;
        whole.bytes += piece.bytes * piece.rows;
      }
      const std::span<const Copy> packed(&whole, 1), spread(pieces);
      const bool packs = direction == Direction::kToHost;
      driver_->copy_plainly(stream_, Direction::kToHost, packs ? spread : packed);
      driver_->copy_plainly(stream_, Direction::kToDevice, packs ? packed : spread);
    });
  }

  const std::shared_ptr<Driver> driver_;
  const Stream stream_;
  Scratch scratch_;
  const std::unique_ptr<Packing> packing_;
  std::optional<HostBuffer> detour_;
  std::vector<Copy> copies_;
};

}  // namespace

std::unique_ptr<DeviceMemory> allocate_registrable(std::shared_ptr<Driver> driver, size_t bytes) {
  return std::make_unique<Registrable>(std::move(driver), bytes);
}

std::unique_ptr<Packer> open_frame_packer(std::shared_ptr<Driver> driver, Stream stream) {
  try {
    return std::make_unique<FramePacker>(std::move(driver), stream);
  } catch (const std::runtime_error& error) {
    throw lack_of(error);
  }
}

}  // namespace kvxferd
