// A data connection carries a descriptor for each frame, and one byte back when that has been read.
// Mooncake moves the frames, from the sender's outbox to the receiver's inbox.
#pragma once

#include "dataplane/transport.h"
#include "transports/mooncake/inbox.h"
#include "transports/mooncake/outbox.h"

namespace kvxferd {

class MooncakeTransport final : public Transport {
 public:
  MooncakeTransport(std::shared_ptr<Outbox> outbox, std::shared_ptr<Inbox> inbox)
      : outbox_(std::move(outbox)), inbox_(std::move(inbox)) {}

  std::shared_ptr<DataConnection> open_sending(Joined joined) override;
  // Throws unless the link has checksums.
  std::shared_ptr<DataConnection> open_receiving(Joined joined) override;

 private:
  const std::shared_ptr<Outbox> outbox_;
  const std::shared_ptr<Inbox> inbox_;
};

}  // namespace kvxferd
