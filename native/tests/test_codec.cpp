#include <bit>

#include "dataplane/compression.h"
#include "fuzz.h"
#include "kernels/codec.h"
#include "kernels/crc32c.h"

using namespace kvxferd;

namespace {

using Bytes = std::vector<std::byte>;

// One in `strange` is any bit pattern at all.
Bytes bell_curve(size_t bytes, Dice& dice, uint64_t strange = 1 << 30, float scale = 1) {
  std::mt19937 random(dice.any());
  std::normal_distribution<float> normal(0, scale);
  std::vector<uint16_t> values(bytes / 2 + 1);
  for (uint16_t& value : values)
    value = dice.one_in(strange) ? dice.any() : std::bit_cast<uint32_t>(normal(random)) >> 16;
  const auto all = std::as_bytes(std::span(values)).first(bytes);
  return {all.begin(), all.end()};
}

// Empty if the room is too small. The room is exact, so that a sanitizer sees any step beyond it.
Bytes encode(const Bytes& kv, size_t room_bytes, const ExponentKernel& kernel, uint32_t run = 256) {
  std::vector<Run> runs;
  for (size_t at = 0; at < kv.size(); at += run)
    runs.push_back({at, std::min<uint32_t>(run, kv.size() - at)});
  Source source(kv.data(), runs);
  Bytes room(room_bytes);
  Encoder encoder(room, 7, kernel);
  if (!encoder.add(source, kv.size())) return {};
  REQUIRE(encoder.crc() == crc32c(kv.data(), kv.size(), 7));
  return {room.begin(), room.begin() + encoder.size()};
}

size_t round_trip(const Bytes& kv, uint32_t run = 256) {
  const size_t most = kv.size() + sizeof(ChunkHeader) * (1 + kv.size() / ChunkHeader::kBytesMax);
  const Bytes encoded = encode(kv, most, exponent_kernels().back(), run);
  for (const ExponentKernel& kernel : exponent_kernels()) {
    CAPTURE(kernel.name);
    REQUIRE((encode(kv, encoded.size(), kernel, run) == encoded));
    REQUIRE(encode(kv, encoded.size() - 1, kernel, run).empty());
    Bytes decoded(kv.size());
    std::optional<uint32_t> crc = 7;
    REQUIRE(decode(encoded, decoded, crc, kernel));
    REQUIRE((decoded == kv));
    REQUIRE(crc == crc32c(kv.data(), kv.size(), 7));
  }
  return encoded.size();
}

constexpr int64_t kMs = 1'000'000;

struct Connection {
  // Returns whether it compresses after 20 ms like these.
  bool after(int64_t work_ms, int64_t busy_ms, int64_t window_ms = 0, uint64_t unsent = 1,
             uint64_t in_flight = 0, int64_t queueing_ms = 0) {
    policy.worked(work_ms * kMs);
    socket = {socket.busy_ns + busy_ms * kMs, socket.window_limited_ns + window_ms * kMs, unsent,
              in_flight, queueing_ms * kMs};
    policy.review(now += 20 * kMs, socket);
    return policy.take_turn();
  }

  CompressionPolicy policy;
  SocketTimes socket;
  int64_t now = 0;
};

}  // namespace

#if defined(__x86_64__) || defined(__aarch64__)
TEST_CASE("a server processor gets a vector codec") { REQUIRE(exponent_kernels().size() > 1); }
#endif

TEST_CASE("every bit pattern comes back exactly, from every kernel alike") {
  Dice dice(1);
  for (const float scale : {1e-38f, 1.f, 1e38f}) {  // the common exponents at either end too
    Bytes kv = bell_curve(6 << 16, dice, 1 << 30, scale);
    for (uint32_t pattern = 0; pattern < 1 << 16; ++pattern)
      std::memcpy(&kv[6 * pattern], &pattern, 2);
    REQUIRE(round_trip(kv) < kv.size());
  }
}

TEST_CASE("a bell curve shrinks by 1.43, and zeros by 1.45") {
  Dice dice(2);
  REQUIRE(round_trip(bell_curve(128 << 10, dice)) * 1.43 < 128 << 10);
  REQUIRE(round_trip(Bytes(128 << 10)) * 1.45 < 128 << 10);
}

