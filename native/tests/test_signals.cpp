#include <deque>
#include <functional>
#include <random>

#include "check.h"
#include "signals/pairing.h"

using namespace kvxferd;

namespace {
const Chunks kShort = {{0, 0, 10}}, kBatch = {{0, 0, 10}, {3, 5, 5}};
}

TEST(a_run_pairs_with_its_step_whichever_comes_first) {
  Pairing pairing;
  pairing.barrier(0);
  CHECK(!pairing.declare(1, kShort));
  CHECK(pairing.signal(0, kShort) == Reached{1, 1});
  CHECK(pairing.signal(1, kShort) == Reached{1, 2});
  CHECK(!pairing.signal(0, kBatch));
  CHECK(!pairing.signal(1, kBatch));
  CHECK(!pairing.signal(0, kShort));
  CHECK(pairing.declare(2, {kBatch[1], kBatch[0]}) == Reached{2, 2});
  CHECK(pairing.declare(3, kShort) == Reached{3, 1});
  CHECK(pairing.signal(1, kShort) == Reached{3, 2});
}

TEST(doubt_begins_at_the_start_and_at_any_surprise_and_ends_at_a_barrier) {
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
    CHECK(pairing.in_doubt() && !pairing.signal(0, kShort));
    pairing.barrier(2);
    CHECK(!pairing.declare(3, kShort));
    CHECK(pairing.signal(0, kShort) == Reached{3, 1});
  }
}

TEST(a_run_that_never_came_stops_holding_later_steps_back) {
  Pairing pairing;
  pairing.barrier(0);
  uint64_t step = 1;
  for (; step <= Pairing::kOwedMax; ++step) {
    pairing.declare(step, kShort);
    if (step > 1) CHECK(pairing.signal(0, kShort) == Reached{step - 1, 1});
    pairing.barrier(step);
  }
  pairing.declare(step, kShort);
  CHECK(pairing.signal(0, kShort) == Reached{step, 1});
}

TEST(a_surplus_run_does_not_outlive_the_step_in_which_it_came) {
  Pairing pairing;
  pairing.barrier(0);
  pairing.declare(1, kShort);
  pairing.signal(0, kShort);
  pairing.signal(0, kShort);
  pairing.barrier(1);
  CHECK(!pairing.declare(2, kShort));
  CHECK(pairing.signal(0, kShort) == Reached{2, 1});
}

// The engine's messages and barriers share a queue that loses some. Declarations take another way,
// and either way may lag. All prompts are equally long, so the chunks never give a mistake away.
TEST(no_loss_or_delay_makes_a_layer_count_before_it_is_written) {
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
        CHECK(!reached || reached->step < step ||
              (reached->step == step && reached->layers <= written));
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
  CHECK(paired > 10000);
}

TEST(a_message_is_read_only_as_far_as_it_goes) {
  std::mt19937 random(4);
  LayerMessage message{};
  for (Chunk& chunk : message.chunks) chunk = {1, 2, 3};
  for (int round = 0; round < 5000; ++round) {
    message.count = static_cast<int32_t>(random() % 540) - 10;
    const size_t bytes = random() % 6200;
    const auto chunks = parse_chunks(message, bytes);
    const bool fits = message.count >= 0 && bytes >= 8 + 12u * message.count && bytes <= 6152;
    CHECK(chunks.has_value() == fits);
    CHECK(!chunks || chunks->size() == static_cast<size_t>(message.count));
  }
}
