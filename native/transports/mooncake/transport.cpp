#include "transports/mooncake/transport.h"

#include <sys/epoll.h>

#include <cerrno>
#include <cstring>
#include <deque>

#include "dataplane/receive_connection.h"
#include "dataplane/send_connection.h"

namespace kvxferd {
namespace {

constexpr const char* kUnread =
    "Mooncake could not read a frame: check the source's mooncake.host, and that its ports are "
    "open";

// Takes the result of a call that receives. Returns whether it brought bytes.
bool brought_bytes(ssize_t got) {
  if (got == 0) throw std::runtime_error("the peer closed a data connection");
  if (got < 0 && errno != EAGAIN) throw_errno("receiving on a data connection");
  return got > 0;
}

// Builds frames in the outbox, and keeps each there until the receiver has read it.
class Sender final : public SendConnection {
 public:
  Sender(Joined joined, std::shared_ptr<Outbox> outbox)
      : SendConnection(std::move(joined), kPayloadBytesMax, EPOLLIN), outbox_(std::move(outbox)) {}
  ~Sender() override {
    for (const uint32_t slot : slots_) outbox_->give_back(slot);
  }

 private:
  Next turn() override {
    std::array<std::byte, kUnreadFramesMax + 1> receipts;
    if (ssize_t count = receive_some(receipts); brought_bytes(count)) {
      if (static_cast<size_t>(count) + sending() > slots_.size()) {
        throw std::runtime_error("the peer has read a frame that there never was");
      }
      for (; count > 0; --count, slots_.pop_front()) outbox_->give_back(slots_.front());
    }
    if (!slots_.empty() && outbox_->overdue(slots_.front())) {
      throw std::runtime_error("the peer has stopped reading frames");
    }
    return SendConnection::turn();
  }

  std::byte* take_room() override {
    if (slots_.size() == kUnreadFramesMax) return nullptr;
    const auto slot = outbox_->take(shared_from_this(), !slots_.empty());
    return slot ? outbox_->data(slots_.emplace_back(*slot)) : nullptr;
  }

  void give_back_room(bool sent) override {
    if (sent) return;
    outbox_->give_back(slots_.back());
    slots_.pop_back();
  }

  std::span<const std::byte> on_the_wire(std::span<const std::byte> frame) override {
    descriptor_.magic = kDescriptorMagic;
    descriptor_.place = outbox_->place_of(frame.data() + sizeof(FrameHeader));
    descriptor_.crc = descriptor_.expected_crc();
    std::memcpy(&descriptor_.header, frame.data(), sizeof(FrameHeader));
    return std::as_bytes(std::span(&descriptor_, 1));
  }

  const std::shared_ptr<Outbox> outbox_;
  std::deque<uint32_t> slots_;
  FrameDescriptor descriptor_{};
};

// Has the described frames read into the inbox, and delivers them from there.
class Receiver final : public ReceiveConnection {
 public:
  Receiver(Joined joined, std::shared_ptr<Inbox> inbox)
      : ReceiveConnection(std::move(joined)), inbox_(std::move(inbox)) {}
  ~Receiver() override {
    for (const uint32_t slot : slots_) inbox_->leave(slot);
  }

 private:
  Next turn() override {
    if (!take_descriptors()) return Next::kClose;
    while (slots_.size() < frames_.size()) {
      const auto slot = inbox_->begin(frames_[slots_.size()], shared_from_this(), !slots_.empty());
      if (!slot) break;
      slots_.push_back(*slot);
    }
    if (slots_.empty()) return Next::kSleep;
    if (!delivering()) {
      const Inbox::State state = inbox_->state(slots_.front());
      if (state == Inbox::State::kReading) return Next::kSleep;
      if (state != Inbox::State::kRead) throw std::runtime_error(kUnread);
      const std::byte receipt{};
      if (send_some({&receipt, 1}) < 0) throw_errno("acknowledging a frame");
      if (!open(frames_.front().header, inbox_->data(slots_.front()))) return Next::kClose;
    }
    if (!deliver()) return Next::kSleep;
    inbox_->leave(slots_.front());
    slots_.pop_front();
    frames_.pop_front();
    return Next::kAgain;
  }

  // Returns false if the connection has lost its framing.
  bool take_descriptors() {
    while (frames_.size() < kUnreadFramesMax) {
      const auto room = std::as_writable_bytes(std::span(&coming_, 1)).subspan(coming_bytes_);
      const ssize_t got = receive_some(room);
      if (!brought_bytes(got)) break;
      if ((coming_bytes_ += got) < sizeof coming_) continue;
      if (coming_.magic != kDescriptorMagic || coming_.crc != coming_.expected_crc()) {
        return lose_framing("the descriptor of a frame is damaged");
      }
      if (!check(coming_.header)) return false;
      frames_.push_back(coming_);
      coming_bytes_ = 0;
    }
    return true;
  }

  const std::shared_ptr<Inbox> inbox_;
  FrameDescriptor coming_{};
  size_t coming_bytes_ = 0;
  std::deque<FrameDescriptor> frames_;
  std::deque<uint32_t> slots_;  // for the first of them
};

}  // namespace

std::shared_ptr<DataConnection> MooncakeTransport::open_sending(Joined joined) {
  return std::make_shared<Sender>(std::move(joined), outbox_);
}

std::shared_ptr<DataConnection> MooncakeTransport::open_receiving(Joined joined) {
  if (!joined.link->options.checksums) throw std::invalid_argument("Mooncake needs checksums");
  return std::make_shared<Receiver>(std::move(joined), inbox_);
}

}  // namespace kvxferd
