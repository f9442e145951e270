// Many small streams on one link: their frames share system calls, and their starts a wake-up.
#include <future>

#include "rig.h"
#include "signals/steps.h"

using namespace kvxferd;

namespace {

constexpr uint32_t kStreams = kBlocks;

// One stream for each block, with the control entry of that number.
struct Streams {
  explicit Streams(Pair& pair) {
    const SegmentPlan block(16, 16, {{0, 1, 0, kBlockBytes, 1, 0}});
    const Plan plan(0, std::vector<uint16_t>(kLayers), {{block, block}});
    for (uint32_t i = 0; i < kStreams; ++i) {
      const uint64_t id = i + 1;
      for (Side* side : {&pair.near, &pair.far}) side->control_table->entry(i).open(id);
      const BlockTables from{{pair.near.table[i]}}, to{{pair.far.table[i]}};
      into.push_back(std::make_shared<Inbound>(pair.far.rank, id, i, id, to, plan));
      into[i]->listen(pair.far.link);
      out.push_back(std::make_shared<Outbound>(pair.near.rank, Traffic::kSend, i, id, from, 0));
      out[i]->start(pair.near.link, id, pair.near.ring ? 0 : kShare, plan);
    }
  }

  void write(uint32_t layer) {
    Wakeups wakeups;
    for (const auto& stream : out) stream->layers_written({{layer}}, 16, now_ns(), wakeups);
  }
  void close() {
    for (const auto& stream : into) stream->close();
    for (const auto& stream : out) stream->close();
  }

  std::vector<std::shared_ptr<Inbound>> into;
  std::vector<std::shared_ptr<Outbound>> out;
};

}  // namespace

TEST_CASE("small streams arrive exactly, and nothing of one that is revoked among them") {
  for (const Setup setup : kSetups) {
    for (const auto compression : {Compression::kNever, Compression::kAlways}) {
      Pair pair(setup);
      if (setup.way != Way::kShm) pair.near.link->compression = compression;
      pair.near.fill(3);
      Streams streams(pair);
      const auto is_revoked = [](uint32_t i) { return i % 7 == 3; };
      for (uint32_t i = 0; i < kStreams; ++i) {
        if (is_revoked(i)) pair.near.control_table->entry(i).revoke();
      }
      for (uint32_t layer = 0; layer < kLayers; ++layer) streams.write(layer);
      for (uint32_t i = 0; i < kStreams; ++i) {
        if (!is_revoked(i)) pair.far.await_complete(i);
      }
      streams.close();
      pair.near.await_device_copier();
      pair.far.await_device_copier();
      const std::vector<std::byte> zeros(kBlockBytes);
      uint32_t wrong = 0;
      for (uint32_t plane = 0; plane < 2 * kLayers; ++plane) {
        for (uint32_t i = 0; i < kStreams; ++i) {
          const std::byte* const due = is_revoked(i) ? zeros.data() : pair.near.block(plane, i);
          wrong += std::memcmp(due, pair.far.block(plane, i), kBlockBytes) != 0;
        }
      }
      REQUIRE(wrong == 0);
    }
  }
}

TEST_CASE("small frames leave together, once the wake-ups are released") {
  Pair pair({Way::kShm, false, false});
  pair.relink(std::make_shared<ShmTransport>(), 0);
  int ends[2];
  REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);  // which keeps the calls apart
  const Fd near(ends[0], "socketpair"), far(ends[1], "socketpair");
  Streams streams(pair);
  std::vector<std::byte> call(kFrameBytesMax);
  hold_wakeups();
  pair.near.link->add_send_connection(pair.near.workers, near.get());
  streams.write(0);
  usleep(20'000);
  const ssize_t early = recv(far.get(), call.data(), call.size(), MSG_DONTWAIT);
  release_wakeups();
  REQUIRE(early == -1);
  constexpr size_t kFrameBytes = sizeof(FrameHeader) + 2 * (sizeof(Piece) + sizeof(Run));
  constexpr size_t kFrames = (256 << 10) / (2 * kBlockBytes);
  REQUIRE(recv(far.get(), call.data(), call.size(), 0) == kFrames * kFrameBytes);
  streams.close();
}

