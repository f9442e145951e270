// The daemon's threads that listen to an engine. Each waits for its source and for nothing else.
#pragma once

#include <atomic>
#include <condition_variable>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "shm/control_table.h"
#include "signals/steps.h"

namespace kvxferd {

class QueueReader {
 public:
  // `attachment` is 0 for the queue of our own client. For a foreign sender's queue it is the
  // number in this attachment's barriers, which tells them from those of an earlier one.
  QueueReader(std::shared_ptr<Steps> steps, std::shared_ptr<ControlTable> control_table, int queue,
              uint64_t attachment);
  ~QueueReader() { close(); }

  // Stops reading. The queue itself stays.
  void close();
  // The errno with which reading has ended by itself, as when someone removed the queue, or 0.
  int error() const { return error_; }

 private:
  void run();
  bool take_next(int flags);
  void take(const LayerMessage& message, size_t bytes);

  const std::shared_ptr<Steps> steps_;
  const std::shared_ptr<ControlTable> control_table_;
  const int queue_;
  const uint64_t attachment_;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> error_ = 0;
  std::promise<void> stopped_;
  std::thread thread_;
};

// Polls FastDeploy's step and layer counters, only while a step is being followed.
class CounterReader {
 public:
  // Takes copies of the descriptors.
  CounterReader(std::shared_ptr<Steps> steps, int step_fd, int layer_fd);
  ~CounterReader() { close(); }

  // While the step counter shows `value`, the layer counter speaks of `step`.
  void follow(uint64_t step, int32_t value, int32_t first_layer);
  void unfollow(uint64_t step);
  void close();

 private:
  struct Target {
    uint64_t step;
    int32_t value;
    int32_t first_layer;
    int64_t layers_seen;
  };

  void run();
  void poll(Target& target);

  const std::shared_ptr<Steps> steps_;
  const Fd step_fd_;
  const Fd layer_fd_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Target> target_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace kvxferd
