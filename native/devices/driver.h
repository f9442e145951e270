// What differs between the vendors. accelerator.cpp makes a Device of it.
#pragma once

#include <type_traits>
#include <vector>

#include "base/library.h"
#include "devices/device.h"

namespace kvxferd {

// Contiguous copies, as the parallel arrays that the vendors' batch calls take.
struct Runs {
  std::vector<void*> targets;
  std::vector<void*> sources;
  std::vector<size_t> sizes;
};

// Every other method is called between enter() and leave(), and throws if the vendor's call fails.
class Driver {
 public:
  using Event = void*;

  struct ThreadState {
    void* context;
    int capture_mode;
  };

  virtual ~Driver() = default;

  // Gives the thread the device's context, and the relaxed capture mode. In the default mode, a
  // query or a wait in any thread would ruin a graph that the engine is capturing.
  virtual ThreadState enter() = 0;
  virtual void leave(ThreadState before) noexcept = 0;

  virtual void pin(std::span<std::byte> memory) = 0;
  virtual void unpin(std::span<std::byte> memory) = 0;

  virtual Stream create_stream() = 0;
  virtual void destroy_stream(Stream stream) = 0;
  virtual bool capturing(Stream stream) = 0;

  virtual Event create_event() = 0;
  virtual void destroy_event(Event event) = 0;
  virtual void record(Event event, Stream stream) = 0;
  virtual bool reached(Event event) = 0;
  virtual void wait(Event event) = 0;

  virtual void copy(Stream stream, Direction direction, void* to, void* from, size_t bytes) = 0;
  // These two do not throw. False leaves the work to copy(), which reports whatever is really
  // wrong. Making a part of it twice does no harm.
  virtual bool try_batch(Stream stream, Direction direction, Runs& runs) = 0;
  virtual bool try_pitched(Stream stream, Direction direction, const Copy& copy) = 0;

 protected:
  // Throws, with the vendor's name for the status.
  [[noreturn]] virtual void fail(const char* call, int status) const = 0;

  template <typename... Args>
  void check(const Call<Args...>& call, std::type_identity_t<Args>... args) const {
    if (const int status = call(args...)) fail(call.name, status);
  }
};

std::shared_ptr<Device> make_accelerator(std::unique_ptr<Driver> driver);

}  // namespace kvxferd
