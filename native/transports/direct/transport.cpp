#include "transports/direct/transport.h"

#include <sys/epoll.h>

#include <cerrno>
#include <cstring>

#include "dataplane/receive_connection.h"
#include "dataplane/send_connection.h"

namespace kvxferd {
namespace {

// Frames without a receipt on one data connection. So many receipts fit any socket's buffer.
constexpr size_t kOpenFramesMax = 2048;

// The receipts that a rank's thread leaves for a data connection to send.
class ReceiptQueue final : public Receipts {
 public:
  explicit ReceiptQueue(std::weak_ptr<Sleeper> connection) : connection_(std::move(connection)) {}

  void add(uint32_t number, Wakeups& wakeups) override {
    std::lock_guard lock(mutex_);
    numbers_.push_back(number);
    if (auto connection = connection_.lock()) wakeups.add(std::move(connection));
  }
  bool connection_ended() const override { return connection_.expired(); }

  std::vector<uint32_t> take() {
    std::lock_guard lock(mutex_);
    return std::exchange(numbers_, {});
  }

 private:
  const std::weak_ptr<Sleeper> connection_;
  std::mutex mutex_;
  std::vector<uint32_t> numbers_;
};

}  // namespace

// Keeps each described frame in its slot until the receipt. A slot that is used again too early
// does no harm: the read then fails its checksum.
class DirectTransport::Sender final : public SendConnection {
 public:
  Sender(Joined joined, Counter& sent_bytes)
      : SendConnection(std::move(joined), kPayloadBytesMax, EPOLLIN), sent_bytes_(sent_bytes) {}
  ~Sender() override {
    while (!open_.empty()) release(open_.begin()->first);
  }

 private:
  struct Open {
    std::weak_ptr<AttachedRank> rank;
    std::shared_ptr<StagedFrame> frame;
  };

  Next turn() override {
    if (!open_.empty()) take_receipts();
    return SendConnection::turn();
  }

  void take_receipts() {
    for (bool full = true; full;) {
      const ssize_t got = receive_some(std::span(receipts_).subspan(receipt_bytes_));
      if (got == 0) throw std::runtime_error("the peer closed a data connection");
      if (got < 0 && errno == EAGAIN) return;
      if (got < 0) throw_errno("receiving on a data connection");
      size_t at = 0;
      const size_t end = receipt_bytes_ + got;
      for (uint32_t number; at + sizeof number <= end; at += sizeof number) {
        std::memcpy(&number, &receipts_[at], sizeof number);
        if (!open_.contains(number)) throw std::runtime_error("a receipt names no frame");
        release(number);
      }
      std::memmove(receipts_.data(), receipts_.data() + at, receipt_bytes_ = end - at);
      full = end == receipts_.size();
    }
  }

  void release(uint32_t number) {
    const Open open = std::move(open_.extract(number).mapped());
    const auto rank = open.rank.lock();
    if (!rank) return;
    Wakeups wakeups;
    std::lock_guard lock(rank->lock->mutex);
    rank->to_peer->release(*open.frame, now_ns(), wakeups);
  }

  std::byte* take_room() override {
    return open_.size() < kOpenFramesMax ? SendConnection::take_room() : nullptr;
  }

  void write_payload(Draft& draft, std::byte* payload) override {
    if (!draft.described) return SendConnection::write_payload(draft, payload);
    draft.described->number = next_number_++;
    building_ = draft.described->number;
    open_[*building_] = {draft.rank, std::exchange(draft.staged, {})};
    FrameHeader& header = draft.header;
    header.payload_bytes = sizeof(SlotDescriptor);
    std::memcpy(payload, &*draft.described, header.payload_bytes);
    header.body_crc = crc32c(payload, header.payload_bytes, header.body_crc);
  }

  Counter& counter_for(const Draft& draft) override {
    return draft.described ? sent_bytes_ : SendConnection::counter_for(draft);
  }

  void give_back_room(bool sent) override {
    if (const auto number = std::exchange(building_, {}); number && !sent) release(*number);
    SendConnection::give_back_room(sent);
  }

