// ShortestFirst a link's ready streams into frames on one socket.
//
// KV is copied into a buffer of the data connection's and goes out only if the engine still owned
// the blocks after that copy. So no socket ever refers to an engine's pages, and a fence never
// waits for a peer.
#pragma once

#include <memory>
#include <span>

#include "dataplane/link.h"
#include "dataplane/outbound.h"

namespace kvxferd {

class SendConnection : public DataConnection {
 public:
  SendConnection(std::shared_ptr<Worker> worker, Fd socket, std::shared_ptr<Link> link,
                 uint32_t further_epoll_events = 0);

 protected:
  Next turn() override;
  bool sending() const { return !unsent_.empty(); }

  // As large as a Buffer, for one frame. After null, something must wake the data connection.
  virtual std::byte* take_room();
  virtual void give_back_room(bool sent);
  virtual std::span<const std::byte> on_the_wire(std::span<const std::byte> frame) { return frame; }

 private:
  void fail(const std::string& problem) override {
    link_->report(*this, EventKind::kLinkClosed, problem);
  }

  void book();
  std::shared_ptr<Outbound> claim();
  void build(Outbound& stream, std::byte* room);
  void trace();

  const std::shared_ptr<Link> link_;
  Draft draft_;
  uint64_t attached_ = 0;  // whose frame it is, and since when
  int64_t claimed_ns_ = 0;
  int64_t busy_since_ns_ = 0;  // 0 while it is idle
  uint64_t booked_bytes_ = 0;  // of the rate limit, for a frame that is not yet chosen
  std::unique_ptr<Buffer> buffer_;
  std::span<const std::byte> unsent_;
};

}  // namespace kvxferd
