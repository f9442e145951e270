// Both daemons' native halves in one process, with their engines' memory and device copiers.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <cstring>
#include <numeric>
#include <random>

#include "dataplane/link.h"
#include "engine/device_copier.h"
#include "ranks/rank_thread.h"
#include "transports/shm/transport.h"
#include "transports/tcp/transport.h"

namespace kvxferd {

constexpr uint32_t kLayers = 4, kBlocks = 48, kBlockBytes = 8192, kTokens = 16 * kBlocks;
constexpr uint64_t kPlaneBytes = kBlocks * kBlockBytes, kShare = 1, kRingBytes = 128 << 10;

inline Fd sealed(size_t bytes) {
  Fd fd(memfd_create("test", MFD_ALLOW_SEALING), "memfd_create");
  REQUIRE(ftruncate(fd.get(), bytes) == 0);
  REQUIRE(fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK) == 0);
  return fd;
}

inline Plan plan_of(Span span, uint32_t first_layer = 0, uint32_t layers = kLayers) {
  const SegmentPlan segment_plan(kTokens, 16, {span});
  return Plan(first_layer, std::vector<uint16_t>(layers), {{segment_plan, segment_plan}});
}

struct Side {
  explicit Side(unsigned seed, bool staged = false, GateRules rules = {},
                std::shared_ptr<DataPlane> data_plane = std::make_shared<DataPlane>(0, 0))
      : data_plane(data_plane), table(kBlocks) {
    std::vector<std::vector<Site>> sites;
    for (uint64_t layer = 0; layer < kLayers; ++layer) {
      sites.push_back(
          {{2 * layer * kPlaneBytes, kBlockBytes}, {(2 * layer + 1) * kPlaneBytes, kBlockBytes}});
    }
    cache = std::make_shared<KvCache>(cache_fd.get(), control_table, std::vector{kBlocks}, sites);
    auto seen = cache;
    if (staged) {
      // Both ends use one mapping of the ring, so that ThreadSanitizer sees their handshake.
      ring = std::make_shared<Ring>(sealed(Ring::file_bytes(kRingBytes)).get(), kRingBytes);
      const auto address = reinterpret_cast<uintptr_t>(cache->mapping().data());
      const Tensors all({{0, address, 1, {{2 * kLayers * kPlaneBytes, 1}}}});
      copier.emplace(open_cpu(), control_table, progress, ring, all);
      seen = std::make_shared<KvCache>(std::nullopt, control_table, std::vector{kBlocks}, sites);
    }
    rank = std::make_shared<AttachedRank>(data_plane, 1, seen, progress, rules, ring);
    rank_thread.emplace(rank);
    std::iota(table.begin(), table.end(), 0);
    std::ranges::shuffle(table, std::mt19937(seed));
  }

