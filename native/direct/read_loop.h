// The engine's thread that has incoming frames read into their slots, checks them there, and
// unpacks them into the blocks.
//
// Only unpacking counts as a write to the blocks, so the fence never waits for a library or a peer.
// No library promises that a read which failed, or was given up, has stopped writing. Such a slot
// stays *unsettled*: its later frames are first copied to the spare slot, which the library does
// not know, and are checked and unpacked from there.
#pragma once

#include <list>

#include "direct/direct_state.h"

namespace kvxferd {

class ReadLoop {
 public:
  explicit ReadLoop(std::shared_ptr<DirectState> state);

  // Returns false when the thread is to end.
  bool step();
  void end();

 private:
  enum class Phase { kIdle, kReading, kRead, kSumming, kUnpacking };

  // A copy of the slot's command, since the daemon can write that.
  struct Slot {
    Phase phase = Phase::kIdle;
    bool unsettled = false;
    bool checked = false;  // its frame has passed the checksum
    Lease lease = {};
    uint32_t bytes = 0, from = 0, checksum = 0;
    std::unique_ptr<DeviceEvent> end = {};
  };
  // Into a slot, or else a trial.
  struct Read {
    int64_t began_ns;
    uint32_t slot;
    std::optional<std::promise<bool>> trial;
  };

  void take_commands();
  void take_command(uint32_t index);
  void take_trials();
  bool begin_read(uint64_t source, uint32_t source_slot, uint64_t to, uint32_t bytes, Read& read);
  void collect_reads();
  void end_read(Read& read, ReadCommand::State outcome);
  bool advance(uint32_t index);
  void unpack(uint32_t index);
  void finish(uint32_t index, ReadCommand::State outcome);
  int64_t sleep_ns() const;

  const std::shared_ptr<DirectState> state_;
  FencedCache& cache_;
  const DirectRing& ring_;
  Reader& reader_;
  const PackingStream stream_;
  std::vector<Slot> slots_;
  std::list<uint32_t> busy_;        // the slots that are not idle, oldest first
  std::map<uint64_t, Read> reads_;  // by their tickets, which rise
  uint64_t tickets_ = 0;
  bool spare_in_use_ = false;
  int64_t active_ns_ = 0;  // when a read last began or ended
  std::vector<Reader::Ended> ended_;
  std::vector<Copy> copies_;
};

}  // namespace kvxferd
