// An inbound stream's part in the direct path. See FromPeerStaging.
#include "dataplane/inbound.h"

namespace kvxferd {

bool Inbound::fetch(DescribedFrame frame) {
  Wakeups wakeups;
  std::lock_guard lock(lock_->mutex);
  if (!accepting() || !rank_->from_peer || frame.source->rank != rank_->id) {
    ++data_plane_->stats.stale_frames;
    return false;
  }
  InboundPart& part = part_of(frame.transfer);
  if (part.link == 0) part.link = frame.link;  // whom to ask again, if the frame is lost
  ++part.described;
  frame.stream = shared_from_this();
  rank_->from_peer->add(std::move(frame), now_ns(), wakeups);
  return true;
}

Inbound::Verdict Inbound::admit(DescribedFrame& frame, const Capacity& capacity, Selection& kv,
                                Wakeups& wakeups) {
  InboundPart& part = part_of(frame.transfer);
  const Verdict verdict = screen(part, frame.link, frame.attempt);
  if (verdict == Verdict::kStale) ++data_plane_->stats.stale_frames;
  if (verdict != Verdict::kWrite) return verdict;
  std::span<Piece> left = frame.pieces;
  uint64_t skipped = 0;
  if (!admit(part, left, skipped, capacity, kv, wakeups)) return Verdict::kStale;
  frame.pieces.erase(frame.pieces.begin(), frame.pieces.end() - left.size());
  ++part.staged;
  return Verdict::kWrite;
}

void Inbound::unpacked(const DescribedFrame& frame, std::span<const Piece> pieces, bool well,
                       int64_t now, Wakeups& wakeups) {
  InboundPart& part = part_of(frame.transfer);
  if (well) return count_copied(part, pieces, frame.origin, now, wakeups);
  --part.staged;
  if (rank_) part.take_back(pieces);
}

// It asks once the part's last frame has ended, so that the source goes back only once.
void Inbound::finish(const DescribedFrame& frame, bool lost, Wakeups& wakeups) {
  InboundPart& part = part_of(frame.transfer);
  --part.described;
  if (!accepting()) return;
  if (lost && is_heard(part, frame.link)) {
    part.dropped_attempt = std::max(part.dropped_attempt, frame.attempt);
  }
  if (part.described == 0 && part.dropped_attempt > 0) rank_->to_device->ask_again(wakeups);
}

}  // namespace kvxferd
