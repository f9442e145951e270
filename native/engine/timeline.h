// Tells the daemon what the engine has done, at the moment when its device has done it.
//
// Python reaches a layer long before the device does. So each call records an event, and a thread
// acts on the calls in order, each once its event is reached. No call waits for the device, and
// none fails with it: a fault goes to the device progress, and from then on nothing is reached. In
// a forked child no call does anything, since the device progress is the parent's.
#pragma once

#include <memory>
#include <optional>

#include "devices/device.h"
#include "engine/detached_threads.h"
#include "shm/device_progress.h"
#include "signals/signaller.h"

namespace kvxferd {

class Timeline {
 public:
  Timeline(std::shared_ptr<Device> device, std::shared_ptr<DeviceProgress> progress);
  ~Timeline() { close(0); }

  bool synchronous() const;
  const std::atomic<Interest>& interest() const;

  // A sequence number that the device progress passes when all that is queued on the stream now is
  // done: 0 if that is so already, and none if the stream is being captured.
  std::optional<uint64_t> record(Stream stream);

  void begin_step(uint64_t step, StepCounts counts = {});
  // Returns its sequence number, as record() does.
  std::optional<uint64_t> end_step(Stream stream, uint64_t step);
  // From the first call on, only this timeline may use the signaller.
  void layer_written(Stream stream, std::shared_ptr<Signaller> signaller, uint32_t layer);
  void attention(Stream stream, uint64_t step, uint32_t layer, bool starts);
  // The same. With a signaller, its one event also stands for layer_written().
  void written_and_attention(Stream stream, std::shared_ptr<Signaller> signaller, uint64_t step,
                             uint32_t layer, bool starts);
  // Sends a barrier when the steps so far are done, unless another has begun by then.
  void barrier(int queue, uint64_t attachment, uint64_t runs);

  bool close(int64_t timeout_ns);

 private:
  class Shared;

  const std::shared_ptr<Shared> shared_;
  DetachedThreads thread_;
};

}  // namespace kvxferd
