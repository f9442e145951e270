#include "direct/read_loop.h"

namespace kvxferd {
namespace {

constexpr uint32_t kTrialBytes = 4096;
constexpr int64_t kSleepNs = 60'000'000'000;
// A library that has to be polled moves no byte between two polls over TCP. So the thread does not
// sleep while reads keep ending. After that, polls add at most an eighth to a read's time.
constexpr int64_t kSpinNs = 4'000'000;
constexpr int64_t kPollNsMin = 20'000, kPollNsMax = 1'000'000, kPollShare = 8;

}  // namespace

ReadLoop::ReadLoop(std::shared_ptr<DirectState> state)
    : state_(std::move(state)),
      cache_(*state_->cache),
      ring_(*state_->ring),
      reader_(*state_->reader),
      stream_(cache_.device),
      slots_(ring_.slots()) {}

bool ReadLoop::step() {
  Doorbell& doorbell = ring_.queue(Direction::kToDevice).doorbell;
  const uint32_t seen = doorbell.rings();
  if (state_->stopping) return false;
  take_trials();
  take_commands();
  collect_reads();
  // One at a time: on a CPU each takes long, and new reads should not wait for them all.
  if (std::ranges::any_of(busy_, [&](uint32_t index) { return advance(index); })) return true;
  if (reader_.needs_polling() && !reads_.empty() && now_ns() < active_ns_ + kSpinNs) {
    std::this_thread::yield();
  } else {
    doorbell.wait(seen, sleep_ns());
  }
  return true;
}

void ReadLoop::end() {
  stream_.drain();
  for (const Slot& slot : slots_) {
    if (slot.phase == Phase::kUnpacking) cache_.end_write(slot.lease);
  }
  for (auto& [ticket, read] : reads_) {
    reader_.abandon(ticket);
    if (read.trial) read.trial->set_value(false);
  }
}

void ReadLoop::take_commands() {
  std::vector<std::pair<uint64_t, uint32_t>> posted;
  for (uint32_t index = 0; index < slots_.size(); ++index) {
    const ReadCommand& command = ring_.read_command(index);
    if (slots_[index].phase == Phase::kIdle && command.state == ReadCommand::kPosted) {
      posted.emplace_back(command.order, index);
    }
  }
  std::ranges::sort(posted);
  for (const auto& [order, index] : posted) take_command(index);
}

void ReadLoop::take_command(uint32_t index) {
  const ReadCommand& command = ring_.read_command(index);
  CopyCommand& copy = ring_.command(Direction::kToDevice, index);
  copy.started_ns = now_ns();
  Slot& slot = slots_[index];
  busy_.push_back(index);
  slot.phase = Phase::kRead;
  slot.lease = copy.lease();
  slot.bytes = command.bytes;
  slot.from = command.from;
  slot.checksum = command.checksum;
  if (slot.bytes > ring_.slot_bytes() || slot.from >= slot.bytes) {
    throw std::out_of_range("the daemon asked for more than a slot holds");
  }
  if (command.reads) slot.checked = false;
  if (!cache_.holds(slot.lease)) return finish(index, ReadCommand::kDone);
  if (!command.reads) return;
  Read read{copy.started_ns, index, std::nullopt};
  if (begin_read(command.source, command.source_slot, ring_.incoming_at(index), slot.bytes, read)) {
    slot.phase = Phase::kReading;
  } else {
    finish(index, ReadCommand::kUnread);
  }
}

void ReadLoop::take_trials() {
  std::unique_lock lock(state_->mutex);
  auto trials = std::exchange(state_->trials, {});
  lock.unlock();
  for (auto& [source, succeeded] : trials) {
    Read read{now_ns(), 0, std::move(succeeded)};
    if (!begin_read(source, 0, ring_.trial_at(), kTrialBytes, read)) read.trial->set_value(false);
  }
}

// Takes `read`, unless the source is unknown or has no such slot.
bool ReadLoop::begin_read(uint64_t source, uint32_t source_slot, uint64_t to, uint32_t bytes,
                          Read& read) {
  std::unique_lock lock(state_->mutex);
  const auto found = state_->sources.find(source);
  if (found == state_->sources.end()) return false;
  const RemoteRing remote = found->second;
  lock.unlock();
  if (source_slot >= remote.slots || bytes > remote.slot_bytes) return false;
  const uint64_t from = remote.address + uint64_t{source_slot} * remote.slot_bytes;
  if (reads_.empty()) active_ns_ = read.began_ns;
  reads_.emplace(++tickets_, std::move(read));
  reader_.begin(tickets_, remote, from, state_->memory->address() + to, bytes);
  return true;
}

void ReadLoop::collect_reads() {
  ended_.clear();
  reader_.collect(ended_);
  const int64_t now = now_ns();
  for (const auto& [ticket, well] : ended_) {
    if (auto read = reads_.extract(ticket)) {
      end_read(read.mapped(), well ? ReadCommand::kDone : ReadCommand::kUnread);
      active_ns_ = now;
    }
  }
  while (!reads_.empty() && now >= reads_.begin()->second.began_ns + state_->read_timeout_ns) {
    auto read = reads_.extract(reads_.begin());
    reader_.abandon(read.key());
    end_read(read.mapped(), ReadCommand::kLate);
  }
}

void ReadLoop::end_read(Read& read, ReadCommand::State outcome) {
  const bool well = outcome == ReadCommand::kDone;
  if (read.trial) return read.trial->set_value(well);
  slots_[read.slot].phase = Phase::kRead;
  if (well) return;
  slots_[read.slot].unsettled = true;
  finish(read.slot, outcome);
}

// Returns whether the slot has gone on to its next phase.
bool ReadLoop::advance(uint32_t index) {
  Slot& slot = slots_[index];
  if (slot.phase == Phase::kReading || (slot.end && !slot.end->reached())) return false;
  std::byte* const frame = state_->at(ring_.incoming_at(index));
  if (slot.phase == Phase::kUnpacking) {
    cache_.end_write(slot.lease);
    finish(index, ReadCommand::kDone);
  } else if (slot.phase == Phase::kSumming) {
    // The stream runs the unpacking before the next copy to the spare slot.
    if (slot.unsettled) spare_in_use_ = false;
    slot.checked = stream_->checksum(index) == slot.checksum;
    slot.checked ? unpack(index) : finish(index, ReadCommand::kDamaged);
  } else if (slot.unsettled) {
    if (std::exchange(spare_in_use_, true)) return false;
    const Copy whole{state_->at(ring_.spare_at()), reinterpret_cast<uintptr_t>(frame), slot.bytes,
                     1, 0};
    stream_->pack({&whole, 1}, index);
    slot.phase = Phase::kSumming;
    slot.end = stream_.record();
  } else if (slot.checked) {
    unpack(index);
  } else {
    stream_->sum(reinterpret_cast<uintptr_t>(frame), slot.bytes, index);
    slot.phase = Phase::kSumming;
    slot.end = stream_.record();
  }
  return true;
}

void ReadLoop::unpack(uint32_t index) {
  Slot& slot = slots_[index];
  cache_.begin_write(slot.lease);
  slot.phase = Phase::kUnpacking;
  copies_.clear();
  if (cache_.holds(slot.lease)) {
    const uint64_t frame = slot.unsettled ? ring_.spare_at() : ring_.incoming_at(index);
    cache_.locate(ring_.command(Direction::kToDevice, index), state_->at(frame + slot.from),
                  slot.bytes - slot.from, copies_);
  }
  if (!copies_.empty()) stream_->unpack(copies_);
  slot.end = stream_.record();
}

void ReadLoop::finish(uint32_t index, ReadCommand::State outcome) {
  slots_[index].phase = Phase::kIdle;
  slots_[index].end.reset();
  busy_.remove(index);
  ring_.command(Direction::kToDevice, index).finished_ns = now_ns();
  ring_.read_command(index).state.store(outcome);
  cache_.progress->wake();
}

int64_t ReadLoop::sleep_ns() const {
  const auto on_device = [&](uint32_t index) { return slots_[index].phase != Phase::kReading; };
  if (std::ranges::any_of(busy_, on_device)) return kPollNsMin;
  if (reads_.empty()) return kSleepNs;
  const int64_t now = now_ns();
  if (reader_.needs_polling()) {
    return std::clamp((now - active_ns_) / kPollShare, kPollNsMin, kPollNsMax);
  }
  return std::max<int64_t>(reads_.begin()->second.began_ns + state_->read_timeout_ns - now, 0);
}

}  // namespace kvxferd
