// Both daemons' native halves in one process, on real sockets, queues and threads, so that the
// sanitizers see every access.
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <numeric>
#include <random>

#include "check.h"
#include "signals/client.h"
#include "signals/readers.h"
#include "transfer/inbound.h"

using namespace kvxferd;

namespace {

constexpr uint32_t kLayers = 4, kBlocks = 48, kBlockBytes = 8192, kTokens = 16 * kBlocks;
constexpr uint64_t kPlaneBytes = kBlocks * kBlockBytes, kShare = 1;

Fd sealed(size_t bytes) {
  Fd fd(memfd_create("test", MFD_ALLOW_SEALING), "memfd_create");
  CHECK(ftruncate(fd.get(), bytes) == 0 && fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK) == 0);
  return fd;
}

struct Side {
  explicit Side(unsigned seed) : table(kBlocks) {
    std::vector<std::vector<Site>> sites;
    for (uint64_t layer = 0; layer < kLayers; ++layer) {
      sites.push_back(
          {{2 * layer * kPlaneBytes, kBlockBytes}, {(2 * layer + 1) * kPlaneBytes, kBlockBytes}});
    }
    pool = std::make_shared<Pool>(pool_fd.get(), board, kBlocks, sites);
    std::iota(table.begin(), table.end(), 0);
    std::ranges::shuffle(table, std::mt19937(seed));
  }

  std::byte* block(uint32_t plane, uint32_t index) const {
    return pool->mapping().data() + plane * kPlaneBytes + table[index] * kBlockBytes;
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

  std::shared_ptr<Hub> hub = std::make_shared<Hub>(0);
  Fd pool_fd = sealed(2 * kLayers * kPlaneBytes), board_fd = sealed(Board::kBytes);
  std::shared_ptr<Board> board = std::make_shared<Board>(board_fd.get(), Access::kWrite);
  std::shared_ptr<Pool> pool;
  BlockTable table;
  std::shared_ptr<Link> link;
  Workers workers{2};
};

struct Pair {
  explicit Pair(Carriage carriage) {
    for (Side* side : {&near, &far}) side->link = std::make_shared<Link>(side->hub, 1, carriage);
    far.link->add_share(kShare, std::make_shared<Share>(near.pool_fd.get(), near.board_fd.get()));
    for (int lane = 0; lane < 3; ++lane) {
      int ends[2];
      CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
      near.link->add_send_lane(near.workers, Fd(ends[0], "socketpair").get());
      far.link->add_receive_lane(far.workers, Fd(ends[1], "socketpair").get());
    }
  }
  ~Pair() {
    near.link->close();
    far.link->close();
  }

