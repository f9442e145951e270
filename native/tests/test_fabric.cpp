// Mooncake links, with the test in the reader's place.
#include <poll.h>

#include <set>

#include "rig.h"
#include "transports/mooncake/connections.h"

using namespace kvxferd;

namespace {

constexpr size_t kSlots = 16;

std::pair<Fd, Fd> socket_pair(int type) {
  int ends[2];
  CHECK(socketpair(AF_UNIX, type, 0, ends) == 0);
  return {Fd(ends[0], "socketpair"), Fd(ends[1], "socketpair")};
}

struct FabricPair : Pair {
  explicit FabricPair(bool staged = false) : Pair({Carriage::kChecked, staged, staged}) {
    outbox->served_by("near", 0);
    new_reader();
    new_link();
  }

  void new_reader() {
    auto [ours, theirs] = socket_pair(SOCK_SEQPACKET);
    inbox->use_reader(far.workers, theirs.get());
    orders.emplace(std::move(ours));
  }
  void new_link() {
    for (Side* side : {&near, &far}) {
      side->link->close();
      side->link = std::make_shared<Link>(side->data_plane, 1, Carriage::kChecked);
      side->link->use_fabric(outbox, inbox);
    }
    for (int data_connection = 0; data_connection < 2; ++data_connection) {
      const auto [sending, receiving] = socket_pair(SOCK_STREAM);
      near.link->add_send_connection(near.workers, sending.get());
      far.link->add_receive_connection(far.workers, receiving.get());
    }
  }

  std::optional<ReadOrder> next_order(int milliseconds = 20'000) const {
    pollfd wanted{orders->get(), POLLIN, 0};
    ReadOrder order;
    if (poll(&wanted, 1, milliseconds) != 1) return std::nullopt;
    CHECK(read(orders->get(), &order, sizeof order) == sizeof order);
    return order;
  }
  void answer(const ReadOrder& order, ReadAnswer::Outcome outcome) const {
    const ReadAnswer answer{order.slot, outcome};
    CHECK(write(orders->get(), &answer, sizeof answer) == sizeof answer);
  }
  // Serves orders until the transfer is complete, and returns the slots that they named.
  std::set<uint32_t> move(uint64_t id) {
    near.fill(id);
    const auto into = receive(id);
    const auto out = send(id, kTokens);
    std::set<uint32_t> used;
    while (!far.control_table->entry(0).complete()) {
      if (const auto order = next_order(1)) {
        // Through the kernel, as in a real reader: a late read may race with the slot's next use.
        std::vector<std::byte> frame(order->bytes);
        CHECK(pread(outbox_fd.get(), frame.data(), order->bytes, order->place.address) ==
              order->bytes);
        CHECK(pwrite(inbox_fd.get(), frame.data(), order->bytes,
                     order->slot * FrameSlots::kBytesEach) == order->bytes);
        answer(*order, ReadAnswer::kRead);
        used.insert(order->slot);
      }
    }
    CHECK(into->close() && equal());
    out->close();
    return used;
  }
  // Begins a transfer and gives it up, with its link. Returns the orders that are left open.
  std::vector<ReadOrder> abandon(uint64_t id) {
    const auto into = receive(id);
    const auto out = send(id, kTokens);
    std::vector<ReadOrder> open{next_order().value()};
    into->close();
    out->close();
    new_link();
    while (const auto order = next_order(200)) open.push_back(*order);
    return open;
  }

  const Fd inbox_fd = sealed(kSlots * FrameSlots::kBytesEach);
  const Fd outbox_fd = sealed(kSlots * FrameSlots::kBytesEach);
  const std::shared_ptr<Outbox> outbox =
      std::make_shared<Outbox>(std::make_shared<Mapping>(outbox_fd.get(), Access::kWrite));
  const std::shared_ptr<Inbox> inbox =
      std::make_shared<Inbox>(std::make_shared<Mapping>(inbox_fd.get(), Access::kWrite));
  std::optional<Fd> orders;
};

}  // namespace

TEST(a_mooncake_link_moves_every_byte_through_few_slots) {
  for (const bool staged : {false, true}) {
    FabricPair pair(staged);
    for (uint64_t id = 1; id <= 10; ++id) CHECK(pair.move(id).size() <= 2 * kNotedFramesMax);
    CHECK(!pair.inbox->review(0));
  }
}

TEST(a_slot_that_may_still_be_written_is_not_used_until_its_reader_has_ended) {
  FabricPair pair;
  const auto open = pair.abandon(1);
  pair.answer(open.front(), ReadAnswer::kFailed);
  for (uint64_t id = 2; id <= 5; ++id) {
    const auto used = pair.move(id);
    for (const ReadOrder& order : open) CHECK(!used.contains(order.slot));
  }
  for (const ReadOrder& order : pair.abandon(6)) pair.answer(order, ReadAnswer::kFailed);
  for (uint64_t id = 7; !pair.inbox->review(0); ++id) pair.abandon(id);
  pair.new_reader();
  CHECK(!pair.inbox->review(0));
  pair.move(100);
}

TEST(a_receiver_that_reads_nothing_loses_its_data_connections_and_their_slots) {
  FabricPair pair;
  const auto into = pair.receive(1);
  const auto out = pair.send(1, kTokens);
  CHECK(pair.next_order());
  pair.outbox->review(INT64_MAX);
  CHECK(!pair.near.link->data_connection_has_failed());
  while (!pair.near.link->data_connection_has_failed()) {
    pair.outbox->review(0);
    usleep(100);
  }
  into->close();
  out->close();
  pair.near.link->drop_data_connections();
  for (size_t taken = 0; taken < kSlots; usleep(100)) taken += !!pair.outbox->take(nullptr, false);
}
