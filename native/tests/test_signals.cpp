#include <catch2/catch.hpp>
#include <deque>
#include <functional>
#include <random>

#include "signals/pairing.h"

using namespace kvxferd;

namespace {
const Chunks kShort = {{0, 0, 10}}, kBatch = {{0, 0, 10}, {3, 5, 5}};
}

TEST_CASE("a run pairs with its step whichever comes first") {
  Pairing pairing;
  pairing.barrier(0);
  REQUIRE(!pairing.declare(1, kShort));
  REQUIRE(pairing.signal(0, kShort) == Reached{1, 1});
  REQUIRE(pairing.signal(1, kShort) == Reached{1, 2});
  REQUIRE(!pairing.signal(0, kBatch));
  REQUIRE(!pairing.signal(1, kBatch));
  REQUIRE(!pairing.signal(0, kShort));
  REQUIRE(pairing.declare(2, {kBatch[1], kBatch[0]}) == Reached{2, 2});
  REQUIRE(pairing.declare(3, kShort) == Reached{3, 1});
  REQUIRE(pairing.signal(1, kShort) == Reached{3, 2});
}

TEST_CASE("doubt begins at the start and at any surprise and ends at a barrier") {
  const std::function<void(Pairing&)> surprises[] = {
      [](Pairing& p) { p = Pairing(); },
      [](Pairing& p) { p.signal(2, kShort); },
      [](Pairing& p) { p.signal(1, kBatch); },
      [](Pairing& p) { p.signal(0, kBatch); },
      [](Pairing& p) {
        for (size_t i = 0; i < Pairing::kPendingMax + 2; ++i) p.signal(0, kShort);
      },
  };
  for (const auto& surprise : surprises) {
    Pairing pairing;
    pairing.barrier(0);
    pairing.declare(1, kShort);
    pairing.declare(2, kShort);
    pairing.signal(0, kShort);
    surprise(pairing);
    REQUIRE(pairing.in_doubt());
    REQUIRE(!pairing.signal(0, kShort));
    pairing.barrier(2);
    REQUIRE(!pairing.declare(3, kShort));
    REQUIRE(pairing.signal(0, kShort) == Reached{3, 1});
  }
}

TEST_CASE("a run that never came stops holding later steps back") {
  Pairing pairing;
  pairing.barrier(0);
  uint64_t step = 1;
  for (; step <= Pairing::kOwedMax; ++step) {
    pairing.declare(step, kShort);
    if (step > 1) REQUIRE(pairing.signal(0, kShort) == Reached{step - 1, 1});
    pairing.barrier(step);
  }
  pairing.declare(step, kShort);
  REQUIRE(pairing.signal(0, kShort) == Reached{step, 1});
}

TEST_CASE("a surplus run does not outlive the step in which it came") {
  Pairing pairing;
  pairing.barrier(0);
  pairing.declare(1, kShort);
  pairing.signal(0, kShort);
  pairing.signal(0, kShort);
  pairing.barrier(1);
  REQUIRE(!pairing.declare(2, kShort));
  REQUIRE(pairing.signal(0, kShort) == Reached{2, 1});
}

// The engine's messages and barriers share a queue that loses some. Declarations take another way,
// and either way may lag. All prompts are equally long, so the chunks never give a mistake away.
TEST_CASE("no loss or delay makes a layer count before it is written") {
  constexpr uint32_t kLayers = 4;
  uint64_t paired = 0;
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    Pairing pairing;
    std::deque<std::function<std::optional<Reached>()>> queue, socket;
    uint64_t step = 0;
    uint32_t written = kLayers;
    const unsigned loss_percent = seed % 5 * 10;
    for (int move = 0; move < 300; ++move) {
      const bool lost = random() % 100 < loss_percent;
      if (auto& way = random() % 3 ? queue : socket; random() % 2 && !way.empty()) {
        const auto reached = way.front()();
        way.pop_front();
        REQUIRE((!reached || reached->step < step ||
                 (reached->step == step && reached->layers <= written)));
        paired += reached.has_value();
      } else if (written < kLayers) {
        if (!lost) queue.push_back([&, layer = written] { return pairing.signal(layer, kShort); });
        ++written;
      } else {
        if (!lost) queue.push_back([&, step] { return pairing.barrier(step), std::nullopt; });
        socket.push_back([&, next = ++step] { return pairing.declare(next, kShort); });
        written = 0;
      }
    }
  }
  REQUIRE(paired > 10000);
}

TEST_CASE("a message is read only as far as it goes") {
  std::mt19937 random(4);
  LayerMessage message{};
  for (Chunk& chunk : message.chunks) chunk = {1, 2, 3};
  for (int round = 0; round < 5000; ++round) {
    message.count = static_cast<int32_t>(random() % 540) - 10;
    const size_t bytes = random() % 6200;
    const auto chunks = parse_chunks(message, bytes);
    const bool fits = message.count >= 0 && bytes >= 8 + 12u * message.count && bytes <= 6152;
    REQUIRE(chunks.has_value() == fits);
    REQUIRE((!chunks || chunks->size() == static_cast<size_t>(message.count)));
  }
}
