// One rank's copies to and from the prefix pool.
//
// A save is an outbound stream whose outlet this is, and a load is an inbound stream that this
// feeds. So both are fenced, staged and counted as transfers between daemons are.
#pragma once

#include <deque>
#include <memory>
#include <unordered_map>

#include "dataplane/outbound.h"
#include "prefix/load_queue.h"

namespace kvxferd {

class PoolCopier final : public Outlet, public std::enable_shared_from_this<PoolCopier> {
 public:
  explicit PoolCopier(std::shared_ptr<AttachedRank> rank) : rank_(std::move(rank)) {}

  // From Python. Closing the stream fences the entries too. A save reports kSaved under its `id`.
  void save(uint64_t id, const std::shared_ptr<Outbound>& stream, Plan plan, PoolEntries entries);
  void forget_save(uint64_t id);
  void load(std::shared_ptr<Inbound> stream, PoolEntries entries,
            uint32_t layers_present = UINT32_MAX);
  void supply(const Inbound& stream, uint32_t layers_present);

  // For the rank's thread. Makes a copy or two and returns true, or lowers `due_ns` to when it may
  // have one to make.
  bool turn(int64_t& due_ns);

  // The rest needs the rank's lock.

  void enqueue(std::shared_ptr<Outbound> stream, Wakeups& wakeups) override;
  uint64_t frame_bytes_max() const override { return kCopyBytesMax; }
  bool has_loads() const { return !loads_.empty(); }
  void clear();

 private:
  // Small enough that a window's end, or a layer that the engine waits for, is soon noticed.
  static constexpr uint64_t kCopyBytesMax = 1 << 20;

  struct Save {
    PoolEntries entries;
    uint64_t missing_bytes;
  };
  // Chosen bytes of a load, until the rate limit and the ring have let them go.
  struct Pending {
    std::shared_ptr<Load> load;
    bool awaited;
    int64_t due_ns;
    std::vector<Piece> pieces;
    std::vector<Run> runs;
    Delivery delivery;
  };

  bool choose_load(int64_t& due_ns);
  bool load_turn(int64_t& due_ns);
  bool save_turn();

  const std::shared_ptr<AttachedRank> rank_;
  std::unordered_map<uint64_t, std::shared_ptr<Save>> saves_;
  std::deque<std::shared_ptr<Outbound>> ready_saves_;
  LoadQueue loads_;

  // The rank's thread only.
  Pending pending_{};
  Draft draft_;
  std::vector<Run> runs_;
  Selection scratch_;
};

}  // namespace kvxferd
