#include "dataplane/staging/from_peer.h"

#include "dataplane/staging/slots.h"

namespace kvxferd {
namespace {

const char* explain(ReadCommand::State outcome) {
  if (outcome == ReadCommand::kLate) return "a read did not end in time";
  return outcome == ReadCommand::kDamaged ? "a frame failed its checksum" : "a read failed";
}

}  // namespace

FromPeerStaging::FromPeerStaging(uint64_t rank, std::shared_ptr<DirectRing> ring,
                                 std::shared_ptr<Sleeper> collector, Events& events, Trace& trace)
    : rank_(rank),
      ring_(std::move(ring)),
      reader_(std::make_shared<CopierThread>(ring_, Direction::kToDevice)),
      collector_(std::move(collector)),
      events_(events),
      trace_(trace),
      uses_(ring_->slots()) {
  reader_->wake();  // the last daemon may have died between posting and ringing
}

void FromPeerStaging::add(DescribedFrame frame, int64_t now, Wakeups& wakeups) {
  frame.due_ns = now + frame.source->overdue_ns;
  if (std::exchange(review_ns_, std::min(review_ns_, frame.due_ns)) == kNever)
    wakeups.add(collector_);
  waiting_.push_back(std::move(frame));
  serve(now, wakeups);
}

int64_t FromPeerStaging::collect(int64_t now, Wakeups& wakeups) {
  for (uint32_t slot = 0; slot < uses_.size(); ++slot) {
    if (!uses_[slot] || uses_[slot]->posted_ns == 0) continue;
    const ReadCommand::State state = ring_->read_command(slot).state.load();
    if (state != ReadCommand::kPosted) take_outcome(slot, state, now, wakeups);
  }
  for (uint32_t slot = 0; slot < uses_.size(); ++slot) {
    if (uses_[slot] && uses_[slot]->posted_ns == 0) go_on(slot, now, wakeups);
  }
  if (now >= review_ns_) {
    review_ns_ = kNever;
    for (auto& use : uses_) {
      if (use) review_ns_ = std::min(review_ns_, review(use->frame, now, wakeups));
    }
    for (auto& frame : waiting_) review_ns_ = std::min(review_ns_, review(frame, now, wakeups));
  }
  serve(now, wakeups);
  return review_ns_;
}

// Returns when the frame will be overdue.
int64_t FromPeerStaging::review(DescribedFrame& frame, int64_t now, Wakeups& wakeups) {
  if (now < frame.due_ns) return frame.due_ns;
  turn_off(*frame.source, "the receiving rank did not take a frame in time", wakeups);
  send_receipt(frame, wakeups);
  return kNever;
}

void FromPeerStaging::turn_off(DirectSource& source, const char* why, Wakeups& wakeups) {
  if (source.on.exchange(false)) events_.report({EventKind::kRouteFailed, source.id, why}, wakeups);
}

void FromPeerStaging::close(Wakeups& wakeups) {
  for (uint32_t slot = 0; slot < uses_.size(); ++slot) {
    if (uses_[slot]) free(slot, false, wakeups);
  }
  for (DescribedFrame& frame : std::exchange(waiting_, {})) finish(frame, false, wakeups);
}

int64_t FromPeerStaging::silence_ns(int64_t now) const {
  int64_t oldest = now;
  for (const auto& use : uses_) {
    if (use && use->posted_ns != 0) oldest = std::min(oldest, use->posted_ns);
  }
  return now - oldest;
}

// A link gets three quarters of the slots at most, so one whose reads hang leaves room for others.
// A slot may still have the command of an earlier daemon.
std::optional<uint32_t> FromPeerStaging::slot_for(const DescribedFrame& frame) const {
  const auto same_link = [&](const auto& use) { return use && use->frame.link == frame.link; };
  const size_t held = std::ranges::count_if(uses_, same_link);
  for (uint32_t slot = 0; 4 * held < 3 * uses_.size() && slot < uses_.size(); ++slot) {
    if (!uses_[slot] && ring_->read_command(slot).state != ReadCommand::kPosted) return slot;
  }
  return std::nullopt;
}

void FromPeerStaging::serve(int64_t now, Wakeups& wakeups) {
  for (auto it = waiting_.begin(); it != waiting_.end();) {
    if (!it->source->on || it->receipts->connection_ended()) {
      finish(*it, true, wakeups);
    } else if (const auto slot = slot_for(*it)) {
      uses_[*slot] = Use{std::move(*it), false, {}, 0};
      go_on(*slot, now, wakeups);
    } else {
      ++it;
      continue;
    }
    it = waiting_.erase(it);
  }
}

// A frame takes several commands if it has more runs here than one command holds.
void FromPeerStaging::go_on(uint32_t slot, int64_t now, Wakeups& wakeups) {
  Use& use = *uses_[slot];
  DescribedFrame& frame = use.frame;
  const Capacity capacity{ring_->slot_bytes(), CopyCommand::kRunsMax};
  const auto verdict = frame.stream->admit(frame, capacity, scratch_, wakeups);
  if (verdict == DescribedFrame::Verdict::kLater) return;  // the end of a copy brings us back
  if (verdict == DescribedFrame::Verdict::kStale) return free(slot, false, wakeups);

  uint64_t left = scratch_.bytes;
  for (const Piece& piece : frame.pieces) left += piece.bytes;
  ring_->command(Direction::kToDevice, slot).set(frame.stream->lease(), scratch_.runs);
  ReadCommand& command = ring_->read_command(slot);
  command.checksum = frame.descriptor.checksum;
  command.order = use.posted_ns = now;
  command.source = frame.source->id;
  command.source_slot = frame.descriptor.slot;
  command.bytes = frame.descriptor.bytes;
  command.from = frame.descriptor.bytes - left;
  command.reads = !std::exchange(use.read, true);
  use.pieces = scratch_.pieces;
  command.state.store(ReadCommand::kPosted);
  wakeups.add(reader_);
}

void FromPeerStaging::take_outcome(uint32_t slot, ReadCommand::State outcome, int64_t now,
                                   Wakeups& wakeups) {
  Use& use = *uses_[slot];
  const DescribedFrame& frame = use.frame;
  const bool well = outcome == ReadCommand::kDone;
  if (well) {
    const CopyCommand& done = ring_->command(Direction::kToDevice, slot);
    trace_.add(SpanKind::kReceive, rank_, use.pieces, done.started_ns, done.finished_ns);
  } else {
    turn_off(*frame.source, explain(outcome), wakeups);
  }
  use.posted_ns = 0;
  frame.stream->unpacked(frame, use.pieces, well, now, wakeups);
  if (!well || frame.pieces.empty()) free(slot, !well, wakeups);
}

void FromPeerStaging::free(uint32_t slot, bool lost, Wakeups& wakeups) {
  finish(uses_[slot]->frame, lost, wakeups);
  uses_[slot].reset();
}

void FromPeerStaging::send_receipt(DescribedFrame& frame, Wakeups& wakeups) {
  if (std::exchange(frame.due_ns, kNever) != kNever)
    frame.receipts->add(frame.descriptor.number, wakeups);
}

void FromPeerStaging::finish(DescribedFrame& frame, bool lost, Wakeups& wakeups) {
  send_receipt(frame, wakeups);
  frame.stream->finish(frame, lost, wakeups);
}

}  // namespace kvxferd
