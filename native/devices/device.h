// What the engine's native threads need from an accelerator. Any thread may call any method, and
// finds its own device context unchanged afterwards. A failure is a std::runtime_error that names
// the vendor's call and its error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace kvxferd {

// The vendor's handle.
using Stream = uintptr_t;

enum class Direction { kToHost, kToDevice };

// `rows` runs of `bytes`: back to back in pinned host memory, and `pitch` apart on the device.
// With several rows, pitch > bytes.
struct Copy {
  std::byte* host;
  uintptr_t device;
  size_t bytes;
  size_t rows;
  size_t pitch;
};

inline size_t bytes_of(std::span<const Copy> copies) {
  size_t bytes = 0;
  for (const Copy& copy : copies) bytes += copy.bytes * copy.rows;
  return bytes;
}

// One point in one stream. It is recorded once, so it never stands for an earlier or later point.
class DeviceEvent {
 public:
  virtual ~DeviceEvent() = default;

  virtual bool reached() = 0;
  virtual void wait() = 0;
};

// Memory on the device, in one piece that a network card can register. It keeps the device alive.
class DeviceMemory {
 public:
  virtual ~DeviceMemory() = default;

  virtual uintptr_t address() const = 0;
};

// Moves a frame between the engine's tensors and DeviceMemory, on one stream and for one thread.
// A copy's `host` is here an address in that memory, and a call's copies lie back to back there.
// It keeps the device alive, and is destroyed only when its stream is idle.
class Packer {
 public:
  static constexpr uint32_t kChecksumsMax = 256;

  virtual ~Packer() = default;

  // These two leave the checksum of the frame's bytes under `index`.
  virtual void pack(std::span<const Copy> copies, uint32_t index) = 0;
  virtual void sum(uintptr_t address, size_t bytes, uint32_t index) = 0;
  virtual void unpack(std::span<const Copy> copies) = 0;
  // Once an event that was recorded after the call has been reached.
  virtual uint32_t checksum(uint32_t index) = 0;
};

// A feature that the device goes without, and so is slower. FEATURES in protocol/client.py has the
// names. The fix is a sentence.
struct Fallback {
  std::string feature;
  std::string cause;
  std::string fix;
};

class Device {
 public:
  virtual ~Device() = default;

  // Whether work is finished by the time its call returns, so that events need no waiting for.
  virtual bool synchronous() const = 0;

  // The memory is whole pages. If it cannot be pinned, copies of it become a fallback.
  virtual void pin(std::span<std::byte> memory) = 0;
  virtual void unpin(std::span<std::byte> memory) noexcept = 0;

  // A stream that waits for no other, the default stream included. To pack its copies, it gets a
  // few MiB of the device's memory, and may wait for the device.
  virtual Stream create_stream() = 0;
  // The same without packing, for events or for a Packer.
  virtual Stream create_plain_stream() { return create_stream(); }
  virtual void destroy_stream(Stream stream) noexcept = 0;

  // A handle for record() alone, if the engine's framework submits its work from a task queue on
  // the host. The event then goes through the calling thread's queue too, and overtakes nothing.
  virtual std::optional<Stream> behind_task_queue(Stream) const { return std::nullopt; }

  // Null if the stream is being captured into a graph, where nothing runs. The event keeps the
  // device alive.
  virtual std::unique_ptr<DeviceEvent> record(Stream stream) = 0;

  // Queues the copies, which run in any order. Those to the device may read the host's bytes from
  // now on. After a failure, some may be queued.
  virtual void copy(Stream stream, Direction direction, std::span<const Copy> copies) = 0;

  // Since the device was opened: the first for each feature and fix.
  virtual std::vector<Fallback> fallbacks() const { return {}; }

  // These four serve the direct path. The first two also name the fix when they throw.
  virtual std::unique_ptr<DeviceMemory> allocate(size_t bytes) = 0;
  virtual std::unique_ptr<Packer> open_packer(Stream stream) = 0;
  // Two devices can check each other's frames only if this is equal.
  virtual std::string checksum_name() const = 0;
  // Calls `body` with the device's context current, for a library that uses the device itself.
  virtual void enter(const std::function<void()>& body) = 0;
};

std::shared_ptr<Device> open_cpu();
// `library` is the vendor's, and is loaded only now.
std::shared_ptr<Device> open_cuda(const std::string& library, int index);
// `operators` is CANN's library of those, and `framework` is torch_npu's. It can do without both.
std::shared_ptr<Device> open_npu(const std::string& library, int index,
                                 const std::string& operators, const std::string& framework);

}  // namespace kvxferd
