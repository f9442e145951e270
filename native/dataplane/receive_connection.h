// Reads frames from one socket. A frame reaches an engine's blocks only whole and checked.
#pragma once

#include <memory>
#include <vector>

#include "dataplane/link.h"

namespace kvxferd {

class ReceiveConnection : public DataConnection {
 public:
  explicit ReceiveConnection(Joined joined);

 protected:
  Next turn() override;
  Link& link() const { return *link_; }

  // After false from one of these three, the link has been told and the connection is to close.
  bool lose_framing(const std::string& problem);
  bool check(const FrameHeader& header);
  virtual bool open(const FrameHeader& header, const std::byte* body);
  // Delivers the frame that was opened. After false the data connection is woken to go on with it.
  bool deliver();
  bool delivering() const { return stream_ != nullptr; }

  // What a transport may replace, in the order in which a frame meets it.

  // Keeps whatever the payload points to until let_go(). After false the frame counts as stale.
  virtual bool take_hold(const FrameHeader&) { return true; }
  virtual bool payload_is_checked() const { return link_->options.checksums; }
  // Fills in `runs`, and the delivery's source with them. Returns false if the payload is nonsense.
  virtual bool read_payload(const FrameHeader& header, const std::byte* payload,
                            std::vector<Run>& runs, Delivery& delivery);
  virtual void let_go() {}

 private:
  void fail(const std::string& problem) override {
    link_->report(*this, EventKind::kLinkClosed, problem);
  }

  Next take_frames();
  void lend_buffer();
  bool take_plain(const FrameHeader& header, const std::byte* body);
  bool take_compressed(const FrameHeader& header, const std::byte* body);
  uint64_t claimed_bytes() const;
  bool payload_fits_pieces() const;

  const std::shared_ptr<Link> link_;
  std::unique_ptr<Buffer> buffer_;
  std::vector<std::byte> carried_;  // the start of a frame, while it has no buffer
  size_t filled_ = 0;
  size_t taken_ = 0;                     // not 0 only while a frame waits for the ring
  size_t needed_ = sizeof(FrameHeader);  // for the frame that starts there

  int64_t awake_until_ns_ = 0;

  // The frame being delivered.
  std::shared_ptr<Inbound> stream_;
  Delivery delivery_{};
  std::vector<Piece> pieces_;
  std::unique_ptr<Buffer> decoded_;
  std::vector<Run> source_runs_;
  Selection scratch_;
};

}  // namespace kvxferd
