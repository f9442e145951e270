// The direct path between two engines in one process. A thread with memcpy does a library's reads,
// so that the sanitizers see them and a test can make one fail.
#include "direct/direct_copier.h"
#include "direct/read_queue.h"
#include "tests/rig.h"
#include "transports/direct/transport.h"

namespace kvxferd {
namespace {

constexpr uint64_t kDirectBytes = 1 << 20, kRoute = 7, kSource = 9;
constexpr int64_t kPatientNs = 20'000'000'000;

// A CPU at whose steps a test can act.
// The daemons' messages put a slot's packing and its read in order, but ThreadSanitizer does not
// follow a socket through F_DUPFD. This shows it the order, and still lets it see any overlap.
std::atomic<int> slot_uses;

struct WatchedCpu final : Device {
  struct WatchedPacker final : Packer {
    explicit WatchedPacker(WatchedCpu& device) : device(device) {}
    void pack(std::span<const Copy> copies, uint32_t index) override {
      ++slot_uses;
      real->pack(copies, index);
      ++slot_uses;
    }
    void sum(uintptr_t at, size_t bytes, uint32_t index) override { real->sum(at, bytes, index); }
    void unpack(std::span<const Copy> copies) override {
      device.before_unpacking();
      real->unpack(copies);
    }
    uint32_t checksum(uint32_t index) override {
      device.after_checksum(index);
      return real->checksum(index);
    }

    WatchedCpu& device;
    const std::unique_ptr<Packer> real = device.cpu->open_packer(0);
  };

  bool synchronous() const override { return true; }
  void pin(std::span<std::byte>) override {}
  void unpin(std::span<std::byte>) noexcept override {}
  Stream create_stream() override { return 0; }
  void destroy_stream(Stream) noexcept override {}
  std::unique_ptr<DeviceEvent> record(Stream stream) override { return cpu->record(stream); }
  void copy(Stream, Direction, std::span<const Copy>) override {}
  std::unique_ptr<DeviceMemory> allocate(size_t bytes) override { return cpu->allocate(bytes); }
  std::unique_ptr<Packer> open_packer(Stream) override {
    return std::make_unique<WatchedPacker>(*this);
  }
  std::string checksum_name() const override { return cpu->checksum_name(); }
  void enter(const std::function<void()>& body) override { body(); }

  const std::shared_ptr<Device> cpu = open_cpu();
  std::function<void()> before_unpacking = [] {};
  std::function<void(uint32_t)> after_checksum = [](uint32_t) {};
};

struct DirectSide {
  explicit DirectSide(Side& side) {
    const auto address = reinterpret_cast<uintptr_t>(side.cache->mapping().data());
    const Tensors all({{0, address, 1, {{2 * kLayers * kPlaneBytes, 1}}}});
    cache = std::make_shared<FencedCache>(device, side.control_table, side.progress, all);
    copier.emplace(cache, ring, memory, reads, kPatientNs);
    side.rank_thread->use_direct_ring(ring);
    library = std::thread([this] {
      while (const auto batch = reads->take()) {
        const bool well = !fails(*batch);
        ++slot_uses;
        for (size_t i = 0; well && i < batch->sizes.size(); ++i) {
          std::memcpy(reinterpret_cast<void*>(batch->targets[i]),
                      reinterpret_cast<void*>(batch->sources[i]), batch->sizes[i]);
        }
        ++slot_uses;
        reads->finish(*batch, well);
      }
    });
  }
  ~DirectSide() {
    reads->close();
    library.join();
    if (!copier->close(kPatientNs)) std::abort();
  }

  const std::shared_ptr<WatchedCpu> device = std::make_shared<WatchedCpu>();
  const std::shared_ptr<DirectRing> ring = std::make_shared<DirectRing>(
      sealed(DirectRing::file_bytes(kDirectBytes)).get(), kDirectBytes);
  const std::shared_ptr<DeviceMemory> memory = device->allocate(ring->device_bytes());
  const std::shared_ptr<ReadQueue> reads = std::make_shared<ReadQueue>(ring);
  std::function<bool(const ReadQueue::Batch&)> fails = [](auto&) { return false; };
  std::shared_ptr<FencedCache> cache;
  std::optional<DirectCopier> copier;
  std::thread library;
};

struct DirectPair {
  DirectPair() {
    for (Side* side : {&pair.near, &pair.far}) {
      const auto transport = std::make_shared<DirectTransport>(*side->data_plane, "direct");
      transport->add_route(kRoute, source);
      side->link->close();
      side->link =
          std::make_shared<Link>(side->data_plane, 1, transport, LinkOptions{"test", true, true});
    }
    pair.connect();
    const DirectRing& ring = *near.ring;
    REQUIRE(far.copier->add_source(
        kSource, {"near", near.memory->address(), ring.slots(), ring.slot_bytes(), -1}));
    route->frame_bytes_max = source->frame_bytes_max = ring.slot_bytes();
    source->on = true;
  }

