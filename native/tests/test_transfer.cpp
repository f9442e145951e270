// Transfers on real sockets, queues and threads, so that the sanitizers see every access.
#include <poll.h>
#include <sys/msg.h>

#include "rig.h"
#include "signals/readers.h"
#include "signals/signaller.h"

using namespace kvxferd;

namespace {

struct Queue {
  ~Queue() { msgctl(id, IPC_RMID, nullptr); }
  const int id = msgget(IPC_PRIVATE, 0600);
};

}  // namespace

TEST_CASE("signals from the queue carry each layer across") {
  for (const Setup setup : kSetups) {
    Pair pair(setup);
    const Queue queue;
    const auto steps = std::make_shared<Steps>(pair.near.data_plane);
    QueueReader reader(steps, pair.near.control_table, queue.id, 0);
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
      REQUIRE(signaller.finish());
      REQUIRE(into->close());
      REQUIRE(pair.equal());
      out->close();
    }
    REQUIRE(pair.far.data_plane->events.take().size() == 20);
    REQUIRE(pair.near.data_plane->stats.signals_read == 20 * kLayers);
  }
}

TEST_CASE("each completion wakes python but not with the engine") {
  Pair pair(kSetups[0]);
  DataPlane& data_plane = *pair.far.data_plane;
  Steps steps(pair.near.data_plane);
  pollfd alarm{data_plane.events.descriptors().second, POLLIN, 0},
      bell{data_plane.events.descriptors().first, POLLIN, 0};
  for (uint64_t id = 1; id <= 3; ++id) {
    const auto into = pair.receive(id);
    const auto out = pair.send(id, 0);
    steps.declare(id, kLayers, {{out, kTokens}}, 0, {});
    steps.end(id);
    REQUIRE(poll(&alarm, 1, 20'000) == 1);
    REQUIRE(poll(&bell, 1, 0) == 0);
    REQUIRE(data_plane.events.take().size() == 1);
    REQUIRE(poll(&alarm, 1, 0) == 0);
    REQUIRE(into->close());
    out->close();
  }
}

// The writes after each close() are what ThreadSanitizer would report if a fence leaked.
TEST_CASE("after a fence no thread touches the blocks") {
  std::mt19937 random(5);
  for (const Setup setup : kSetups) {
    Pair pair(setup);
    for (uint64_t id = 1; id <= 40; ++id) {
      const auto into = pair.receive(id);
      const auto out = pair.send(id, kTokens);
      usleep(random() % 2000);
      into->close();
      pair.far.await_device_copier();
      pair.far.fill(id);
      out->close();
      pair.near.await_device_copier();
      pair.near.fill(id);
      usleep(500);
      REQUIRE(pair.equal());
    }
  }
}

TEST_CASE("a later attempt replaces an earlier one that is still on its way") {
  std::mt19937 random(6);
  for (const Setup setup : kSetups) {
    Pair pair(setup);
    for (uint64_t id = 1; id <= 20; ++id) {
      const auto into = pair.receive(id);
      const auto first = pair.send(id, kTokens - 16);  // never whole
      usleep(random() % 2000);
      first->close();
      pair.near.await_device_copier();
      pair.near.fill(id);
      const auto second = pair.send(id, kTokens);
      pair.await_complete();
      REQUIRE(into->close());
      REQUIRE(pair.equal());
      second->close();
    }
  }
}

// Each half of every block travels as a part of its own, as the heads of two ranks do.
TEST_CASE("branches fill the parts of one receive") {
  for (const Setup setup : kSetups) {
    Pair pair(setup);
    for (uint64_t id = 10; id <= 100; id += 10) {
      pair.near.fill(id);
      const auto into = pair.receive(id);
      pair.near.control_table->entry(0).open(++pair.generation);
      const auto out = std::make_shared<Outbound>(pair.near.rank, Traffic::kSend, 0,
                                                  pair.generation, pair.near.tables(), 0);
      for (uint32_t part = 0; part < 4; ++part) {
        const Span span{0, kBlocks, part % 2 * 256, 256, 4, 512, 4, 2048};
        const Plan plan = plan_of(span, part / 2 * 3, part / 2 ? 1 : 3);
        REQUIRE(into->add_part(pair.far.link, id + 1 + part, plan));
        (part ? out->branch() : out)
            ->start(pair.near.link, id + 1 + part, setup.near_staged ? 0 : kShare, plan);
      }
      Steps steps(pair.near.data_plane);
      steps.declare(1, kLayers, {{out, kTokens}}, 0, {});
      steps.end(1);
      pair.await_complete();
      REQUIRE(into->close());
      REQUIRE(pair.equal());
      out->close();
    }
  }
}

TEST_CASE("a lease that the client revoked stops both sides") {
  for (const bool sender : {true, false}) {
    Pair pair(kSetups[0]);
    pair.near.fill(1);
    const auto into = pair.receive(1);
    const auto out = pair.send(1, 0);
    REQUIRE((sender ? pair.near : pair.far).control_table->entry(0).revoke());
    Steps steps(pair.near.data_plane);
    steps.declare(1, kLayers, {{out, kTokens}}, 0, {});
    steps.end(1);
    usleep(100'000);
    REQUIRE(!into->close());
    REQUIRE(pair.far.data_plane->stats.received_bytes["test"] == 0);
    out->close();
  }
}

TEST_CASE("a closed data connection is reported once") {
  Pair pair(kSetups[0]);
  pair.near.link->close();
  pollfd bell{pair.far.data_plane->events.descriptors().first, POLLIN, 0};
  REQUIRE(poll(&bell, 1, 20'000) == 1);
  usleep(50'000);
  const auto events = pair.far.data_plane->events.take();
  REQUIRE(events.size() == 1);
  REQUIRE(events[0].kind == EventKind::kLinkClosed);
}

TEST_CASE("the guard keeps a blocking sender going until a reader is back") {
  Side side(1);
  const Queue queue;
  QueueGuard guard(side.control_table, queue.id);
  LayerMessage message{};
  message.type = 1;
  const auto send = [&] { REQUIRE(msgsnd(queue.id, &message, 6152, 0) == 0); };
  for (int i = 0; i < 50; ++i) send();
  QueueReader reader(std::make_shared<Steps>(side.data_plane), side.control_table, queue.id, 1);
  while (side.data_plane->stats.signals_read < 100) send();
}

TEST_CASE("the counter reader follows only its own pass") {
  Side side(1);
  const Fd step = sealed(4), layer = sealed(4);
  const auto store = [](const Fd& fd, int32_t value) {
    REQUIRE(pwrite(fd.get(), &value, 4, 0) == 4);
  };
  CounterReader reader(std::make_shared<Steps>(side.data_plane), step.get(), layer.get());
  store(layer, 3);
  reader.follow(1, 1, 0);
  usleep(20'000);
  REQUIRE(side.data_plane->stats.signals_read == 0);
  store(step, 1);
  while (side.data_plane->stats.signals_read == 0) usleep(100);
}

TEST_CASE("memory that could shrink and plans that leave their blocks are refused") {
  using Refused = std::invalid_argument;
  Side side(1);
  const Fd unsealed(memfd_create("test", 0), "memfd_create");
  REQUIRE_THROWS_AS(Mapping(unsealed.get(), Access::kRead), Refused);
  REQUIRE_THROWS_AS(plan_of({0, 1, 1, kBlockBytes, 1, 0}).check(*side.cache), Refused);
  REQUIRE_THROWS_AS(side.cache->check({{kBlocks}}), Refused);
  REQUIRE_THROWS_AS(
      KvCache(side.cache_fd.get(), side.control_table, {9 * kBlocks}, {{{0, kBlockBytes}}}),
      Refused);
}
