#include "devices/bounce.h"

namespace kvxferd {
namespace {

// It holds a batch of the device copier's, with the default ring. The stream's order protects it.
constexpr size_t kBufferBytes = 4 << 20;
// Fewer pieces than this take no longer than the calls that would pack them.
constexpr size_t kPiecesMin = 8;

}  // namespace

Bounce::Bounce(Driver& driver, Stream stream)
    : driver_(driver),
      stream_(stream),
      buffer_(driver, kBufferBytes),
      packing_(driver.open_packing(stream, 0)) {
  try {
    packing_->try_out(buffer_.address(), false);
  } catch (const std::runtime_error&) {
    driver_.synchronize(stream_);
    throw;
  }
}

void Bounce::copy(Direction direction, std::span<const Copy> copies) {
  const std::lock_guard lock(mutex_);
  if (given_up_ || !sort(copies)) return driver_.copy_plainly(stream_, direction, copies);
  try {
    in_parts(aligned_, kBufferBytes, SIZE_MAX, [&](auto part, size_t) { pack(direction, part); });
  } catch (const std::runtime_error& error) {
    driver_.copy_plainly(stream_, direction, aligned_);  // which throws if the device has failed
    driver_.note("packing", lack_of(error));
    given_up_ = true;
  }
  driver_.copy_plainly(stream_, direction, others_);
}

bool Bounce::sort(std::span<const Copy> copies) {
  aligned_.clear();
  others_.clear();
  size_t pieces = 0, other_pieces = 0;
  for (const Copy& copy : copies) {
    if (copy.bytes * copy.rows == 0) continue;
    const bool aligned = packing_->is_aligned(copy);
    (aligned ? aligned_ : others_).push_back(copy);
    (aligned ? pieces : other_pieces) += copy.rows;
  }
  const auto are_small = [&](const std::vector<Copy>& some, size_t count) {
    return count >= kPiecesMin && bytes_of(some) / count < driver_.large_piece_bytes();
  };
  if (are_small(others_, other_pieces)) driver_.note("packing", packing_->misaligned());
  return are_small(aligned_, pieces);
}

// Copies that are neighbours on the host are one extent: a frame, or several in adjacent slots.
void Bounce::pack(Direction direction, std::span<const Copy> copies) {
  extents_.clear();
  uintptr_t address = buffer_.address();
  for (const Copy& copy : copies) {
    if (extents_.empty() || extents_.back().host + extents_.back().bytes != copy.host) {
      extents_.push_back({copy.host, address, 0, 1, 0});
    }
    extents_.back().bytes += copy.bytes * copy.rows;
    address += copy.bytes * copy.rows;
  }
  if (direction == Direction::kToDevice) driver_.copy_plainly(stream_, direction, extents_);
  packing_->move(direction, copies, buffer_.address());
  if (direction == Direction::kToHost) driver_.copy_plainly(stream_, direction, extents_);
}

}  // namespace kvxferd
