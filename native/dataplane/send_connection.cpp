#include "dataplane/send_connection.h"

#include <sys/epoll.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>

#include "dataplane/socket_times.h"
#include "kernels/codec.h"

namespace kvxferd {
namespace {

// Below this, splitting a backlog among data connections costs more than it gains.
constexpr uint64_t kSplitBytesMin = 128 << 10;
// So little is sent by the thread that finds it ready. It splits a stream's last bytes too, so that
// the receiver works on one frame while it builds the next.
constexpr uint64_t kLittleBytes = 512 << 10;
// Frames below kSplitBytesMin go together, until they are so many or so large.
constexpr uint32_t kCoalescedFramesMax = 64;
constexpr uint64_t kCoalescedBytes = 256 << 10;
static_assert(kCoalescedBytes + kSplitBytesMin < kPayloadBytesMax);
// Each plane has exponents of its own. But a chunk of the code that is shorter costs too much.
constexpr uint32_t kOwnChunkBytesMin = 2048;

}  // namespace

SendConnection::SendConnection(Joined joined, uint32_t kv_bytes_max, uint32_t further_epoll_events)
    : DataConnection(std::move(joined.worker), std::move(joined.socket),
                     EPOLLOUT | further_epoll_events),
      link_(std::move(joined.link)),
      kv_bytes_max_(kv_bytes_max) {}

std::byte* SendConnection::take_room() { return (buffer_ = worker_->take_buffer())->bytes; }

// At once, so that the worker's next data connection finds it in the cache.
void SendConnection::give_back_room(bool) { worker_->give_back(std::move(buffer_)); }

DataConnection::Next SendConnection::turn() {
  // Its last frame may be lost, and there may be no other to fail on.
  if (reset_) throw std::runtime_error("a data connection was reset");
  const int64_t began_ns = now_ns();
  if (unsent_.empty()) {
    if (reserved_bytes_ == 0 && link_->data_plane().send_rate.limited()) reserve();
    if (reserved_bytes_ > 0 && now_ns() < due_ns_) return Next::kSleepUntilDue;
    std::byte* const room = take_room();
    if (!room) return Next::kSleep;
    const auto stream = claim();
    const auto frame = stream ? build(*stream, room, true) : std::span<std::byte>();
    if (frame.empty()) {
      give_back_room(false);
      return stream ? Next::kAgain : Next::kSleep;
    }
    unsent_ = on_the_wire(frame);
    if (coalesces()) add_small_frames(frame.data() + frame.size());
  }
  const int64_t now = now_ns();
  if (now < due_ns_) {
    policy_.worked(now - began_ns);
    return Next::kSleepUntilDue;
  }
  const ssize_t sent = send_some(unsent_);
  if (sent < 0) {
    if (errno != EAGAIN) throw_errno("sending a frame");
    account_for_work(began_ns);
    return Next::kSleep;
  }
  account_for_work(began_ns);
  link_->moved_ns.store(now, std::memory_order_relaxed);
  unsent_ = unsent_.subspan(sent);
  if (!unsent_.empty()) return Next::kAgain;
  give_back_room(true);
  if (Trace& trace = link_->data_plane().trace; trace.on()) {
    trace.add(SpanKind::kSend, rank_id_, draft_.kv.pieces, draft_.began_ns, now_ns());
  }
  return Next::kAgain;
}

bool SendConnection::has_little_to_send() const {
  return link_->next_backlog_bytes() <= kLittleBytes;
}

void SendConnection::account_for_work(int64_t began_ns) {
  const int64_t now = now_ns();
  policy_.worked(now - began_ns);
  const bool decides = link_->compression.load(std::memory_order_relaxed) == Compression::kAuto;
  if (decides && policy_.review_is_due(now)) policy_.review(now, socket_times(socket_.get()));
}

// On a capped link a frame is chosen only when its turn has come. So a short transfer that becomes
// ready meanwhile gets that turn.
void SendConnection::reserve() {
  DataPlane& data_plane = link_->data_plane();
  const int64_t now = now_ns();
  const uint64_t backlog = std::min<uint64_t>(link_->next_backlog_bytes(), kPayloadBytesMax);
  if (backlog == 0) return;
  if (busy_since_ns_ == 0) busy_since_ns_ = now;
  reserved_bytes_ = data_plane.send_rate.frame_bytes(backlog);
  due_ns_ = data_plane.send_rate.reserve(reserved_bytes_, now, busy_since_ns_);
}

std::shared_ptr<Outbound> SendConnection::claim() {
  DataPlane& data_plane = link_->data_plane();
  const int64_t now = now_ns();
  Wakeups wakeups;
  const uint64_t reserved = std::exchange(reserved_bytes_, 0);
  while (auto stream = link_->dequeue(shared_from_this(), !sending())) {
    std::lock_guard lock(stream->mutex());
    // Under this lock, a claim comes before the rewind that follows a drop, or not at all.
    const size_t connections = link_->count_with(*this);
    if (connections == 0 || (sending() && stream->backlog_bytes() >= kSplitBytesMin)) {
      link_->enqueue(stream, wakeups);
      break;
    }
    uint64_t wanted = stream->backlog_bytes() / connections & ~uint64_t{4095};
    // A split costs system calls. It pays only if a data connection would be idle, or would take a
    // stream that this one should be well ahead of.
    if (link_->has_others_waiting(2 * stream->queue_length()))
      wanted = std::max(wanted, kLittleBytes);
    if (InlineTurns::active()) wanted = stream->has_its_last_bytes() ? 0 : kLittleBytes;
    const uint64_t bytes =
        data_plane.send_rate.frame_bytes(std::clamp(wanted, kSplitBytesMin, kv_bytes_max_));
    if (!stream->claim(draft_, bytes, now, wakeups)) {
      if (sending()) break;  // the next may be a large one, which would lose its turn
      continue;
    }
    if (busy_since_ns_ == 0) busy_since_ns_ = now;
    if (draft_.kv.bytes > reserved) {
      due_ns_ = data_plane.send_rate.reserve(draft_.kv.bytes - reserved, now, busy_since_ns_);
    } else {
      data_plane.send_rate.refund(reserved - draft_.kv.bytes);
    }
    rank_id_ = draft_.rank->id;
    return stream;
  }
  data_plane.send_rate.refund(reserved);
  busy_since_ns_ = 0;
  return nullptr;
}

// A step of many short prompts has a few kilobytes of each in every layer. A rate limit and a trace
// both time each frame by itself.
void SendConnection::add_small_frames(std::byte* end) {
  DataPlane& data_plane = link_->data_plane();
  uint64_t kv_bytes = draft_.kv.bytes;
  if (kv_bytes >= kSplitBytesMin || data_plane.send_rate.limited() || data_plane.trace.on()) return;
  for (uint32_t frames = 1; frames < kCoalescedFramesMax; ++frames) {
    if (std::max<uint64_t>(kv_bytes, unsent_.size()) >= kCoalescedBytes) return;
    const uint64_t next = link_->next_backlog_bytes();
    const auto stream = next > 0 && next < kSplitBytesMin ? claim() : nullptr;
    if (!stream) return;
    kv_bytes += draft_.kv.bytes;
    end += build(*stream, end, false).size();
    unsent_ = {unsent_.data(), end};
  }
}

// Returns the frame, which is empty if the engine has taken the blocks back.
std::span<std::byte> SendConnection::build(Outbound& stream, std::byte* room, bool aligned) {
  FrameHeader& header = draft_.header;
  header.magic = kFrameMagic;
  const Selection& kv = draft_.kv;
  header.pieces = kv.pieces.size();

  // An aligned frame starts where its payload will lie on a cache line.
  const size_t prefix = sizeof header + header.pieces_bytes();
  std::byte* const frame = aligned ? room + -prefix % 64 : room;
  std::byte* const body = frame + sizeof header;
  for (size_t i = 0; i < kv.pieces.size(); ++i) {
    Piece piece = kv.pieces[i];
    piece.layer -= draft_.first_layer;
    std::memcpy(body + i * sizeof piece, &piece, sizeof piece);
  }

  header.body_crc = crc32c(body, header.pieces_bytes());

  std::byte* const payload = frame + prefix;
  const bool owned = draft_.read([&] { write_payload(draft_, payload); });
  {
    const int64_t now = now_ns();
    Wakeups wakeups;
    std::lock_guard lock(stream.mutex());
    stream.finish_read(draft_, now, wakeups);
    if (!owned) return {};
    counter_for(draft_) += kv.bytes;
  }
  link_->sent_wire_bytes += header.frame_bytes();
  header.header_crc = header.expected_header_crc();
  std::memcpy(frame, &header, sizeof header);
  return {frame, header.frame_bytes()};
}

void SendConnection::write_payload(Draft& draft, std::byte* payload) {
  const Compression when = link_->compression.load(std::memory_order_relaxed);
  const bool tries =
      when == Compression::kAlways || (when == Compression::kAuto && policy_.take_turn());
  if (!tries || !write_compressed(draft, payload)) write_plain(draft, payload);
  const uint32_t bytes = draft.header.payload_bytes;
  if (tries) policy_.tried(draft.kv.bytes, bytes);
  RateLimit& rate = link_->data_plane().send_rate;
  rate.refund(draft.kv.bytes - bytes);
  policy_.capped(rate.time_ns(bytes));
}

// Returns false, with the header as it was, if the KV does not shrink.
bool SendConnection::write_compressed(Draft& draft, std::byte* payload) {
  FrameHeader& header = draft.header;
  Source source(draft.source, draft.kv.runs);
  Encoder encoder({payload, draft.kv.bytes - 1},
                  link_->options.checksums ? std::optional(header.body_crc) : std::nullopt);
  size_t bytes = 0;
  const auto encode = [&] { return encoder.add(source, std::exchange(bytes, 0)); };
  for (const Piece& piece : draft.kv.pieces) {
    const bool own_chunks = piece.bytes >= kOwnChunkBytesMin;
    const uint32_t half_value = own_chunks ? piece.offset % 2 : 0;
    bytes += half_value;
    if (own_chunks && !encode()) return false;
    bytes += piece.bytes - half_value;
    if (own_chunks && !encode()) return false;
  }
  if (!encode()) return false;
  header.magic = kCompressedMagic;
  header.payload_bytes = encoder.size();
  header.body_crc = encoder.crc().value_or(header.body_crc);
  return true;
}

void SendConnection::write_plain(Draft& draft, std::byte* payload) {
  FrameHeader& header = draft.header;
  header.payload_bytes = draft.kv.bytes;
  if (link_->options.checksums) {
    header.body_crc = gather_crc32c(payload, draft.source, draft.kv.runs, header.body_crc);
  } else {
    gather(payload, draft.source, draft.kv.runs);
  }
}

}  // namespace kvxferd