  std::shared_ptr<Inbound> receive(uint64_t id) {
    far.board->cell(0).open(id);
    auto stream = std::make_shared<Inbound>(far.hub, id, far.pool, 0, id, far.table, plan);
    stream->listen(far.link);
    return stream;
  }
  std::shared_ptr<Outbound> send(uint64_t id, uint32_t written) {
    near.board->cell(0).open(++ticket);
    auto stream = std::make_shared<Outbound>(near.hub, near.pool, 0, ticket, near.table, written);
    stream->start(near.link, id, kShare, plan);
    return stream;
  }
  void await_complete() {
    const Cell& cell = far.board->cell(0);
    for (uint32_t seen = cell.changes(false); !cell.complete(); seen = cell.changes(false)) {
      futex_wait(cell.changes(false), seen, 1'000'000'000);
    }
  }
  bool equal() const {
    for (uint32_t plane = 0; plane < 2 * kLayers; ++plane) {
      for (uint32_t i = 0; i < kBlocks; ++i) {
        if (std::memcmp(near.block(plane, i), far.block(plane, i), kBlockBytes) != 0) return false;
      }
    }
    return true;
  }

  Side near{1}, far{2};
  const std::vector<Span> spans = {{0, kBlocks, 0, kBlockBytes, 1, 0}};
  const Plan plan{kTokens, 16, {spans, spans}};
  uint64_t ticket = 0;
};

constexpr Carriage kCarriages[] = {Carriage::kChecked, Carriage::kUnchecked, Carriage::kReference};

struct Queue {
  ~Queue() { msgctl(id, IPC_RMID, nullptr); }
  const int id = msgget(IPC_PRIVATE, 0600);
};

}  // namespace

TEST(signals_from_the_queue_carry_each_layer_across) {
  for (const Carriage carriage : kCarriages) {
    Pair pair(carriage);
    const Queue queue;
    const auto steps = std::make_shared<Steps>(pair.near.hub);
    QueueReader reader(steps, pair.near.board, queue.id, 0);
    for (uint64_t id = 1; id <= 20; ++id) {
      pair.near.fill(id);
      const auto into = pair.receive(id);
      const auto out = pair.send(id, 0);
      Signaller signaller(queue.id, id, kLayers, {{0, 0, kTokens}});
      for (uint32_t layer = 0; layer < kLayers; ++layer) {
        if (layer == id % kLayers) steps->declare(id, kLayers, {{out, kTokens}}, 0, {});
        signaller.signal(layer);
      }
      pair.await_complete();
      CHECK(signaller.finish() && into->close() && pair.equal());
      out->close();
    }
    CHECK(pair.far.hub->take_events().size() == 20);
    CHECK(pair.near.hub->read_stats().signals_read == 20 * kLayers);
  }
}

// The writes after each close() are what ThreadSanitizer would report if a fence leaked.
TEST(after_a_fence_no_thread_touches_the_blocks) {
  std::mt19937 random(5);
  for (const Carriage carriage : kCarriages) {
    Pair pair(carriage);
    for (uint64_t id = 1; id <= 40; ++id) {
      const auto into = pair.receive(id);
      const auto out = pair.send(id, kTokens);
      usleep(random() % 2000);
      into->close();
      pair.far.fill(id);
      out->close();
      pair.near.fill(id);
      usleep(500);
      CHECK(pair.equal());
    }
  }
}

TEST(a_later_attempt_replaces_an_earlier_one_that_is_still_on_its_way) {
  std::mt19937 random(6);
  for (const Carriage carriage : kCarriages) {
    Pair pair(carriage);
    for (uint64_t id = 1; id <= 20; ++id) {
      const auto into = pair.receive(id);
      const auto first = pair.send(id, kTokens - 16);  // never whole
      usleep(random() % 2000);
      first->close();
      pair.near.fill(id);
      const auto second = pair.send(id, kTokens);
      pair.await_complete();
      CHECK(into->close() && pair.equal());
      second->close();
    }
  }
}

TEST(a_lease_that_the_client_revoked_stops_both_sides) {
  for (const bool sender : {true, false}) {
    Pair pair(Carriage::kChecked);
    pair.near.fill(1);
    const auto into = pair.receive(1);
    const auto out = pair.send(1, 0);
    CHECK((sender ? pair.near : pair.far).board->cell(0).revoke());
    Steps steps(pair.near.hub);
    steps.declare(1, kLayers, {{out, kTokens}}, 0, {});
    steps.end(1);
    usleep(100'000);
    CHECK(!into->close() && pair.far.hub->read_stats().received_bytes[0] == 0);
    out->close();
  }
}

TEST(a_closed_lane_is_reported_once) {
  Pair pair(Carriage::kChecked);
  pair.near.link->close();
  pollfd bell{pair.far.hub->bell.fd(), POLLIN, 0};
  CHECK(poll(&bell, 1, 20'000) == 1);
  usleep(50'000);
  const auto events = pair.far.hub->take_events();
  CHECK(events.size() == 1 && events[0].kind == EventKind::kLinkClosed);
}

TEST(the_guard_keeps_a_blocking_sender_going_until_a_reader_is_back) {
  Side side(1);
  const Queue queue;
  QueueGuard guard(side.board, queue.id);
  LayerMessage message{};
  message.type = 1;
  const auto send = [&] { CHECK(msgsnd(queue.id, &message, 6152, 0) == 0); };
  for (int i = 0; i < 50; ++i) send();
  QueueReader reader(std::make_shared<Steps>(side.hub), side.board, queue.id, 1);
  while (side.hub->read_stats().signals_read < 100) send();
}

TEST(the_counter_reader_follows_only_its_own_pass) {
  Side side(1);
  const Fd step = sealed(4), layer = sealed(4);
  const auto store = [](const Fd& fd, int32_t value) {
    CHECK(pwrite(fd.get(), &value, 4, 0) == 4);
  };
  CounterReader reader(std::make_shared<Steps>(side.hub), step.get(), layer.get());
  store(layer, 3);
  reader.follow(1, 1, 0);
  usleep(20'000);
  CHECK(side.hub->read_stats().signals_read == 0);
  store(step, 1);
  while (side.hub->read_stats().signals_read == 0) usleep(100);
}

TEST(memory_that_could_shrink_and_plans_that_leave_their_blocks_are_refused) {
  const auto refused = [](auto attempt) {
    try {
      attempt();
    } catch (const std::invalid_argument&) {
      return true;
    }
    return false;
  };
  Side side(1);
  const std::vector<Span> wide = {{0, 1, 1, kBlockBytes, 1, 0}};
  CHECK(refused([] { Mapping(Fd(memfd_create("test", 0), "memfd_create").get(), Access::kRead); }));
  CHECK(refused([&] { Plan(1, 16, {wide, wide}).check(*side.pool); }));
  CHECK(refused([&] { side.pool->check({kBlocks}); }));
  CHECK(refused([&] { Pool(side.pool_fd.get(), side.board, 9 * kBlocks, {{{0, kBlockBytes}}}); }));
}
