// A device that is always late, behind the stand-ins for libcuda and libascendcl.
//
// Each stream is a thread. The engine's streams are later than those made through the vendor's
// API, so a copy that fails to wait for the engine overtakes it. Device addresses are mapped
// without access, and whatever a real library would refuse, or quietly make synchronous, is
// refused.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace late {

enum class Status { kOk, kNotReady, kInvalid, kNoContext, kCapturing, kFault };
enum class Direction { kToHost, kToDevice };

constexpr int kDeviceCount = 2;
constexpr size_t kPitchMax = 1 << 20;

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

// Counts a call for the tests, and tells whether they want it refused as unsupported.
bool refused(const char* call);

Status pin(void* memory, size_t bytes);
Status unpin(void* memory);

Status create_stream(Handle* stream);
Status destroy_stream(Handle stream);
Status is_capturing(Handle stream, bool* capturing);

Status create_event(Handle* event);
Status destroy_event(Handle event);
Status record(Handle event, Handle stream);
Status query(Handle event);
Status wait(Handle event);

// Queues all the runs, in a random order, or none.
Status copy(Handle stream, Direction direction, std::vector<Run> runs);

// The runs of a pitched copy.
inline std::vector<Run> rows(Run first, size_t host_pitch, size_t device_pitch, size_t count) {
  std::vector<Run> runs;
  for (size_t row = 0; row < count; ++row) {
    runs.push_back({first.host + row * host_pitch, first.device + row * device_pitch, first.bytes});
  }
  return runs;
}

}  // namespace late