  Counter& sent_bytes_;
  uint32_t next_number_ = 0;
  std::optional<uint32_t> building_;
  std::unordered_map<uint32_t, Open> open_;  // by their numbers
  std::array<std::byte, 256> receipts_;
  size_t receipt_bytes_ = 0;  // of one that has come in part
};

class DirectTransport::Receiver final : public ReceiveConnection {
 public:
  Receiver(Joined joined, const DirectTransport& transport)
      : ReceiveConnection(std::move(joined)), transport_(transport) {}

 private:
  Next turn() override {
    if (!receipts_) receipts_ = std::make_shared<ReceiptQueue>(weak_from_this());
    const std::vector<uint32_t> numbers = receipts_->take();
    const auto bytes = std::as_bytes(std::span(numbers));
    if (!bytes.empty() && send_some(bytes) != std::ssize(bytes)) {
      throw std::runtime_error("the peer takes no more receipts");
    }
    open_frames_ -= numbers.size();
    return ReceiveConnection::turn();
  }

  bool open(const FrameHeader& header, const std::byte* body) override {
    if (header.share == 0) return ReceiveConnection::open(header, body);
    if (header.payload_bytes != sizeof(SlotDescriptor) ||
        crc32c(body, header.pieces_bytes() + header.payload_bytes) != header.body_crc) {
      return lose_framing("the descriptor of a frame is damaged");
    }
    link().received_wire_bytes += header.frame_bytes();
    if (++open_frames_ > kOpenFramesMax) return lose_framing("the peer waits for no receipts");
    DescribedFrame frame{.stream = nullptr,
                         .source = transport_.source_of(header.share),
                         .receipts = receipts_,
                         .origin = {&transport_.received_bytes_},
                         .link = link().id(),
                         .transfer = header.transfer,
                         .attempt = header.attempt,
                         .descriptor = {},
                         .pieces = std::vector<Piece>(header.pieces)};
    std::memcpy(frame.pieces.data(), body, header.pieces_bytes());
    std::memcpy(&frame.descriptor, body + header.pieces_bytes(), sizeof frame.descriptor);
    const uint32_t number = frame.descriptor.number;
    const auto stream = link().find_stream(header.transfer);
    if (!stream || !frame.source) {
      ++link().data_plane().stats.stale_frames;
    } else if (!fits(frame)) {
      stream->reject(EventKind::kInvalid, "a frame's descriptor does not match its pieces or ring");
    } else if (stream->fetch(std::move(frame))) {
      link().moved_ns.store(now_ns(), std::memory_order_relaxed);
      return true;
    }
    Wakeups wakeups;
    receipts_->add(number, wakeups);
    return true;
  }

  static bool fits(const DescribedFrame& frame) {
    uint64_t bytes = 0;
    for (const Piece& piece : frame.pieces) bytes += piece.bytes;
    return bytes == frame.descriptor.bytes && bytes <= frame.source->frame_bytes_max &&
           frame.descriptor.slot < frame.source->slots;
  }

  const DirectTransport& transport_;
  std::shared_ptr<ReceiptQueue> receipts_;
  size_t open_frames_ = 0;
};

std::shared_ptr<DataConnection> DirectTransport::open_sending(Joined joined) {
  return std::make_shared<Sender>(std::move(joined), sent_bytes_);
}

std::shared_ptr<DataConnection> DirectTransport::open_receiving(Joined joined) {
  return std::make_shared<Receiver>(std::move(joined), *this);
}

void DirectTransport::add_route(uint64_t number, std::shared_ptr<DirectSource> source) {
  std::lock_guard lock(mutex_);
  sources_[number] = std::move(source);
}

void DirectTransport::drop_route(uint64_t number) {
  std::lock_guard lock(mutex_);
  sources_.erase(number);
}

std::shared_ptr<DirectSource> DirectTransport::source_of(uint64_t route) const {
  std::lock_guard lock(mutex_);
  const auto found = sources_.find(route);
  return found == sources_.end() ? nullptr : found->second;
}

}  // namespace kvxferd
