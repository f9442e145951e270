// Turns a link's ready streams into frames on one socket.
//
// KV is copied into a buffer from the worker, and goes out only if the engine still owned
// the blocks after that copy. So no socket ever refers to an engine's pages, and a fence never
// waits for a peer. That rules out vmsplice, whose pages stay in use until the peer has read them.
#pragma once

#include <memory>
#include <span>

#include "dataplane/link.h"

namespace kvxferd {

class SendConnection : public DataConnection {
 public:
  // A frame stands for no more KV than that.
  explicit SendConnection(Joined joined, uint32_t kv_bytes_max = kPayloadBytesMax,
                          uint32_t further_epoll_events = 0);

 protected:
  Next turn() override;
  bool sending() const { return !unsent_.empty(); }

  // What a transport may replace, in the order in which a frame meets it.

  // As large as a Buffer, for one frame. After null, something must wake the connection.
  virtual std::byte* take_room();
  // Copies the KV. Sets the header's payload_bytes, and continues its body_crc.
  virtual void write_payload(Draft& draft, std::byte* payload);
  virtual Counter& counter_for(const Draft&) { return link_->sent_bytes; }
  // What to send for this frame.
  virtual std::span<const std::byte> on_the_wire(std::span<const std::byte> frame) { return frame; }
  virtual void give_back_room(bool sent);
  // Whether small frames may share a room and a system call. Not if on_the_wire() is replaced.
  virtual bool coalesces() const { return false; }

 private:
  void fail(const std::string& problem) override {
    link_->report(*this, EventKind::kLinkClosed, problem);
  }

  bool sends() const override { return true; }
  bool has_little_to_send() const override;

  void reserve();
  std::shared_ptr<Outbound> claim();
  std::span<std::byte> build(Outbound& stream, std::byte* room, bool aligned);
  void add_small_frames(std::byte* end);
  bool write_compressed(Draft& draft, std::byte* payload);
  void write_plain(Draft& draft, std::byte* payload);
  void account_for_work(int64_t began_ns);

  const std::shared_ptr<Link> link_;
  const uint64_t kv_bytes_max_;
  Draft draft_;
  CompressionPolicy policy_;
  uint64_t rank_id_ = 0;         // whose frame it is
  int64_t busy_since_ns_ = 0;    // 0 while it is idle
  uint64_t reserved_bytes_ = 0;  // of the rate limit, for a frame that is not yet chosen
  std::unique_ptr<Buffer> buffer_;
  std::span<const std::byte> unsent_;
};

}  // namespace kvxferd
