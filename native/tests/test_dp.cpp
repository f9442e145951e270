#include <deque>
#include <thread>

#include "rig.h"

using namespace kvxferd;

namespace {

constexpr uint64_t kSharedStagingBytes = 1 << 20, kWindowBytes = 16 << 10;
constexpr GateRules kGatedSends{
    .gated = {false, false, true}, .window_bytes = kWindowBytes, .deadline_ns = 600'000'000'000};

template <typename Condition>
bool eventually(Condition condition) {
  for (const int64_t deadline = now_ns() + 20'000'000'000; now_ns() < deadline; usleep(100)) {
    if (condition()) return true;
  }
  return false;
}

// Staged ranks of one engine on one node, each with a receiver of its own.
struct Node {
  explicit Node(uint32_t size, GateRules rules = {}, bool across_nodes = false) {
    dp_group = std::make_shared<DpGroup>(false, ring, across_nodes);
    for (uint32_t dp = 0; dp < size; ++dp) {
      Side& side = ranks.emplace_back(Setup{Way::kTcp, true, false}, rules, data_plane).near;
      side.rank_thread->join(dp_group, dp, 2 * kBlockBytes / 16);
      side.rank_thread->use_shared_staging(side.copier->borrow(ring));
    }
  }

  void enter(uint32_t dp, uint32_t layer, Activity activity) {
    ranks[dp].near.progress->publish({1, layer, activity, now_ns()});
  }
  uint64_t sent(uint32_t dp) { return ranks[dp].near.rank_thread->statistics().moved.sent; }
  bool settles(uint32_t dp, uint64_t bytes) {
    eventually([&] { return sent(dp) >= bytes; });
    usleep(20'000);
    return sent(dp) == bytes;
  }
  uint64_t shared_staging_bytes() { return dp_group->shared_staging()->bytes(); }
  uint64_t free_bytes() { return dp_group->shared_staging()->free_slots() * ring->slot_bytes(); }

  std::shared_ptr<DataPlane> data_plane = std::make_shared<DataPlane>(0, 0);
  std::shared_ptr<Ring> ring = std::make_shared<Ring>(
      sealed(Ring::file_bytes(kSharedStagingBytes, Ring::Use::kSharedStaging)).get(),
      kSharedStagingBytes, Ring::Use::kSharedStaging);
  std::shared_ptr<DpGroup> dp_group;
  std::deque<Pair> ranks;
};

// A request that is all written, on a rank that is in a step.
struct WrittenRequest {
  WrittenRequest(Node& node, uint32_t dp) {
    node.enter(dp, 0, Activity::kBusy);
    into = node.ranks[dp].receive(1);
    out = node.ranks[dp].send(1, kTokens);
  }
  ~WrittenRequest() {
    out->close();
    into->close();
  }

  std::shared_ptr<Inbound> into;
  std::shared_ptr<Outbound> out;
};

}  // namespace

TEST_CASE("the shortest goes first and equals go in order") {
  ShortestFirst<char> queue;
  for (const auto& [name, length] : {std::pair{'d', 9}, {'b', 5}, {'a', 1}, {'c', 5}}) {
    queue.push(name, length);
  }
  std::string order;
  while (!queue.empty()) order += queue.pop();
  REQUIRE(order == "abcd");
}

TEST_CASE("every stream gets turns however many are shorter") {
  constexpr uint32_t kStreams = 5, kPeriod = ShortestFirst<int>::kOvertakesMax + 1, kRounds = 100;
  ShortestFirst<uint32_t> queue;
  for (uint32_t stream = 0; stream < kStreams; ++stream) queue.push(stream, stream);
  std::array<uint32_t, kStreams> last{}, count{};
  for (uint32_t turn = 1; turn <= kRounds * kPeriod; ++turn) {
    const uint32_t stream = queue.next();
    REQUIRE(queue.pop() == stream);
    queue.push(stream, stream);
    last[stream] = turn;
    ++count[stream];
    REQUIRE(turn - std::ranges::min(last) <= kStreams * kPeriod);
  }
  REQUIRE(count[0] >= kRounds * (kPeriod - 1));
}

TEST_CASE("what one rank does not need the others share") {
  REQUIRE(fair_share(100, {}) == 100);
  REQUIRE(fair_share(100, {0, 0, 0}) == 100);
  REQUIRE(fair_share(100, {10, 0, 10}) == 80);
  REQUIRE(fair_share(100, {500, 10, 0}) == 45);
  REQUIRE(fair_share(100, {kUnlimited, kUnlimited, kUnlimited}) == 25);
}

TEST_CASE("nodes that divide all ranks' windows alike hand out exactly the total") {
  using Shares = std::vector<uint64_t>;
  REQUIRE(divide_fairly(100, {0}) == Shares{100});
  REQUIRE(divide_fairly(100, {500, 10, 0, 0}) == Shares{90, 10, 0, 0});
  REQUIRE(divide_fairly(100, {500, 10, 60, 0}) == Shares{45, 10, 45, 0});
  REQUIRE(divide_fairly(100, {50, 10, 0, 0}) == Shares{60, 20, 10, 10});
  std::mt19937 random(4);
  for (int trial = 0; trial < 2000; ++trial) {
    const uint64_t total = random() % 1000;
    Shares needs(1 + random() % 8);
    for (uint64_t& need : needs) need = random() % 3 ? random() % 400 : 0;
    const Shares shares = divide_fairly(total, needs);
    REQUIRE(total - std::reduce(shares.begin(), shares.end()) < needs.size());
  }
}

TEST_CASE("fair shares add up to the total or to the needs") {
  std::mt19937 random(3);
  for (int trial = 0; trial < 2000; ++trial) {
    const uint64_t total = random() % 1000;
    std::vector<uint64_t> needs(1 + random() % 8);
    for (uint64_t& need : needs) need = random() % 3 ? random() % 400 : 0;
    uint64_t granted = 0;
    for (size_t rank = 0; rank < needs.size(); ++rank) {
      auto others = needs;
      others.erase(others.begin() + rank);
      const uint64_t share = fair_share(total, others);
      REQUIRE(share >= total / needs.size());
      granted += std::min(share, needs[rank]);
    }
    const uint64_t wanted = std::min(total, std::reduce(needs.begin(), needs.end()));
    REQUIRE(granted <= wanted);
    REQUIRE(granted + needs.size() > wanted);
  }
}

TEST_CASE("a reader never sees half a step") {
  const auto counts_of = [](int32_t step) {
    const size_t ranks = 1 + step % 61;
    return StepCounts{static_cast<uint64_t>(step), std::vector(ranks, step),
                      std::vector(ranks, -step), step};
  };
  const auto dp_metadata = std::make_unique<DpMetadata>();
  uint64_t version = 0;
  REQUIRE(!dp_metadata->read(version));
  std::jthread writer([&](std::stop_token stop) {
    for (int32_t step = 1; !stop.stop_requested(); ++step) dp_metadata->write(counts_of(step));
  });
  for (const int64_t until = now_ns() + 300'000'000; now_ns() < until || version == 0;) {
    const auto found = dp_metadata->read(version);
    if (!found) continue;
    const StepCounts whole = counts_of(found->own_tokens);
    REQUIRE(found->dp_tokens == whole.dp_tokens);
    REQUIRE(found->dp_is_decode == whole.dp_is_decode);
    REQUIRE(found->at_ns == whole.at_ns);
  }
}

TEST_CASE("ranks that share the shared staging and cancel stay exact and give all back") {
  Node node(3);
  std::mt19937 random(5);
  for (uint64_t id = 1; id <= 12; ++id) {
    std::vector<std::pair<std::shared_ptr<Inbound>, std::shared_ptr<Outbound>>> streams;
    for (Pair& rank : node.ranks) rank.near.fill(random());
    for (Pair& rank : node.ranks) streams.push_back({rank.receive(id), nullptr});
    for (uint32_t dp = 0; dp < 3; ++dp) streams[dp].second = node.ranks[dp].send(id, kTokens);
    const uint32_t cancelled = id % 3;
    streams[cancelled].second->close();
    for (uint32_t dp = 0; dp < 3; ++dp) {
      if (dp != cancelled) node.ranks[dp].await_complete();
      const bool complete = streams[dp].first->close();
      streams[dp].second->close();
      node.ranks[dp].near.await_device_copier();
      REQUIRE((dp == cancelled || (complete && node.ranks[dp].equal())));
    }
    REQUIRE(eventually([&] { return node.free_bytes() == kSharedStagingBytes; }));
  }
}

TEST_CASE("the slots of a rank that left come back only when its device copier is through") {
  Node node(2);
  Side& leaver = node.ranks[0].near;
  REQUIRE(leaver.copier->close(20'000'000'000));
  Ring::Queue& queue = leaver.ring->queue(Direction::kToHost);
  REQUIRE(queue.retired.exchange(0) ==
          1);  // from here on, the test plays a device copier that hangs
  node.ranks[0].send(1, kTokens)->close();
  leaver.rank_thread->close();
  REQUIRE(node.free_bytes() == 0);
  REQUIRE(node.shared_staging_bytes() == 0);
  queue.done = queue.posted - 1;
  REQUIRE(node.free_bytes() == 0);
  ++queue.done;
  REQUIRE(node.free_bytes() == kSharedStagingBytes);
  REQUIRE(node.shared_staging_bytes() == kSharedStagingBytes);
}

TEST_CASE("a share that another rank leaves unused is taken up in the same window") {
  Node node(2, kGatedSends);
  const WrittenRequest first(node, 0), second(node, 1);
  node.enter(0, 0, Activity::kAttention);
  REQUIRE(node.settles(0, kWindowBytes));
  second.out->close();
  REQUIRE(node.settles(0, 2 * kWindowBytes));
}

TEST_CASE("open windows of different layers share one total and a hung one counts once") {
  Node node(2, kGatedSends);
  const WrittenRequest ahead(node, 0);
  node.enter(0, 3, Activity::kAttention);
  REQUIRE(node.settles(0, 2 * kWindowBytes));
  const WrittenRequest behind(node, 1);
  node.enter(1, 0, Activity::kAttention);
  REQUIRE(node.settles(1, 0));
  node.enter(1, 1, Activity::kAttention);
  REQUIRE(node.settles(1, kWindowBytes));
}

TEST_CASE("a rank takes the windows that the counts say other nodes will leave unused") {
  for (const auto& [across_nodes, tokens, quarters] :
       {std::tuple{true, std::vector{4096, 0, 0, 0}, 13},
        {true, {4096, 0, 4096, 0}, 7},
        {true, {0, 4096, 0, 0}, 1},
        {true, {}, 4},
        {false, {4096, 0, 0, 0}, 4}}) {
    Node node(1, kGatedSends, across_nodes);
    const WrittenRequest request(node, 0);
    node.ranks[0].near.progress->dp_metadata().write({4096, tokens, {}, now_ns()});
    node.enter(0, 0, Activity::kAttention);
    REQUIRE(node.settles(0, quarters * kWindowBytes / 4));
  }
}
