// Turns a link's ready streams into frames on one socket.
//
// KV is copied into a buffer of the lane's and goes out only if the engine still owned the blocks
// after that copy. So no socket ever refers to an engine's pages, and a fence never waits for a
// peer.
#pragma once

#include <memory>
#include <span>

#include "transfer/link.h"
#include "transfer/outbound.h"

namespace kvxferd {

class SendLane final : public Lane {
 public:
  SendLane(std::shared_ptr<Worker> worker, Fd socket, std::shared_ptr<Link> link);

 private:
  Next turn() override;
  void fail(const std::string& problem) override {
    link_->report(*this, EventKind::kLinkClosed, problem);
  }

  void book();
  std::shared_ptr<Outbound> claim();
  void build(Outbound& stream);
  void trace();

  const std::shared_ptr<Link> link_;
  Draft draft_;
  uint64_t resident_ = 0;  // whose frame it is, and since when
  int64_t claimed_ns_ = 0;
  int64_t busy_since_ns_ = 0;  // 0 while it is idle
  uint64_t booked_bytes_ = 0;  // of the rate limit, for a frame that is not yet chosen
  std::unique_ptr<Buffer> buffer_;
  std::span<const std::byte> unsent_;
};

}  // namespace kvxferd
