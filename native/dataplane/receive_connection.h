// Reads frames from one socket. A frame reaches an engine's blocks only whole and checked.
#pragma once

#include <memory>
#include <vector>

#include "dataplane/link.h"

namespace kvxferd {

class ReceiveConnection : public DataConnection {
 public:
  ReceiveConnection(std::shared_ptr<Worker> worker, Fd socket, std::shared_ptr<Link> link);

 protected:
  // After false from one of these three, the link has been told and the data connection is to
  // close.
  bool lose_framing(const std::string& problem);
  bool check(const FrameHeader& header);
  bool open(const FrameHeader& header, const std::byte* body);
  // Delivers the frame that was opened. After false the data connection is woken to go on with it.
  bool deliver();
  bool delivering() const { return stream_ != nullptr; }

 private:
  Next turn() override;
  void fail(const std::string& problem) override {
    link_->report(*this, EventKind::kLinkClosed, problem);
  }

  Next take_frames();
  void lend_buffer();
  bool find_source(const FrameHeader& header, const std::byte* payload);

  const std::shared_ptr<Link> link_;
  std::unique_ptr<Buffer> buffer_;
  std::vector<std::byte> carried_;  // the start of a frame, while it has no buffer
  size_t filled_ = 0;
  size_t taken_ = 0;                     // not 0 only while a frame waits for the ring
  size_t needed_ = sizeof(FrameHeader);  // for the frame that starts there

  // The frame being delivered.
  std::shared_ptr<Inbound> stream_;
  std::shared_ptr<Share> share_;
  Delivery delivery_{};
  std::vector<Piece> pieces_;
  std::vector<Run> source_runs_;
  Selection scratch_;
};

}  // namespace kvxferd