TEST_CASE("a stream is split among the data connections unless a like one is waiting") {
  // The KV in the first frame of a stream of 256 KiB, beside one of so many blocks.
  const auto first_frame_bytes = [](uint32_t other_blocks) {
    Pair pair({Way::kTcp, false, false}, {}, std::make_shared<DataPlane>(0, 0, true));
    pair.relink(std::make_shared<TcpTransport>(), 0);
    Workers one(1);  // so the first data connection has the first turn
    hold_wakeups();
    std::vector<std::shared_ptr<Outbound>> streams;
    for (const uint32_t blocks : {4u, other_blocks}) {
      const uint64_t id = streams.size() + 1;
      if (blocks == 0) break;
      pair.near.control_table->entry(id).open(id);
      streams.push_back(std::make_shared<Outbound>(pair.near.rank, Traffic::kSend, id, id,
                                                   pair.near.tables(), kTokens));
      streams.back()->start(pair.near.link, id, 0, plan_of({0, blocks, 0, kBlockBytes, 1, 0}));
    }
    std::vector<Fd> far;
    for (int i = 0; i < 2; ++i) {
      int ends[2];
      REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
      pair.near.link->add_send_connection(one, Fd(ends[0], "socketpair").get());
      far.emplace_back(ends[1], "socketpair");
    }
    release_wakeups();
    FrameHeader header{};
    recv(far[0].get(), &header, sizeof header, MSG_WAITALL);
    for (const auto& stream : streams) stream->close();
    return header.transfer == 1 ? header.payload_bytes : 0;
  };
  REQUIRE(first_frame_bytes(0) == 128 << 10);
  REQUIRE(first_frame_bytes(8) == 256 << 10);
  REQUIRE(first_frame_bytes(9) == 128 << 10);
}

TEST_CASE("at a step's end every stream queues before any has more than a layer ready") {
  struct Recorder final : Outlet {
    void enqueue(std::shared_ptr<Outbound> stream, Wakeups&) override {
      queued.push_back(stream.get());
      for (const Outbound* each : queued) most = std::max(most, each->backlog_bytes());
    }
    uint64_t frame_bytes_max() const override { return kPayloadBytesMax; }

    std::vector<const Outbound*> queued;
    uint64_t most = 0;
  };
  const Side side(1);
  const auto outlet = std::make_shared<Recorder>();
  std::vector<Binding> bindings;
  for (uint32_t i = 0; i < 3; ++i) {
    auto stream = std::make_shared<Outbound>(side.rank, Traffic::kSend, i, 1, side.tables(), 0);
    stream->start(outlet, i + 1, 0, plan_of({0, kBlocks, 0, kBlockBytes, 1, 0}));
    bindings.push_back({stream, kTokens});
  }
  Steps steps(side.data_plane);
  steps.declare(1, kLayers, bindings, 0, {});
  steps.end(1);
  REQUIRE(outlet->queued.size() == 3);
  REQUIRE(outlet->most == 2 * kPlaneBytes);
  for (const Binding& binding : bindings) {
    REQUIRE(binding.stream->has_its_last_bytes());
    binding.stream->close();
  }
}

TEST_CASE("a thread that holds its wake-ups keeps no other thread's layer waiting") {
  Pair pair({Way::kTcp, false, false});
  Streams streams(pair);
  usleep(20'000);  // until the data connections are idle
  hold_wakeups();
  {
    Wakeups wakeups;
    for (uint32_t i = 1; i < kStreams; ++i)
      streams.out[i]->layers_written({{0}}, 16, now_ns(), wakeups);
  }
  std::thread([&] { streams.write(0); }).join();
  const ControlEntry& entry = pair.far.control_table->entry(0);
  for (int i = 0; i < 30'000 && !entry.has_layer(0); ++i) usleep(1000);
  const bool arrived = entry.has_layer(0);
  release_wakeups();
  streams.close();
  REQUIRE(arrived);
}

TEST_CASE("a layer wakes a thread that has said that it waits for layers") {
  const Side side(1);
  ControlEntry& entry = side.control_table->entry(0);
  entry.open(1);
  entry.watch_layers();
  const uint32_t seen = entry.changes(true);
  auto woken = std::async([&] { futex_wait(entry.changes(true), seen, 600'000'000'000); });
  usleep(20'000);
  entry.announce_layer();
  const auto status = woken.wait_for(std::chrono::seconds(30));
  entry.announce_end();
  REQUIRE(status == std::future_status::ready);
}
