// A device that is always late, behind the stand-ins for libcuda and libascendcl.
//
// Each stream is a thread. The engine's streams are later than those made through the vendor's
// API, so a copy that fails to wait for the engine overtakes it. The engine's device addresses are
// mapped without access. Whatever a real library would refuse, or quietly make synchronous, is
// refused.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace late {

enum class Status { kOk, kNotReady, kInvalid, kNoContext, kCapturing, kFault, kNoMemory };
enum class Direction { kToHost, kToDevice };

constexpr int kDeviceCount = 2;
constexpr size_t kPitchMax = 1 << 20;
constexpr size_t kMemoryBytes = size_t{8} << 30;

// Streams and events. Stream 0 is device 0's default stream.
using Handle = uintptr_t;

struct Run {
  uintptr_t host;
  uintptr_t device;
  size_t bytes;
};

// The calling thread's device, or -1 without a context.
int& current_device();
// Whether the calling thread may query and wait while a graph is captured.
bool& relaxed();

// Counts a call or an occasion for the tests, and tells whether they want it to go wrong.
bool refused(const char* call);

Status pin(void* memory, size_t bytes);
Status unpin(void* memory);
// After a refusal to pin it. Copies may use it all the same, and then return only when done.
void leave_pageable(void* memory, size_t bytes);

// This is ordinary host memory, so that a real fabric library can read it.
Status allocate(size_t bytes, uintptr_t* address);
Status free(uintptr_t address);
// Pinned, and within a kernel's reach.
Status allocate_host(size_t bytes, void** memory);
Status free_host(void* memory);

// After a failed copy or kernel, the device faults or else goes on as if nothing had happened.
Status create_stream(Handle* stream, bool stops_on_failure);
Status stop_on_failure(Handle stream);
Status destroy_stream(Handle stream);
Status is_capturing(Handle stream, bool* capturing);

Status create_event(Handle* event);
Status destroy_event(Handle event);
Status record(Handle event, Handle stream);
Status query(Handle event);
Status wait(Handle event);

// Queues all the runs, in a random order, or none. With `read_now`, it reads their sources at once.
Status copy(Handle stream, Direction direction, std::vector<Run> runs, bool read_now = false);

// What a kernel reaches. A call gives the place of some bytes, or throws.
class Memory {
 public:
  explicit Memory(int device) : device_(device) {}

  char* operator()(uintptr_t address, size_t bytes) {
    for (const auto& [start, end, place] : recent_) {
      if (address >= start && address < end && bytes <= end - address) {
        return place + (address - start);
      }
    }
    return find(address, bytes);
  }

 private:
  struct Range {
    uintptr_t start, end;
    char* place;
  };

  char* find(uintptr_t address, size_t bytes);

  int device_;
  Range recent_[2] = {};
};

// It fails by throwing, long after its launch.
using Kernel = std::function<void(Memory&)>;
Status launch(Handle stream, Kernel kernel);

// The runs of a pitched copy.
inline std::vector<Run> rows(Run first, size_t host_pitch, size_t device_pitch, size_t count) {
  std::vector<Run> runs;
  for (size_t row = 0; row < count; ++row) {
    runs.push_back({first.host + row * host_pitch, first.device + row * device_pitch, first.bytes});
  }
  return runs;
}

}  // namespace late