  ~Side() {
    if (copier && !copier->close(20'000'000'000)) std::abort();
  }

  // An engine may write its blocks while the device copier still reads them, since that read is
  // discarded. ThreadSanitizer cannot know, so the tests wait for reads too.
  void await_device_copier() const {
    if (!ring) return;
    while (copier->writes(0)) usleep(50);
    const Ring::Queue& queue = ring->queue(Direction::kToHost);
    while (queue.done != queue.posted) usleep(50);
  }
  void await_complete(uint32_t index = 0) const {
    const ControlEntry& control_entry = control_table->entry(index);
    for (uint32_t seen = control_entry.changes(false); !control_entry.complete();
         seen = control_entry.changes(false)) {
      futex_wait(control_entry.changes(false), seen, 1'000'000'000);
    }
  }

  BlockTables tables() const { return {table}; }
  std::byte* block(uint32_t plane, uint32_t index) const {
    return cache->mapping().data() + plane * kPlaneBytes + table[index] * kBlockBytes;
  }
  void fill_layer(uint32_t layer, int salt) const {
    for (uint32_t plane = 2 * layer; plane < 2 * layer + 2; ++plane) {
      for (uint32_t i = 0; i < kBlocks; ++i)
        std::memset(block(plane, i), salt + 31 * plane + i, kBlockBytes);
    }
  }
  void fill(int salt) const {
    for (uint32_t layer = 0; layer < kLayers; ++layer) fill_layer(layer, salt);
  }

  std::shared_ptr<DataPlane> data_plane;
  Fd cache_fd = sealed(2 * kLayers * kPlaneBytes), control_table_fd = sealed(ControlTable::kBytes);
  std::shared_ptr<ControlTable> control_table =
      std::make_shared<ControlTable>(control_table_fd.get(), Access::kWrite);
  std::shared_ptr<DeviceProgress> progress =
      std::make_shared<DeviceProgress>(sealed(DeviceProgress::kBytes).get());
  std::shared_ptr<KvCache> cache;
  std::shared_ptr<Ring> ring;
  std::optional<DeviceCopier> copier;
  std::shared_ptr<AttachedRank> rank;
  std::optional<RankThread> rank_thread;
  BlockTable table;
  std::shared_ptr<Link> link;
  Workers workers{2};
};

enum class Way { kTcp, kUncheckedTcp, kShm };

// Over shared memory, it knows `sender`'s cache as kShare.
inline std::shared_ptr<Link> new_link(Way way, const Side& side, uint64_t id, const Side& sender) {
  if (way != Way::kShm) {
    return std::make_shared<Link>(side.data_plane, id, std::make_shared<TcpTransport>(),
                                  LinkOptions{"test", way == Way::kTcp, true});
  }
  const auto shm = std::make_shared<ShmTransport>();
  shm->add_share(kShare,
                 std::make_shared<Share>(sender.cache_fd.get(), sender.control_table_fd.get()));
  return std::make_shared<Link>(side.data_plane, id, shm, LinkOptions{"test", false, false});
}

struct Setup {
  Way way;
  bool near_staged, far_staged;
};

struct Pair {
  explicit Pair(Setup setup, GateRules rules = {},
                std::shared_ptr<DataPlane> near_data_plane = std::make_shared<DataPlane>(0, 0))
      : near(1, setup.near_staged, rules, std::move(near_data_plane)), far(2, setup.far_staged) {
    for (Side* side : {&near, &far}) side->link = new_link(setup.way, *side, 1, near);
    connect();
  }
  // Replaces both ends of the link.
  void relink(const std::shared_ptr<Transport>& transport, int connections) {
    for (Side* side : {&near, &far}) {
      side->link->close();
      side->link =
          std::make_shared<Link>(side->data_plane, 1, transport, LinkOptions{"test", true, true});
    }
    connect(connections);
  }
  void connect(int connections = 3) {
    for (int i = 0; i < connections; ++i) {
      int ends[2];
      REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
      near.link->add_send_connection(near.workers, Fd(ends[0], "socketpair").get());
      far.link->add_receive_connection(far.workers, Fd(ends[1], "socketpair").get());
    }
  }
  ~Pair() {
    near.link->close();
    far.link->close();
  }

  std::shared_ptr<Inbound> receive(uint64_t id) {
    far.control_table->entry(0).open(id);
    auto stream = std::make_shared<Inbound>(far.rank, id, 0, id, far.tables(), plan);
    stream->listen(far.link);
    return stream;
  }
  std::shared_ptr<Outbound> send(uint64_t id, uint32_t written) {
    near.control_table->entry(0).open(++generation);
    auto stream = std::make_shared<Outbound>(near.rank, Traffic::kSend, 0, generation,
                                             near.tables(), written);
    stream->start(near.link, id, near.ring ? 0 : kShare, plan);
    return stream;
  }
  void await_complete() const { far.await_complete(); }
  // Afterwards nothing touches either cache.
  void finish_exactly(Inbound& into, Outbound& out) const {
    await_complete();
    REQUIRE(into.close());
    REQUIRE(equal());
    out.close();
    near.await_device_copier();
    far.await_device_copier();
  }
  bool equal() const {
    for (uint32_t plane = 0; plane < 2 * kLayers; ++plane) {
      for (uint32_t i = 0; i < kBlocks; ++i) {
        if (std::memcmp(near.block(plane, i), far.block(plane, i), kBlockBytes) != 0) return false;
      }
    }
    return true;
  }

  Side near, far;
  const Plan plan = plan_of({0, kBlocks, 0, kBlockBytes, 1, 0});
  uint64_t generation = 0;
};

constexpr Setup kSetups[] = {
    {Way::kTcp, false, false}, {Way::kUncheckedTcp, false, false}, {Way::kShm, false, false},
    {Way::kTcp, true, true},   {Way::kShm, true, false},           {Way::kShm, false, true},
};

}  // namespace kvxferd