TEST_CASE("any length comes back, in runs of any length", "[fuzz]") {
  fuzz(60, [](Dice& dice) {
    const size_t bytes = 1 + dice.below(dice.one_in(2) ? 600 : 40'000);
    round_trip(bell_curve(bytes, dice, 1 + dice.below(8)), 1 + dice.below(5000));
  });
}

TEST_CASE("a damaged code is refused, or fails its checksum, or means the same", "[fuzz]") {
  fuzz(60, [](Dice& dice) {
    const Bytes kv = bell_curve(1 + dice.below(dice.one_in(4) ? 20'000 : 900), dice, 9);
    const Bytes sound = encode(kv, kv.size() + 64, exponent_kernels().front());
    for (int i = 0; i < 30; ++i) {
      Bytes encoded = sound;
      ChunkHeader header;
      std::memcpy(&header, encoded.data(), sizeof header);
      uint16_t* const fields[] = {&header.bytes, &header.escapes, &header.literals};
      if (dice.one_in(2)) dice.mutate(*dice.pick(fields));
      std::memcpy(encoded.data(), &header, sizeof header);
      for (uint64_t left = dice.below(3); left > 0; --left)
        dice.pick(encoded) = std::byte(dice.one_in(2) ? 0xFF : dice.any());
      if (dice.one_in(4)) encoded.resize(dice.below(2 * encoded.size()));
      encoded.shrink_to_fit();
      Bytes decoded(dice.one_in(4) ? dice.below(2 * kv.size()) : kv.size());
      std::optional<uint32_t> crc = 0;
      const auto kernels = exponent_kernels();
      if (decode(encoded, decoded, crc, dice.pick(kernels)))
        REQUIRE((decoded == kv) == (crc == crc32c(kv.data(), kv.size())));
    }
  });
}

TEST_CASE("auto compresses only while the link holds frames up") {
  Connection connection;
  REQUIRE_FALSE(connection.policy.take_turn());
  REQUIRE_FALSE(connection.after(18, 20));           // this processor
  REQUIRE_FALSE(connection.after(2, 20, 18));        // the receiver's
  REQUIRE_FALSE(connection.after(2, 20, 0, 0));      // a delayed acknowledgement
  REQUIRE(connection.after(2, 20));                  // the link
  REQUIRE(connection.after(12, 20));                 // still, with the work of compressing
  REQUIRE(connection.after(1, 1));                   // too little to tell
  REQUIRE_FALSE(connection.after(18, 20));           // this processor again
  REQUIRE(connection.after(2, 20, 18, 1, 4 << 20));  // a switch with deep queues
  REQUIRE_FALSE(connection.after(2, 20, 18));
  REQUIRE(connection.after(2, 20));
  REQUIRE_FALSE(connection.after(2, 20, 0, 0));  // the link is free again
  connection.policy.capped(20 * kMs);
  REQUIRE(connection.after(2, 0));
}

TEST_CASE("auto compresses while frames wait in a switch, whatever the kernel holds") {
  Connection connection;
  REQUIRE_FALSE(connection.after(1, 40, 0, 0, 64 << 10, 40));    // a delayed acknowledgement
  REQUIRE_FALSE(connection.after(1, 40, 40, 1, 300 << 10));      // the receiver
  REQUIRE(connection.after(1, 40, 40, 1, 300 << 10, 30));        // a new connection's small window
  REQUIRE(connection.after(1, 40, 0, 0, 700 << 10, 30));         // the kernel has passed all on
  REQUIRE(connection.after(1, 40, 0, 0, 64 << 10, 30));          // the next request's first frame
  REQUIRE_FALSE(connection.after(36, 40, 0, 1, 700 << 10, 30));  // this processor
}

TEST_CASE("auto seldom tries data that does not shrink, and notices when it does again") {
  Connection connection;
  REQUIRE(connection.after(2, 20));
  const auto tries = [&](int frames, uint64_t payload_bytes) {
    int count = 0;
    for (; frames > 0; --frames) {
      if (!connection.policy.take_turn()) continue;
      connection.policy.tried(100'000, payload_bytes);
      ++count;
    }
    return count;
  };
  REQUIRE(tries(1000, 100'000) < 25);
  REQUIRE(tries(1000, 70'000) > 930);
}
