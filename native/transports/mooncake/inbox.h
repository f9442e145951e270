// Where frames land that the reader, a process of its own, fetches from other daemons' outboxes.
//
// A transfer that has failed may still write. So a slot is used again only when its read has
// succeeded or was never begun, or when the reader that had the request has ended.
#pragma once

#include <mutex>

#include "transports/mooncake/descriptor.h"
#include "transports/mooncake/slots.h"

namespace kvxferd {

// The two messages on the reader's socket.
struct ReadRequest {
  uint32_t slot;
  uint32_t bytes;
  Place place;
};
struct ReadAnswer {
  enum Outcome : uint32_t { kFailed, kRead, kNotBegun };

  uint32_t slot;
  Outcome outcome;
};

class Inbox : public std::enable_shared_from_this<Inbox> {
 public:
  enum class State { kFree, kReading, kRead, kNotBegun, kFailed };

  explicit Inbox(std::shared_ptr<Mapping> memory)
      : slots_(std::move(memory)), reads_(slots_.count()) {}

  // Call only when any earlier reader has ended. Takes a copy of the descriptor.
  void use_reader(Workers& workers, int socket);
  // Fails the reads that have had no answer for so long. Returns whether the reader is to be
  // replaced: it is stuck, or failed reads hold too many slots.
  bool review(int64_t timeout_ns);

  // Returns the slot. The waiter is woken when the read has ended or, without one, to try again.
  std::optional<uint32_t> begin(const FrameDescriptor& frame,
                                const std::shared_ptr<Sleeper>& waiter, bool has_one);
  State state(uint32_t slot);
  const std::byte* data(uint32_t slot) const { return slots_.data(slot); }
  // The caller has no more use for the slot, in whatever state.
  void leave(uint32_t slot);

 private:
  class Answers;

  struct Read {
    bool at_rest() const { return state == State::kRead || state == State::kNotBegun; }

    State state = State::kFree;
    bool wanted = false;
    ReadRequest request = {};
    int64_t requested_ns = 0;
    std::weak_ptr<Sleeper> waiter = {};
  };

  void answered(const DataConnection& from, ReadAnswer answer);
  // These need the lock.
  void ask(Read& read);
  void end(Read& read, State state, Wakeups& wakeups);
  void free(Read& read, Wakeups& wakeups);

  std::mutex mutex_;
  FrameSlots slots_;
  std::vector<Read> reads_;
  std::optional<Fd> socket_;
  std::shared_ptr<DataConnection> answers_;
};

}  // namespace kvxferd
