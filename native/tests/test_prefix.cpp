#include <numeric>

#include "prefix/store_objects.h"
#include "rig.h"

using namespace kvxferd;

namespace {

constexpr uint64_t kLayerBytes = 2 * kBlockBytes, kEntryBytes = kLayers * kLayerBytes;

// Each entry is in two runs, far apart, and each of its planes is stored back half first.
PoolEntries scattered_pool_entries(const std::shared_ptr<Mapping>& memory) {
  constexpr uint64_t kCut = 3 * 4096, kHalf = kBlockBytes / 2;
  const auto entries = std::make_shared<Places>(kEntryBytes);
  for (uint64_t i = 0; i < kBlocks; ++i) {
    entries->add(Extents{{i * kEntryBytes, kCut},
                         {(kBlocks - 1 - i) * kEntryBytes + kCut, kEntryBytes - kCut}});
  }
  std::vector<EntryPlan::Layer> layers;
  for (uint32_t layer = 0; layer < kLayers; ++layer) layers.push_back({{layer * kLayerBytes}, 0});
  const Extents k = {{kHalf, kHalf}, {0, kHalf}}, v = {{3 * kHalf, kHalf}, {2 * kHalf, kHalf}};
  const EntryPlan plan(layers, {{{0, k}, {0, v}}});
  return PoolEntries(memory, std::make_shared<EntryPlan>(plan), {entries});
}

struct PooledPair : Pair {
  using Pair::Pair;

  std::shared_ptr<Outbound> save(Side& side, uint64_t id) {
    side.control_table->entry(0).open(++generation);
    auto stream = std::make_shared<Outbound>(side.rank, Traffic::kSave, 0, generation,
                                             side.tables(), kTokens);
    side.rank_thread->pool_copier().save(id, stream, plan, scattered_pool_entries(memory));
    return stream;
  }
  void save_whole(Side& side, uint64_t id) {
    const auto stream = save(side, id);
    const auto is_ours = [&](const Event& e) {
      return e.kind == EventKind::kSaved && e.subject == id;
    };
    while (std::ranges::none_of(side.data_plane->events.take(), is_ours)) usleep(100);
    stream->close();
  }
  std::shared_ptr<Inbound> open_load(Side& side, uint32_t control_entry) {
    side.control_table->entry(control_entry).open(++generation);
    return std::make_shared<Inbound>(side.rank, generation, control_entry, generation,
                                     side.tables(), plan);
  }

  std::shared_ptr<Mapping> memory =
      std::make_shared<Mapping>(sealed(kBlocks * kEntryBytes).get(), Access::kWrite);
};

}  // namespace

TEST_CASE("what one rank saves another loads") {
  for (const Setup setup : kSetups) {
    PooledPair pair(setup);
    for (uint64_t id = 1; id <= 5; ++id) {
      pair.near.fill(id);
      pair.save_whole(pair.near, id);
      const auto load = pair.open_load(pair.far, 0);
      pair.far.rank_thread->pool_copier().load(load, scattered_pool_entries(pair.memory));
      pair.await_complete();
      REQUIRE(load->close());
      REQUIRE(pair.equal());
    }
  }
}

TEST_CASE("a load follows the layers that are unpacked, and each damaged record is found") {
  constexpr uint64_t kRecordBytes = sizeof(RecordHeader) + kLayerBytes;
  PooledPair pair({Way::kTcp, false, false});
  pair.near.fill(1);
  pair.save_whole(pair.near, 1);
  const auto staging =
      std::make_shared<Mapping>(sealed(kBlocks * kLayers * kRecordBytes).get(), Access::kWrite);
  std::vector<uint32_t> numbers(kLayers);
  std::iota(numbers.begin(), numbers.end(), 0);
  const StoreObjects store_objects(scattered_pool_entries(pair.memory), numbers, {1, 2},
                                   std::string(kBlocks * sizeof(Key), 'n'), staging);
  store_objects.pack({{0, kBlocks, 0, kLayers, 0}});
  std::memset(pair.memory->data(), 0, pair.memory->size());
  const auto load = pair.open_load(pair.far, 0);
  pair.far.rank_thread->pool_copier().load(load, scattered_pool_entries(pair.memory), 0);
  for (uint32_t layer = 0; layer < kLayers; ++layer) {
    usleep(2'000);
    REQUIRE(!load->complete());
    for (size_t i = 0; i < kBlocks; ++i) {
      const uint64_t at = (layer * kBlocks + i) * kRecordBytes;
      for (const uint64_t wrong : {i * 5, kRecordBytes / 2, kRecordBytes - 1}) {
        staging->data()[at + wrong] ^= std::byte{1};
        REQUIRE(store_objects.unpack({{i, i + 1, layer, layer + 1, at}}) == i);
        staging->data()[at + wrong] ^= std::byte{1};
      }
      REQUIRE(!store_objects.unpack({{i, i + 1, layer, layer + 1, at}}));
    }
    pair.far.rank_thread->pool_copier().supply(*load, layer + 1);
  }
  pair.await_complete();
  REQUIRE(load->close());
  REQUIRE(pair.equal());
}

// The writes after each close() are what ThreadSanitizer would report if a fence leaked.
TEST_CASE("a closed save or load touches neither the pool nor the blocks") {
  std::mt19937 random(7);
  for (const bool staged : {false, true}) {
    PooledPair pair({Way::kTcp, staged, staged});
    for (uint64_t id = 1; id <= 40; ++id) {
      const auto save = pair.save(pair.near, id);
      usleep(random() % 1000);
      save->close();
      pair.near.rank_thread->pool_copier().forget_save(id);
      std::memset(pair.memory->data(), 0, pair.memory->size());
      const auto load = pair.open_load(pair.far, 0);
      pair.far.rank_thread->pool_copier().load(load, scattered_pool_entries(pair.memory));
      usleep(random() % 1000);
      load->close();
      std::memset(pair.memory->data(), 0, pair.memory->size());
      for (const Side* side : {&pair.near, &pair.far}) {
        side->await_device_copier();
        side->fill(id);
      }
      usleep(500);
      REQUIRE(pair.equal());
    }
  }
}

TEST_CASE("a send reads each layer only after the load that fills it") {
  for (const Setup setup : kSetups) {
    PooledPair pair(setup);
    pair.near.fill(1);
    pair.save_whole(pair.near, 1);
    pair.near.fill(2);
    const auto load = pair.open_load(pair.near, 1);
    const auto into = pair.receive(1);
    pair.near.control_table->entry(0).open(++pair.generation);
    const auto out = std::make_shared<Outbound>(pair.near.rank, Traffic::kSend, 0, pair.generation,
                                                pair.near.tables(), kTokens);
    load->precede(out);
    out->start(pair.near.link, 1, setup.near_staged ? 0 : kShare, pair.plan);
    usleep(5'000);
    pair.near.rank_thread->pool_copier().load(load, scattered_pool_entries(pair.memory));
    pair.await_complete();
    REQUIRE(load->close());
    REQUIRE(into->close());
    out->close();
    pair.near.fill(1);
    REQUIRE(pair.equal());
  }
}
