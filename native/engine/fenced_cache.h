// An engine's own tensors, as the threads that copy for the daemon see them, with the fence around
// their blocks.
#pragma once

#include <array>
#include <memory>

#include "engine/tensors.h"
#include "shm/control_table.h"
#include "shm/device_progress.h"
#include "shm/ring.h"

namespace kvxferd {

class FencedCache {
 public:
  FencedCache(std::shared_ptr<Device> device, std::shared_ptr<ControlTable> control_table,
              std::shared_ptr<DeviceProgress> progress, Tensors tensors)
      : device(std::move(device)),
        progress(std::move(progress)),
        control_table_(std::move(control_table)),
        tensors_(std::move(tensors)) {}

  bool holds(Lease lease) const {
    return control_table_->entry(lease.entry).holds(lease.generation);
  }

  // Appends the copies between the command's runs and the buffer.
  void locate(const CopyCommand& command, std::byte* buffer, uint64_t room,
              std::vector<Copy>& out) const {
    const uint32_t count = std::min(command.run_count, CopyCommand::kRunsMax);
    for (const Run run : std::span(command.runs, count)) {
      const uint64_t bytes = run.all_bytes();
      if (bytes > room) throw std::out_of_range("the daemon asked for more than a slot holds");
      tensors_.locate(run, buffer, out);
      buffer += bytes;
      room -= bytes;
    }
  }

  // Around a copy into the blocks, which is to be made only if holds() is true in between. So we
  // count and then look, while the engine revokes and then looks. One sees the other.
  void begin_write(Lease lease) { writes_.at(lease.entry).fetch_add(1); }
  void end_write(Lease lease) {
    if (writes_[lease.entry].fetch_sub(1) == 1 && !holds(lease)) {
      control_table_->entry(lease.entry).announce_end();
    }
  }
  bool writes(uint32_t control_entry) const { return writes_.at(control_entry).load() > 0; }

  const std::shared_ptr<Device> device;
  const std::shared_ptr<DeviceProgress> progress;

 private:
  const std::shared_ptr<ControlTable> control_table_;
  const Tensors tensors_;
  std::array<std::atomic<uint32_t>, kControlEntryCount> writes_ = {};
};

}  // namespace kvxferd
