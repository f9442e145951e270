#include <thread>

#include "dataplane/last_layer.h"
#include "rig.h"

using namespace kvxferd;

namespace {

constexpr int64_t kMs = 1'000'000;

// Until when each of four layers keeps the thread awake, in milliseconds.
std::vector<double> awake_times(uint64_t layer_bytes, int64_t interval_ns) {
  LastLayer last_layer(4 * layer_bytes, layer_bytes, 0);
  std::vector<double> times;
  for (int layer = 1; layer <= 4; ++layer)
    times.push_back(1.0 * last_layer.awake_until(layer_bytes, layer * interval_ns) / kMs);
  return times;
}

// Notes the thread of each turn.
class Noting final : public DataConnection {
 public:
  Noting(Workers& workers, bool little)
      : DataConnection(workers.next(), Fd::copy_of(EventFd().fd()), 0), little_(little) {}

  std::thread::id thread_of_a_turn() {
    const int before = turns_;
    {
      const InlineTurns turns;
      wake();
    }
    while (turns_ == before) usleep(100);
    return thread_;
  }

 private:
  Next turn() override {
    thread_ = std::this_thread::get_id();
    ++turns_;
    return Next::kSleep;
  }
  void fail(const std::string&) override {}
  bool sends() const override { return true; }
  bool has_little_to_send() const override { return little_; }

  const bool little_;
  std::atomic<std::thread::id> thread_;
  std::atomic<int> turns_ = 0;
};

}  // namespace

TEST_CASE("a thread stays awake only for a last layer that is small and soon due") {
  REQUIRE(awake_times(4096, kMs) == std::vector{0., 0., 4.5, 0.});
  REQUIRE(awake_times(4096, 2 * kMs) == std::vector(4, 0.));
  REQUIRE(awake_times(2 << 20, kMs) == std::vector(4, 0.));
}

TEST_CASE("a last layer that trickles in keeps a thread awake only once") {
  LastLayer last_layer(2000, 1000, 0);
  const int64_t until = last_layer.awake_until(1000, kMs);
  for (int frame = 2; frame < 100; ++frame)
    REQUIRE(last_layer.awake_until(1, frame * kMs) == until);
}

TEST_CASE("the thread that finds little to send sends it, and leaves more to a data thread") {
  Workers workers(1);
  const auto little = std::make_shared<Noting>(workers, true);
  const auto much = std::make_shared<Noting>(workers, false);
  while (little->thread_of_a_turn() != std::this_thread::get_id()) usleep(1000);  // until it sleeps
  for (int i = 0; i < 20; ++i, usleep(200))
    REQUIRE(much->thread_of_a_turn() != std::this_thread::get_id());
}

TEST_CASE("layers that their signalling thread sends and compresses arrive exactly") {
  for (const Setup setup : kSetups) {
    Pair pair(setup);
    if (setup.way != Way::kShm) pair.near.link->compression = Compression::kAlways;
    for (uint64_t id = 1; id <= 2; ++id) {
      pair.near.fill(id);
      const auto into = pair.receive(id);
      const auto out = pair.send(id, 0);
      for (uint32_t tokens = kTokens / 2; tokens <= kTokens; tokens += kTokens / 2) {
        for (uint32_t layer = 0; layer < kLayers; ++layer, usleep(300)) {
          const InlineTurns turns;
          Wakeups wakeups;
          out->layers_written({{layer}}, tokens, now_ns(), wakeups);
        }
      }
      pair.finish_exactly(*into, *out);
    }
    const bool shrank = pair.near.link->sent_wire_bytes < pair.near.link->sent_bytes;
    REQUIRE((shrank || setup.way == Way::kShm));
  }
}
