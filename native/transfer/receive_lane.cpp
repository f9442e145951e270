#include "transfer/receive_lane.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <stdexcept>

namespace kvxferd {
namespace {

bool well_formed(const FrameHeader& header) {
  return header.magic == kFrameMagic && header.header_crc == header.expected_header_crc() &&
         header.pieces > 0 && header.pieces <= kPiecesMax && header.payload_bytes > 0 &&
         header.payload_bytes <= kPayloadBytesMax;
}

template <typename Map>
typename Map::mapped_type find(const Map& map, uint64_t key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : found->second;
}

}  // namespace

ReceiveLane::ReceiveLane(std::shared_ptr<Worker> worker, Fd socket, std::shared_ptr<Link> link)
    : Lane(std::move(worker), std::move(socket), EPOLLIN), link_(std::move(link)) {}

Lane::Next ReceiveLane::turn() {
  if (!buffer_) buffer_ = worker_->take_buffer();
  // Reading a little past the frame brings the next header along, and leaves little to move down.
  // An empty buffer means that we had caught up, and then one call is likely to bring one frame.
  const size_t room = filled_ == 0 ? sizeof buffer_->bytes : needed_ + Buffer::kLookahead - filled_;
  const ssize_t got = recv(socket_.get(), buffer_->bytes + filled_, room, MSG_DONTWAIT);
  if (got == 0) throw std::runtime_error("the peer closed a data connection");
  if (got < 0) {
    if (errno != EAGAIN) throw_errno("receiving a frame");
    if (filled_ == 0) worker_->give_back(std::move(buffer_));
    return Next::kSleep;
  }
  filled_ += got;
  if (filled_ < needed_ || take_frames()) return Next::kAgain;
  link_->report(EventKind::kLinkDamaged, "a frame header is damaged");
  return Next::kClose;
}

// Takes every whole frame in the buffer. Returns false if the framing is lost.
bool ReceiveLane::take_frames() {
  size_t at = 0;
  for (;;) {
    FrameHeader header;
    needed_ = sizeof header;
    if (filled_ - at < needed_) break;
    std::memcpy(&header, buffer_->bytes + at, sizeof header);
    if (!well_formed(header)) return false;
    needed_ = header.frame_bytes();
    if (filled_ - at < needed_) break;
    take(header, buffer_->bytes + at + sizeof header);
    at += needed_;
  }
  filled_ -= at;
  if (at > 0) std::memmove(buffer_->bytes, buffer_->bytes + at, filled_);
  return true;
}

void ReceiveLane::take(const FrameHeader& header, const std::byte* body) {
  std::shared_ptr<Inbound> stream;
  std::shared_ptr<Share> share;
  {
    std::lock_guard lock(link_->hub().mutex);
    stream = find(link_->inbound, header.transfer);
    share = find(link_->shares, header.share);
    if (!stream || (link_->by_reference() && !share)) {
      ++link_->hub().stats.stale_frames;
      return;
    }
  }
  if (crc32c(body, link_->checked_bytes(header)) != header.body_crc) {
    return stream->reject(EventKind::kDamaged, "a frame was damaged on its way");
  }
  pieces_.resize(header.pieces);
  std::memcpy(pieces_.data(), body, header.pieces_bytes());
  Delivery delivery{link_->id(), header.attempt, pieces_, nullptr, {}, nullptr};
  if (!find_source(header, body + header.pieces_bytes(), share.get(), delivery)) {
    return stream->reject(EventKind::kInvalid, "a frame's payload does not match its pieces");
  }
  stream->deliver(delivery, target_runs_);
}

// Returns false unless the payload stands for exactly the bytes that the pieces claim.
bool ReceiveLane::find_source(const FrameHeader& header, const std::byte* payload,
                              const Share* share, Delivery& delivery) {
  if (link_->by_reference()) {
    if (header.payload_bytes % sizeof(Run) != 0 || header.cell >= kCellCount) return false;
    source_runs_.resize(header.payload_bytes / sizeof(Run));
    std::memcpy(source_runs_.data(), payload, header.payload_bytes);
    for (const Run& run : source_runs_) {
      if (run.bytes == 0 || !share->pool.contains(run.offset, run.bytes)) return false;
    }
    delivery.source = share->pool.data();
    delivery.sender_cell = &share->board.cell(header.cell);
  } else {
    source_runs_.assign(1, {0, header.payload_bytes});
    delivery.source = payload;
  }
  delivery.source_runs = source_runs_;
  uint64_t offered = 0, claimed = 0;
  for (const Run& run : source_runs_) offered += run.bytes;
  for (const Piece& piece : pieces_) claimed += piece.bytes;
  return offered == claimed && claimed <= kReferencedBytesMax;
}

}  // namespace kvxferd
