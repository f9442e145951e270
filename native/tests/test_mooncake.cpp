// Mooncake links, with the test in the reader's place.
#include <poll.h>

#include <set>

#include "rig.h"
#include "transports/mooncake/transport.h"

using namespace kvxferd;

namespace {

constexpr size_t kSlots = 16;

std::pair<Fd, Fd> socket_pair(int type) {
  int ends[2];
  REQUIRE(socketpair(AF_UNIX, type, 0, ends) == 0);
  return {Fd(ends[0], "socketpair"), Fd(ends[1], "socketpair")};
}

struct MooncakePair : Pair {
  explicit MooncakePair(bool staged = false) : Pair({Way::kTcp, staged, staged}) {
    outbox->served_by("near", 0);
    new_reader();
    new_link();
  }

  void new_reader() {
    auto [ours, theirs] = socket_pair(SOCK_SEQPACKET);
    inbox->use_reader(far.workers, theirs.get());
    requests.emplace(std::move(ours));
  }
  void new_link() { relink(std::make_shared<MooncakeTransport>(outbox, inbox), 2); }

  std::optional<ReadRequest> next_request(int milliseconds = 20'000) const {
    pollfd wanted{requests->get(), POLLIN, 0};
    ReadRequest request;
    if (poll(&wanted, 1, milliseconds) != 1) return std::nullopt;
    REQUIRE(read(requests->get(), &request, sizeof request) == sizeof request);
    return request;
  }
  void answer(const ReadRequest& request, ReadAnswer::Outcome outcome) const {
    const ReadAnswer answer{request.slot, outcome};
    REQUIRE(write(requests->get(), &answer, sizeof answer) == sizeof answer);
  }
  // Serves requests until the transfer is complete, and returns the slots that they named.
  std::set<uint32_t> move(uint64_t id) {
    near.fill(id);
    const auto into = receive(id);
    const auto out = send(id, kTokens);
    std::set<uint32_t> used;
    while (!far.control_table->entry(0).complete()) {
      if (const auto request = next_request(1)) {
        // Through the kernel, as in a real reader: a late read may race with the slot's next use.
        std::vector<std::byte> frame(request->bytes);
        REQUIRE(pread(outbox_fd.get(), frame.data(), request->bytes, request->place.address) ==
                request->bytes);
        REQUIRE(pwrite(inbox_fd.get(), frame.data(), request->bytes,
                       request->slot * FrameSlots::kBytesEach) == request->bytes);
        answer(*request, ReadAnswer::kRead);
        used.insert(request->slot);
      }
    }
    REQUIRE(into->close());
    REQUIRE(equal());
    out->close();
    return used;
  }
  // Begins a transfer and gives it up, with its link. Returns the requests that are left open.
  std::vector<ReadRequest> abandon(uint64_t id) {
    const auto into = receive(id);
    const auto out = send(id, kTokens);
    std::vector<ReadRequest> open{next_request().value()};
    into->close();
    out->close();
    new_link();
    while (const auto request = next_request(200)) open.push_back(*request);
    return open;
  }

  const Fd inbox_fd = sealed(kSlots * FrameSlots::kBytesEach);
  const Fd outbox_fd = sealed(kSlots * FrameSlots::kBytesEach);
  const std::shared_ptr<Outbox> outbox =
      std::make_shared<Outbox>(std::make_shared<Mapping>(outbox_fd.get(), Access::kWrite));
  const std::shared_ptr<Inbox> inbox =
      std::make_shared<Inbox>(std::make_shared<Mapping>(inbox_fd.get(), Access::kWrite));
  std::optional<Fd> requests;
};

}  // namespace

TEST_CASE("a mooncake link moves every byte through few slots") {
  for (const bool staged : {false, true}) {
    MooncakePair pair(staged);
    for (uint64_t id = 1; id <= 10; ++id) REQUIRE(pair.move(id).size() <= 2 * kUnreadFramesMax);
    REQUIRE(!pair.inbox->review(0));
  }
}

TEST_CASE("a slot that may still be written is not used until its reader has ended") {
  MooncakePair pair;
  const auto open = pair.abandon(1);
  pair.answer(open.front(), ReadAnswer::kFailed);
  for (uint64_t id = 2; id <= 5; ++id) {
    const auto used = pair.move(id);
    for (const ReadRequest& request : open) REQUIRE(!used.contains(request.slot));
  }
  for (const ReadRequest& request : pair.abandon(6)) pair.answer(request, ReadAnswer::kFailed);
  for (uint64_t id = 7; !pair.inbox->review(0); ++id) pair.abandon(id);
  pair.new_reader();
  REQUIRE(!pair.inbox->review(0));
  pair.move(100);
}

TEST_CASE("a receiver that reads nothing loses its data connections and their slots") {
  MooncakePair pair;
  const auto into = pair.receive(1);
  const auto out = pair.send(1, kTokens);
  REQUIRE(pair.next_request());
  pair.outbox->review(INT64_MAX);
  REQUIRE(!pair.near.link->has_failed());
  while (!pair.near.link->has_failed()) {
    pair.outbox->review(0);
    usleep(100);
  }
  into->close();
  out->close();
  pair.near.link->drop_data_connections();
  for (size_t taken = 0; taken < kSlots; usleep(100)) taken += !!pair.outbox->take(nullptr, false);
}
