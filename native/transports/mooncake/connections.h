// The two ends of a Mooncake link's data connection. Notes go one way, and a byte for each comes
// back.
#pragma once

#include <deque>

#include "dataplane/receive_connection.h"
#include "dataplane/send_connection.h"
#include "transports/mooncake/inbox.h"
#include "transports/mooncake/outbox.h"

namespace kvxferd {

// Builds frames in the outbox, and keeps each there until the receiver has read it.
class NotingConnection final : public SendConnection {
 public:
  NotingConnection(std::shared_ptr<Worker> worker, Fd socket, std::shared_ptr<Link> link,
                   std::shared_ptr<Outbox> outbox);
  ~NotingConnection() override;

 private:
  Next turn() override;
  std::byte* take_room() override;
  void give_back_room(bool sent) override;
  std::span<const std::byte> on_the_wire(std::span<const std::byte> frame) override;

  const std::shared_ptr<Outbox> outbox_;
  std::deque<uint32_t> slots_;
  Note note_{};
};

// Has the noted frames read into the inbox, and delivers them from there.
class ReadingConnection final : public ReceiveConnection {
 public:
  ReadingConnection(std::shared_ptr<Worker> worker, Fd socket, std::shared_ptr<Link> link,
                    std::shared_ptr<Inbox> inbox);
  ~ReadingConnection() override;

 private:
  Next turn() override;
  bool take_notes();

  const std::shared_ptr<Inbox> inbox_;
  Note coming_{};
  size_t coming_bytes_ = 0;
  std::deque<Note> notes_;
  std::deque<uint32_t> slots_;  // for the first of them
};

}  // namespace kvxferd
