#include "devices/packing.h"

#include <algorithm>
#include <random>

namespace kvxferd {

void Packing::pack(std::span<const Copy> copies, uintptr_t frame, uint32_t index) {
  move(Direction::kToHost, copies, frame);
  sum(frame, bytes_of(copies), index);
}

bool Packing::is_aligned(const Copy& copy) const {
  return ((copy.device | copy.bytes | (copy.rows > 1 ? copy.pitch : 0)) & (alignment() - 1)) == 0;
}

Lack Packing::misaligned() const {
  const std::string bytes = std::to_string(alignment());
  return {"some pieces of the cache are not multiples of " + bytes + " bytes",
          "If the engine lets you, give its tensors' rows and offsets that alignment."};
}

void Packing::try_out(uintptr_t scratch, bool with_checksum) {
  constexpr size_t kSource = 0, kFrame = 20 << 10, kTarget = 40 << 10;
  std::byte *const expected = tables_.take(2 * kTrialBytes), *const found = expected + kTrialBytes;
  std::generate_n(expected, kTrialBytes, [random = std::minstd_rand()]() mutable {
    return static_cast<std::byte>(random() >> 8);
  });
  const auto pieces = [&](uintptr_t at) {
    std::byte* const frame = expected + kFrame;
    return std::array<Copy, 3>{{{frame, at + 8192, 256, 16, 512},
                                {frame + 4096, at + 1024, 6144, 1, 0},
                                {frame + 10240, at + 32, 96, 3, 128}}};
  };
  const auto sources = pieces(scratch + kSource);

  driver_.copy(stream_, Direction::kToDevice, as_pointer(scratch), expected, kTrialBytes);
  with_checksum ? pack(sources, scratch + kFrame, 0)
                : move(Direction::kToHost, sources, scratch + kFrame);
  move(Direction::kToDevice, pieces(scratch + kTarget), scratch + kFrame);
  driver_.copy(stream_, Direction::kToHost, found, as_pointer(scratch), kTrialBytes);
  driver_.synchronize(stream_);

  const auto host = open_cpu();
  host->copy(0, Direction::kToHost, pieces(reinterpret_cast<uintptr_t>(expected + kSource)));
  host->copy(0, Direction::kToDevice, pieces(reinterpret_cast<uintptr_t>(expected + kTarget)));
  if (!std::equal(found, found + kTrialBytes, expected)) {
    throw std::runtime_error("a trial of packing on the device gave wrong bytes");
  }
  if (with_checksum && checksum(0) != checksum_on_host({expected + kFrame, bytes_of(sources)})) {
    throw std::runtime_error("a trial of packing on the device gave a wrong checksum");
  }
}

Lack lack_of(const std::runtime_error& error) {
  if (const auto* lack = dynamic_cast<const Lack*>(&error)) return *lack;
  return {error.what(), "Report this, with the device's model and the version of its driver."};
}

}  // namespace kvxferd
