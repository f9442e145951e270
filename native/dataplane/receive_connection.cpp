#include "dataplane/receive_connection.h"

#include <sys/epoll.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>

#include "kernels/codec.h"

namespace kvxferd {
namespace {

constexpr const char* kDamagedFrame = "a frame was damaged on its way";

bool intact(const FrameHeader& header) {
  return (header.magic == kFrameMagic || header.magic == kCompressedMagic) &&
         header.header_crc == header.expected_header_crc();
}

std::string what_is_wrong(const FrameHeader& header) {
  if (!intact(header)) return "a frame header is damaged";
  return "a frame must have 1 to " + std::to_string(kPiecesMax) + " pieces and 1 to " +
         std::to_string(kPayloadBytesMax) + " bytes of payload";
}

bool well_formed(const FrameHeader& header) {
  return intact(header) && header.pieces > 0 && header.pieces <= kPiecesMax &&
         header.payload_bytes > 0 && header.payload_bytes <= kPayloadBytesMax;
}

}  // namespace

ReceiveConnection::ReceiveConnection(Joined joined)
    : DataConnection(std::move(joined.worker), std::move(joined.socket), EPOLLIN),
      link_(std::move(joined.link)) {}

DataConnection::Next ReceiveConnection::turn() {
  if (stream_) return take_frames();
  if (!buffer_) {
    buffer_ = worker_->take_buffer();
    std::ranges::copy(carried_, buffer_->bytes);
  }
  // Reading a little past the frame brings the next header along, and leaves little to move down.
  // An empty buffer means that we had caught up, and then one call is likely to bring one frame.
  const size_t room = filled_ == 0 ? sizeof buffer_->bytes : needed_ + Buffer::kLookahead - filled_;
  const ssize_t got = receive_some({buffer_->bytes + filled_, room});
  if (got == 0) throw std::runtime_error("the peer closed a data connection");
  if (got < 0) {
    if (errno != EAGAIN) throw_errno("receiving a frame");
    lend_buffer();
    return now_ns() < awake_until_ns_ ? Next::kStayAwake : Next::kSleep;
  }
  filled_ += got;
  return filled_ < needed_ ? Next::kAgain : take_frames();
}

// Takes every whole frame in the buffer, or sleeps at the first that has to wait.
DataConnection::Next ReceiveConnection::take_frames() {
  for (;;) {
    if (!stream_) {
      FrameHeader header;
      needed_ = sizeof header;
      if (filled_ - taken_ < needed_) break;
      std::memcpy(&header, buffer_->bytes + taken_, sizeof header);
      if (!check(header)) return Next::kClose;
      needed_ = header.frame_bytes();
      if (filled_ - taken_ < needed_) break;
      if (!open(header, buffer_->bytes + taken_ + sizeof header)) return Next::kClose;
    }
    if (!deliver()) return Next::kSleep;
    taken_ += needed_;
  }
  filled_ -= taken_;
  if (taken_ > 0) std::memmove(buffer_->bytes, buffer_->bytes + std::exchange(taken_, 0), filled_);
  lend_buffer();
  return Next::kAgain;
}

// Between frames the worker's other data connections may use it, while it is in the cache.
void ReceiveConnection::lend_buffer() {
  if (filled_ > Buffer::kLookahead) return;
  carried_.assign(buffer_->bytes, buffer_->bytes + filled_);
  worker_->give_back(std::move(buffer_));
}

bool ReceiveConnection::lose_framing(const std::string& problem) {
  link_->report(*this, EventKind::kLinkDamaged, problem);
  return false;
}

bool ReceiveConnection::check(const FrameHeader& header) {
  return well_formed(header) || lose_framing(what_is_wrong(header));
}

bool ReceiveConnection::deliver() {
  if (stream_ && !stream_->deliver(delivery_, scratch_, shared_from_this())) return false;
  if (stream_ && delivery_.brought_news) link_->moved_ns.store(now_ns(), std::memory_order_relaxed);
  awake_until_ns_ = stream_ ? delivery_.awake_until_ns : 0;
  stream_.reset();
  if (decoded_) worker_->give_back(std::move(decoded_));
  let_go();
  return true;
}

// Sets stream_ if the frame is to be delivered. Returns false if it is to be fetched again.
bool ReceiveConnection::open(const FrameHeader& header, const std::byte* body) {
  link_->received_wire_bytes += header.frame_bytes();
  std::shared_ptr<Inbound> stream = link_->find_stream(header.transfer);
  if (!stream || !take_hold(header)) {
    ++link_->data_plane().stats.stale_frames;
    return true;
  }
  pieces_.resize(header.pieces);
  std::memcpy(pieces_.data(), body, header.pieces_bytes());
  const bool compressed = header.magic == kCompressedMagic;
  if (!(compressed ? take_compressed(header, body) : take_plain(header, body))) {
    if (link_->options.resumable && stream->bear_damage()) return lose_framing(kDamagedFrame);
    stream->reject(EventKind::kDamaged, kDamagedFrame);
    return true;
  }
  delivery_ = {
      {&link_->received_bytes}, link_->id(), header.transfer, header.attempt, pieces_, {}, nullptr};
  FrameHeader plain = header;
  if (compressed) plain.payload_bytes = claimed_bytes();
  const std::byte* const payload = compressed ? decoded_->bytes : body + header.pieces_bytes();
  if (read_payload(plain, payload, source_runs_, delivery_) && payload_fits_pieces()) {
    stream_ = std::move(stream);
  } else {
    stream->reject(EventKind::kInvalid, "a frame's payload does not match its pieces");
  }
  return true;
}

// Both return whether the frame is whole and passes its checksum.
bool ReceiveConnection::take_plain(const FrameHeader& header, const std::byte* body) {
  const size_t checked = header.pieces_bytes() + (payload_is_checked() ? header.payload_bytes : 0);
  return crc32c(body, checked) == header.body_crc;
}

bool ReceiveConnection::take_compressed(const FrameHeader& header, const std::byte* body) {
  const uint64_t bytes = claimed_bytes();
  if (bytes > kPayloadBytesMax) return false;
  const uint32_t pieces_crc = crc32c(body, header.pieces_bytes());
  auto crc = payload_is_checked() ? std::optional(pieces_crc) : std::nullopt;
  decoded_ = worker_->take_buffer();
  const std::span encoded(body + header.pieces_bytes(), header.payload_bytes);
  return decode(encoded, {decoded_->bytes, bytes}, crc) &&
         crc.value_or(pieces_crc) == header.body_crc;
}

uint64_t ReceiveConnection::claimed_bytes() const {
  uint64_t bytes = 0;
  for (const Piece& piece : pieces_) bytes += piece.bytes;
  return bytes;
}

bool ReceiveConnection::read_payload(const FrameHeader& header, const std::byte* payload,
                                     std::vector<Run>& runs, Delivery& delivery) {
  runs.assign(1, {0, header.payload_bytes});
  delivery.source = {payload, runs};
  return true;
}

// Whether it stands for exactly the bytes that the pieces claim.
bool ReceiveConnection::payload_fits_pieces() const {
  uint64_t offered = 0;
  for (const Run& run : source_runs_) offered += run.all_bytes();
  return offered == claimed_bytes() && offered <= kReferencedBytesMax;
}

}  // namespace kvxferd
