// One rank's receive: writes checked frames into its blocks and counts every byte.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "transfer/coverage.h"
#include "transfer/frame.h"
#include "transfer/link.h"
#include "transfer/plan.h"

namespace kvxferd {

// A frame that has passed its checksum, with the memory that its KV lies in.
struct Delivery {
  uint64_t link;
  uint64_t attempt;
  std::span<const Piece> pieces;
  const std::byte* source;
  std::span<const Run> source_runs;
  const Cell* sender_cell;  // by reference: says whether the sender still owns those runs
};

class Inbound : public std::enable_shared_from_this<Inbound> {
 public:
  Inbound(std::shared_ptr<Hub> hub, uint64_t id, std::shared_ptr<Pool> pool, uint32_t cell,
          uint64_t ticket, BlockTable table, Plan plan);

  // Takes frames from this link. Of several, the first to deliver is the only one heard.
  void listen(const std::shared_ptr<Link>& link);
  // The fence: on return nothing writes the blocks. Returns whether every byte had arrived.
  bool close();
  Progress progress() const;

  // For lanes; both take the hub's lock. `runs` is scratch space.
  void deliver(const Delivery& delivery, std::vector<Run>& runs);
  void reject(EventKind kind, const std::string& detail);

 private:
  enum class Verdict { kWrite, kStale, kInvalid };

  Verdict admit(const Delivery& delivery, std::vector<Run>& runs,
                std::unique_lock<std::mutex>& lock);
  void begin_attempt(uint64_t attempt);
  bool count(std::span<const Piece> pieces, Cell& cell);
  bool accepting() const { return pool_ && !reported_; }

  const std::shared_ptr<Hub> hub_;
  const uint64_t id_;
  std::shared_ptr<Pool> pool_;  // null once closed
  const uint32_t cell_;
  const uint64_t ticket_;
  const BlockTable table_;
  const Plan plan_;
  std::vector<std::weak_ptr<Link>> links_;

  uint64_t source_link_ = 0;
  uint64_t attempt_ = 0;
  std::vector<Coverage> admitted_;       // per layer and plane
  std::vector<uint64_t> missing_bytes_;  // per layer, until they are written
  uint32_t missing_layers_;
  uint32_t writers_ = 0;
  bool reported_ = false;
  int64_t moved_ns_;
};

}  // namespace kvxferd
