// The messages on a rank's SysV queue. docs/signals.md is the reference for these formats.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace kvxferd {

inline constexpr int32_t kChunksMax = 512;

// One slot's share of a step.
struct Chunk {
  int32_t slot;
  int32_t cached;
  int32_t added;

  auto operator<=>(const Chunk&) const = default;
};
using Chunks = std::vector<Chunk>;

// FastDeploy's message. It sends all of it with type 1; our client sends only the chunks in use.
struct LayerMessage {
  static constexpr size_t payload_bytes(size_t chunks) { return 8 + chunks * sizeof(Chunk); }

  long type;
  int32_t count;
  int32_t layer;
  Chunk chunks[kChunksMax];
};
static_assert(sizeof(LayerMessage) == 6160 && offsetof(LayerMessage, count) == 8);

// Our client has a queue of its own, and names the step in the type: kStepTypeBase + step.
inline constexpr long kStepTypeBase = 1L << 48;

// Our client puts this behind a foreign sender's messages whenever no step is open: all that came
// before it belongs to the first `runs` steps with new tokens, and all that follows to later ones.
struct BarrierMessage {
  static constexpr long kType = 0x4B565801;
  static constexpr size_t kPayloadBytes = 16;

  long type;
  uint64_t attachment;
  uint64_t runs;
};

// An empty message with which an older daemon ended its own read, and which it may have left.
inline constexpr long kWakeType = 0x4B565802;

// The chunks of a message whose payload had this size, or nothing if it is malformed.
inline std::optional<Chunks> parse_chunks(const LayerMessage& message, size_t bytes) {
  if (bytes < LayerMessage::payload_bytes(0) || bytes > LayerMessage::payload_bytes(kChunksMax) ||
      message.count < 0 || message.count > kChunksMax || message.layer < 0 ||
      bytes < LayerMessage::payload_bytes(message.count)) {
    return std::nullopt;
  }
  Chunks chunks(message.chunks, message.chunks + message.count);
  for (const Chunk& chunk : chunks) {
    if (chunk.slot < 0 || chunk.cached < 0 || chunk.added <= 0) return std::nullopt;
  }
  return chunks;
}

}  // namespace kvxferd
