// When the engine's signals reach the queue.
#include <sys/msg.h>

#include <numeric>

#include "rig.h"
#include "signals/signal_timer.h"

using namespace kvxferd;

namespace {

using Layers = std::vector<int32_t>;

struct Queue {
  ~Queue() { msgctl(id, IPC_RMID, nullptr); }

  Layers take() const {
    Layers layers;
    LayerMessage message;
    while (msgrcv(id, &message, sizeof message - sizeof(long), 0, IPC_NOWAIT) > 0) {
      layers.push_back(message.layer);
    }
    return layers;
  }

  const int id = msgget(IPC_PRIVATE, 0600);
};

Layers first(size_t count) {
  Layers layers(count);
  std::iota(layers.begin(), layers.end(), 0);
  return layers;
}

// The layers at which anything was sent. No thread hears the alarm.
Layers wakeups(uint32_t layers, uint64_t layer_bytes) {
  const Queue queue;
  Signaller signaller(queue.id, 1, layers, {{0, 0, 1}});
  signaller.hold_back(std::make_shared<SignalAlarm>(), layer_bytes);
  Layers found, sent;
  for (uint32_t layer = 0; layer < layers; ++layer) {
    signaller.signal(layer);
    const Layers taken = queue.take();
    if (!taken.empty()) found.push_back(layer);
    sent.insert(sent.end(), taken.begin(), taken.end());
  }
  REQUIRE(sent == first(layers));
  REQUIRE(signaller.finish());
  return found;
}

}  // namespace

TEST_CASE("small layers wait for enough bytes or for the last layer") {
  REQUIRE(wakeups(100, 1 << 10) == Layers{99});
  REQUIRE(wakeups(30, 96 << 10) == Layers{10, 21, 28, 29});
  REQUIRE(wakeups(1, 1) == Layers{0});
}

TEST_CASE("a layer of enough bytes is never held back") {
  const Queue queue;
  SignalTimer timer;
  timer.close();
  const auto signaller = std::make_shared<Signaller>(queue.id, 1, 8, Chunks{{0, 0, 1}});
  timer.watch(signaller, Signaller::kFewBytes);
  signaller->signal(0);
  REQUIRE(queue.take() == Layers{0});
}

TEST_CASE("the timer sends what a stalled engine holds and what a full queue refused") {
  const Queue queue;
  SignalTimer timer;
  for (const int pause_us : {0, 100'000}) {  // after the longer one the timer has stopped
    usleep(pause_us);
    const auto signaller = std::make_shared<Signaller>(queue.id, 1, 8, Chunks(kChunksMax));
    timer.watch(signaller, 1);
    for (uint32_t layer = 0; layer < 6; ++layer) signaller->signal(layer);
    Layers sent;
    for (; sent.size() < 6; usleep(1000)) {
      std::ranges::copy(queue.take(), std::back_inserter(sent));
    }
    std::ranges::sort(sent);
    REQUIRE(sent == first(6));
    REQUIRE_FALSE(signaller->finish());
  }
}

TEST_CASE("the timer and the engine send each layer once between them") {
  const Queue queue;
  SignalTimer timer;
  const auto signaller = std::make_shared<Signaller>(queue.id, 1, 300, Chunks{{0, 0, 1}});
  timer.watch(signaller, 16 << 10);
  for (uint32_t layer = 0; layer < 300; ++layer, usleep(100)) signaller->signal(layer);
  timer.close();
  Layers sent = queue.take();
  std::ranges::sort(sent);
  REQUIRE(sent == first(300));
  REQUIRE(signaller->finish());
}