  std::shared_ptr<Outbound> send(uint64_t id) {
    pair.near.control_table->entry(0).open(id);
    const auto out = std::make_shared<Outbound>(pair.near.rank, Traffic::kSend, 0, id,
                                                pair.near.tables(), kTokens);
    out->start(pair.near.link, id, 0, pair.plan, route);
    return out;
  }
  // Does the daemons' Python's part, but with the route always on for the sender.
  void transfer(uint64_t id, int salt) {
    pair.near.fill(salt);
    const auto into = pair.receive(id);
    const auto out = send(id);
    for (const int64_t deadline = now_ns() + kPatientNs; !into->complete(); usleep(100)) {
      REQUIRE(now_ns() < deadline);
      if (!pair.far.rank_thread->take_resumed()) continue;
      source->on = true;
      for (const Repeat& repeat : into->take_dropped()) out->rewind(repeat.attempt, repeat.gaps);
    }
    out->close();
    into->close();
    const Ring::Queue& packs = near.ring->queue(Direction::kToHost);
    while (packs.done != packs.posted || far.cache->writes(0)) usleep(50);
  }
  uint64_t received(const char* transport) {
    return pair.far.data_plane->stats.received_bytes[transport];
  }

  Pair pair{{Way::kTcp, true, true}};
  DirectSide near{pair.near}, far{pair.far};
  const std::shared_ptr<DirectRoute> route = std::make_shared<DirectRoute>(kRoute);
  const std::shared_ptr<DirectSource> source =
      std::make_shared<DirectSource>(kSource, pair.far.rank->id, near.ring->slots(), kPatientNs);
};

}  // namespace

TEST_CASE("frames go through a route while it is on, and through the staging ring otherwise") {
  DirectPair direct;
  const uint64_t bytes = direct.pair.plan.bytes();
  direct.transfer(1, 10);
  REQUIRE(direct.pair.equal());
  REQUIRE((direct.received("direct") == bytes && direct.received("test") == 0));
  direct.route->frame_bytes_max = 0;
  direct.transfer(2, 20);
  REQUIRE(direct.pair.equal());
  REQUIRE((direct.received("direct") == bytes && direct.received("test") == bytes));
}

TEST_CASE("the bytes of reads that fail are asked for again, and counted once") {
  DirectPair direct;
  direct.far.fails = [rng = std::mt19937(1)](auto&) mutable { return rng() % 8 == 0; };
  for (uint64_t id = 1; id <= 5; ++id) {
    direct.transfer(id, id);
    REQUIRE(direct.pair.equal());
    REQUIRE(direct.received("direct") == id * direct.pair.plan.bytes());
  }
}

TEST_CASE("a failed read that writes its slot after a later frame's check reaches no block") {
  DirectPair direct;
  DirectSide& far = direct.far;
  std::atomic<uintptr_t> failed = 0;
  std::atomic<int> late_writes = 0;
  far.fails = [&](const ReadQueue::Batch& batch) {
    uintptr_t none = 0;
    return failed.compare_exchange_strong(none, batch.targets[0]);
  };
  far.device->after_checksum = [&](uint32_t slot) {
    if (far.memory->address() + far.ring->incoming_at(slot) != failed) return;
    std::memset(reinterpret_cast<void*>(failed.load()), 0x5A, far.ring->slot_bytes());
    ++late_writes;
  };
  direct.transfer(1, 10);
  REQUIRE(late_writes > 0);
  REQUIRE(direct.pair.equal());
}

TEST_CASE("an unpacking holds the fence, and none begins once the lease is revoked") {
  DirectPair direct;
  std::atomic<int> unpackings = 0, checks = 0;
  std::atomic<bool> held = true;
  direct.far.device->after_checksum = [&](uint32_t) { ++checks; };
  direct.far.device->before_unpacking = [&] {
    ++unpackings;
    while (held) usleep(50);
  };
  // So that the frames which follow the first have been read before it is unpacked.
  direct.far.fails = [&, first = true](const ReadQueue::Batch&) mutable {
    while (first && direct.far.ring->read_command(1).state != ReadCommand::kPosted) usleep(50);
    first = false;
    return false;
  };
  const auto into = direct.pair.receive(1);
  const auto out = direct.send(1);
  while (unpackings == 0) usleep(50);
  direct.pair.far.control_table->entry(0).revoke();
  CHECK(direct.far.cache->writes(0));
  held = false;
  while (checks < 2 || !out->drained() || into->obstacle().first) usleep(50);
  CHECK(unpackings == 1);
  out->close();
  into->close();
}

TEST_CASE("coverage that is taken back is as if it had never come") {
  std::mt19937 rng(0);
  for (int round = 0; round < 200; ++round) {
    Coverage coverage;
    std::array<bool, 24> present{};
    for (int step = 0; step < 60; ++step) {
      const size_t begin = rng() % present.size();
      size_t end = begin + 1;
      while (end < present.size() && present[end] == present[begin] && rng() % 3 != 0) ++end;
      if (present[begin]) {
        coverage.remove(begin, end);
      } else {
        REQUIRE(coverage.add(begin, end));
      }
      std::fill(&present[begin], present.data() + end, !present[begin]);
      for (size_t at = 0; at < present.size(); ++at) {
        const auto from = present.begin() + at;
        REQUIRE(coverage.present_from(at) ==
                uint64_t(std::find(from, present.end(), false) - from));
      }
      REQUIRE(coverage.prefix() == coverage.present_from(0));
    }
  }
}

}  // namespace kvxferd
