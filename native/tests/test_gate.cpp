#include "engine/phases.h"
#include "engine/timeline.h"
#include "rig.h"

using namespace kvxferd;

namespace {

constexpr int64_t kHourNs = 3'600'000'000'000;

Phase window(uint64_t step, uint32_t layer, int64_t at_ns) {
  return {step, layer, Activity::kAttention, at_ns};
}

// Its events are reached one by one, as the test says.
struct SteppedDevice final : Device {
  struct Event final : DeviceEvent {
    Event(SteppedDevice& device, int number) : device(device), number(number) {}
    bool reached() override { return device.reached >= number; }
    void wait() override {
      while (!reached()) usleep(100);
    }
    SteppedDevice& device;
    const int number;
  };

  bool synchronous() const override { return false; }
  void pin(std::span<std::byte>) override {}
  void unpin(std::span<std::byte>) noexcept override {}
  Stream create_stream() override { return 1; }
  void destroy_stream(Stream) noexcept override {}
  void copy(Stream, Direction, std::span<const Copy>) override {}
  std::unique_ptr<DeviceMemory> allocate(size_t) override { return nullptr; }
  std::unique_ptr<Packer> open_packer(Stream) override { return nullptr; }
  std::string checksum_name() const override { return {}; }
  void enter(const std::function<void()>&) override {}
  std::unique_ptr<DeviceEvent> record(Stream) override {
    if (broken) throw std::runtime_error("broken");
    return std::make_unique<Event>(*this, ++recorded);
  }

  std::atomic<int> recorded = 0, reached = 0;
  bool broken = false;
};

}  // namespace

TEST_CASE("a gate is open when idle and for a window's bytes") {
  Gate gate({.window_bytes = 100});
  REQUIRE(gate.room(0) == kUnlimited);
  gate.observe({1, 0, Activity::kBusy, 5});
  REQUIRE(gate.room(9) == 0);
  gate.observe(window(1, 0, 10));
  gate.spend(60);
  REQUIRE(gate.room(11) == 40);
  gate.spend(60);
  REQUIRE(gate.room(11) == 0);
  gate.observe(window(1, 3, 20));
  REQUIRE(gate.room(20) == 100);
  REQUIRE(gate.layers_reached() == 4);
  gate.observe({1, 3, Activity::kBusy, 25});
  REQUIRE(gate.room(26) == 0);
  REQUIRE(gate.layers_reached() == 4);
  gate.observe({2, 0, Activity::kBusy, 30});
  REQUIRE(gate.room(31) == 0);
  REQUIRE(gate.layers_reached() == 0);
}

TEST_CASE("the stagger rotates with the layer") {
  Gate gate({.stagger_ns = 10});
  gate.stagger(1, 3);
  for (const auto& [layer, delay] : {std::pair{0, 10}, {1, 20}, {2, 0}}) {
    gate.observe(window(1, layer, 100));
    REQUIRE(gate.room(99 + delay) == 0);
    REQUIRE(gate.opens_after(99) == 100 + delay);
    REQUIRE(gate.room(100 + delay) > 0);
    REQUIRE(gate.opens_after(100 + delay) == kNever);
  }
}

TEST_CASE("a load gets whole layers behind compute and a share of those ahead") {
  const GateRules rules{.prefetch_layers = 2, .prefetch_share = 0.25};
  std::vector<uint64_t> bytes;
  for (uint32_t layer = 0; layer < 6; ++layer) bytes.push_back(rules.prefetch_bytes(layer, 2, 400));
  REQUIRE(bytes == std::vector<uint64_t>{400, 400, 100, 100, 0, 0});
}

TEST_CASE("only the latest open step opens windows and each only once") {
  Phases phases;
  REQUIRE(phases.begin(1));
  REQUIRE(phases.attention_start(1, 0));
  REQUIRE(!phases.attention_start(1, 0));
  REQUIRE(phases.begin(2)->activity == Activity::kBusy);
  REQUIRE(!phases.attention_start(1, 1));
  REQUIRE(phases.attention_start(2, 1));
  REQUIRE(!phases.attention_end(2, 0));
  REQUIRE(!phases.attention_end(1, 1));
  REQUIRE(!phases.end(1));
  REQUIRE(phases.attention_end(2, 1)->activity == Activity::kBusy);
  REQUIRE(phases.end(2)->activity == Activity::kIdle);
  REQUIRE(!phases.attention_start(2, 2));
}

TEST_CASE("a timeline publishes nothing before its event and nothing after a fault") {
  const auto device = std::make_shared<SteppedDevice>();
  const auto progress = std::make_shared<DeviceProgress>(sealed(DeviceProgress::kBytes).get());
  const auto settles_at = [&](uint64_t phases, uint64_t sequence) {
    const auto count = [&] { return progress->read_phases(0, [](Phase) {}); };
    while (count() < phases || progress->passed_sequence() < sequence) usleep(100);
    usleep(10'000);
    return count() == phases && progress->passed_sequence() == sequence;
  };
  Timeline timeline(device, progress);
  timeline.begin_step(1);
  timeline.attention(0, 1, 0, true);
  REQUIRE(timeline.end_step(0, 1) == 1);
  REQUIRE(settles_at(1, 0));
  device->reached = 1;
  REQUIRE(settles_at(2, 0));
  device->reached = 2;
  REQUIRE(settles_at(3, 1));
  device->broken = true;
  REQUIRE(timeline.record(0) == 2);
  REQUIRE(settles_at(3, 1));
  REQUIRE(progress->fault() == "broken");
  REQUIRE(timeline.close(kHourNs));
}

TEST_CASE("a gated send moves one window's bytes at a time") {
  constexpr uint64_t kWindowBytes = 100'001;
  for (const Setup setup : kSetups) {
    Pair pair(
        setup,
        {.gated = {false, false, true}, .window_bytes = kWindowBytes, .deadline_ns = kHourNs});
    const auto arrived = [&] { return pair.far.link->received_bytes.load(); };
    Timeline timeline(open_cpu(), pair.near.progress);
    pair.near.fill(1);
    timeline.begin_step(1);
    const auto into = pair.receive(1);
    const auto out = pair.send(1, kTokens);
    for (uint32_t layer = 0; layer < kLayers; ++layer) {
      usleep(5'000);
      REQUIRE(arrived() == layer * kWindowBytes);
      timeline.attention(0, 1, layer, true);
      while (arrived() < (layer + 1) * kWindowBytes) usleep(100);
    }
    timeline.end_step(0, 1);
    pair.await_complete();
    REQUIRE(into->close());
    REQUIRE(pair.equal());
    out->close();
  }
}
