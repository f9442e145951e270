#include "kernels/codec.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/crc32c.h"

namespace kvxferd {
namespace {

constexpr size_t kValueBytes = SplitGroup::kValueBytes;
constexpr uint8_t kCommon = SplitGroup::kEscape;
// An escape's four bits reach so far below and above the common exponents. Small values are the
// long tail of a bell curve.
constexpr uint8_t kBelow = 10, kAbove = 5, kLiteral = kBelow + kAbove;
// With the room that the kernels need beyond a list's end.
using Escapes = std::array<uint8_t, ChunkHeader::kBytesMax / 2 + SplitGroup::kValues>;

static_assert(sizeof(ChunkHeader) == 8 && sizeof(SplitGroup) == 88 && kLiteral == 15);

size_t body_bytes(const ChunkHeader& header) {
  if (!header.coded) return header.bytes;
  return header.bytes / kValueBytes * sizeof(SplitGroup) + (header.escapes + 1) / 2 +
         header.literals + header.bytes % kValueBytes;
}

// From a sample. Nothing if too few of its exponents lie together for the code to gain.
std::optional<uint8_t> choose_base(std::span<const std::byte> chunk) {
  constexpr size_t kSamples = 256;
  const size_t values = chunk.size() / 2;
  if (values < SplitGroup::kValues) return std::nullopt;
  const size_t step = values / kSamples | 1;  // odd, so that it meets every channel
  std::array<uint16_t, 256> counts{};
  size_t samples = 0;
  for (size_t at = 0; at < values; at += step, ++samples) ++counts[exponent_of(&chunk[2 * at])];
  uint32_t best = 0;  // a count, and below it the base
  for (uint32_t base = 0; base + kCommon <= counts.size(); ++base) {
    uint16_t count = 0;
    for (uint32_t i = 0; i < kCommon; ++i) count += counts[base + i];
    best = std::max(best, uint32_t{count} << 8 | base);
  }
  if (3 * (best >> 8) < samples) return std::nullopt;
  return static_cast<uint8_t>(best);
}

// Calls `take` with the index of each kLiteral, while it returns true.
bool each_literal(std::span<const uint8_t> nibbles, auto take) {
  const uint8_t *at = nibbles.data(), *const end = at + nibbles.size();
  for (; (at = static_cast<const uint8_t*>(std::memchr(at, kLiteral, end - at))); ++at) {
    if (!take(at - nibbles.data())) return false;
  }
  return true;
}

// Leaves the literals at the start of `exponents`, and returns how many they are.
size_t shorten_escapes(Escapes& exponents, size_t count, uint8_t base, Escapes& nibbles) {
  for (size_t i = 0; i < count; ++i) {
    const uint8_t distance = exponents[i] - base + kBelow;
    nibbles[i] = std::min<uint8_t>(distance < kBelow ? distance : distance - kCommon, kLiteral);
  }
  nibbles[count] = 0;
  size_t literals = 0;
  each_literal({nibbles.data(), count}, [&](size_t i) {
    exponents[literals++] = exponents[i];
    return true;
  });
  return literals;
}

// Returns whether the literals are exactly those that the nibbles call for.
bool restore_escapes(const ChunkHeader& header, const uint8_t* packed, Escapes& exponents) {
  Escapes nibbles;
  const size_t count = header.escapes, pairs = (count + 1) / 2;
  for (size_t i = 0; i < pairs; ++i) {
    nibbles[2 * i] = packed[i] & 15;
    nibbles[2 * i + 1] = packed[i] >> 4;
  }
  const uint8_t lowest = header.base - kBelow;
  for (size_t i = 0; i < count; ++i)
    exponents[i] = lowest + nibbles[i] + (nibbles[i] < kBelow ? 0 : kCommon);
  size_t taken = 0;
  const auto take = [&](size_t i) {
    if (taken == header.literals) return false;
    exponents[i] = packed[pairs + taken++];
    return true;
  };
  return each_literal({nibbles.data(), count}, take) && taken == header.literals;
}

bool decode_chunk(const ChunkHeader& header, const std::byte* body, std::byte* to,
                  const ExponentKernel& kernel) {
  if (!header.coded) return std::memcpy(to, body, header.bytes);
  const std::span groups(reinterpret_cast<const SplitGroup*>(body), header.bytes / kValueBytes);
  Escapes exponents;
  const auto* const packed = reinterpret_cast<const uint8_t*>(body + groups.size_bytes());
  if (kernel.count_escapes(groups) != header.escapes || !restore_escapes(header, packed, exponents))
    return false;
  kernel.join(groups, header.base, exponents.data(), to);
  const size_t rest = header.bytes % kValueBytes;
  std::memcpy(to + header.bytes - rest, body + body_bytes(header) - rest, rest);
  return true;
}

}  // namespace

bool Encoder::add(Source& source, size_t bytes) {
  alignas(64) std::byte chunk[ChunkHeader::kBytesMax];
  while (bytes > 0) {
    const std::span taken(chunk, std::min(bytes, sizeof chunk));
    if (crc_) {
      crc_ = gather_crc32c(taken, source, *crc_);
    } else {
      gather(taken, source);
    }
    if (!add_chunk(taken)) return false;
    bytes -= taken.size();
  }
  return true;
}

bool Encoder::add_chunk(std::span<const std::byte> chunk) {
  const std::span left = room_.subspan(size_);
  if (left.size() < sizeof(ChunkHeader)) return false;
  const std::span body = left.subspan(sizeof(ChunkHeader));
  const std::span groups(reinterpret_cast<SplitGroup*>(body.data()), chunk.size() / kValueBytes);
  const ChunkHeader plain{static_cast<uint16_t>(chunk.size()), 0, 0, 0, false};
  ChunkHeader header = plain;
  Escapes exponents, nibbles;
  if (groups.size_bytes() > body.size()) return false;
  if (const auto base = choose_base(chunk)) {
    header.base = *base;
    header.coded = true;
    header.escapes = kernel_.split(chunk.data(), *base, groups, exponents.data());
    header.literals = shorten_escapes(exponents, header.escapes, *base, nibbles);
    if (body_bytes(header) >= chunk.size()) header = plain;
  }
  if (body_bytes(header) > body.size()) return false;
  std::memcpy(left.data(), &header, sizeof header);
  size_ += sizeof header + body_bytes(header);
  if (!header.coded) return std::memcpy(body.data(), chunk.data(), chunk.size());
  auto* const packed = reinterpret_cast<uint8_t*>(body.data() + groups.size_bytes());
  const size_t pairs = (header.escapes + 1) / 2, rest = chunk.size() % kValueBytes;
  for (size_t i = 0; i < pairs; ++i) packed[i] = nibbles[2 * i] | nibbles[2 * i + 1] << 4;
  std::memcpy(packed + pairs, exponents.data(), header.literals);
  std::memcpy(packed + pairs + header.literals, chunk.last(rest).data(), rest);
  return true;
}

bool decode(std::span<const std::byte> encoded, std::span<std::byte> room,
            std::optional<uint32_t>& crc, const ExponentKernel& kernel) {
  while (encoded.size() >= sizeof(ChunkHeader)) {
    ChunkHeader header;
    std::memcpy(&header, encoded.data(), sizeof header);
    encoded = encoded.subspan(sizeof header);
    const bool fits = header.bytes > 0 && header.bytes <= ChunkHeader::kBytesMax &&
                      header.bytes <= room.size() && body_bytes(header) <= encoded.size();
    if (!fits || header.coded > 1 || !decode_chunk(header, encoded.data(), room.data(), kernel))
      return false;
    if (crc) crc = crc32c(room.data(), header.bytes, *crc);
    encoded = encoded.subspan(body_bytes(header));
    room = room.subspan(header.bytes);
  }
  return encoded.empty() && room.empty();
}

}  // namespace kvxferd
