// What differs between the vendors. accelerator.cpp makes a Device of it.
#pragma once

#include <mutex>
#include <optional>
#include <type_traits>
#include <vector>

#include "base/library.h"
#include "devices/device.h"

namespace kvxferd {

class Packing;

// Contiguous copies, as the parallel arrays that the vendors' batch calls take.
struct Runs {
  std::vector<void*> targets;
  std::vector<void*> sources;
  std::vector<size_t> sizes;
};

// A failure that the user can mend.
struct Lack : std::runtime_error {
  Lack(std::string cause, std::string fix)
      : runtime_error(cause + ". " + fix), cause(std::move(cause)), fix(std::move(fix)) {}

  std::string cause, fix;
};

// Its virtual methods are called between enter() and leave(), unless they are const, and throw if
// the vendor's call fails.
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

  // Throws a Lack.
  virtual void pin(std::span<std::byte> memory) = 0;
  virtual void unpin(std::span<std::byte> memory) = 0;

  // 0 if the device has too little left.
  virtual uintptr_t allocate(size_t bytes) = 0;
  virtual void free(uintptr_t address) noexcept = 0;
  // Pinned. A CUDA kernel finds it at the same address.
  virtual std::byte* allocate_host(size_t bytes) = 0;
  virtual void free_host(std::byte* memory) noexcept = 0;
  // Of memory that a network card registers.
  virtual size_t registered_alignment() const = 0;

  virtual Stream create_stream() = 0;
  virtual void destroy_stream(Stream stream) = 0;
  virtual bool capturing(Stream stream) = 0;

  virtual Event create_event() = 0;
  virtual void destroy_event(Event event) = 0;
  virtual void record(Event event, Stream stream) = 0;
  virtual bool reached(Event event) = 0;
  // It does not spin.
  virtual void wait(Event event) = 0;

  // A framework may submit its operators from a queue on the host. A task runs behind those that
  // the calling thread has put there, unless the queue fails.
  virtual bool has_task_queue() const { return false; }
  virtual void enqueue(const std::function<void()>& task) const { task(); }

  virtual void copy(Stream stream, Direction direction, void* to, void* from, size_t bytes) = 0;
  // These two do not throw. False leaves the work to copy(), which reports whatever is really
  // wrong. Making a part of it twice does no harm. `lack` is set if the library is to blame.
  virtual bool try_batch(Stream stream, Direction direction, Runs& runs,
                         std::optional<Lack>& lack) = 0;
  virtual bool try_pitched(Stream stream, Direction direction, const Copy& copy,
                           std::optional<Lack>& lack) = 0;

  // It keeps so many checksums.
  virtual std::unique_ptr<Packing> open_packing(Stream stream, uint32_t checksums) = 0;
  virtual std::string checksum_name() const = 0;
  // Pieces of this size on average are copied about as fast as one contiguous piece.
  virtual size_t large_piece_bytes() const = 0;

  // With the vendor's name for the status.
  virtual std::string describe(const char* call, int status) const = 0;

  [[noreturn]] void fail(const char* call, int status) const {
    throw std::runtime_error(describe(call, status));
  }

  template <typename... Args>
  void check(const Call<Args...>& call, std::type_identity_t<Args>... args) const {
    if (const int status = call(args...)) fail(call.name, status);
  }

  // In as few calls as the library allows, and with no kernel.
  void copy_plainly(Stream stream, Direction direction, std::span<const Copy> copies);
  void synchronize(Stream stream);

  void note(const char* feature, const Lack& lack);
  std::vector<Fallback> fallbacks() const;

 private:
  void submit(Stream stream, Direction direction, Runs runs);

  mutable std::mutex fallbacks_mutex_;
  std::vector<Fallback> fallbacks_;
};

// Holds the device's context for as long as it lives: for one call, if it is a temporary.
class Entered {
 public:
  explicit Entered(Driver& driver) : driver_(driver), before_(driver.enter()) {}
  Entered(const Entered&) = delete;
  ~Entered() { driver_.leave(before_); }

  Driver* operator->() const { return &driver_; }

 private:
  Driver& driver_;
  Driver::ThreadState before_;
};

// Calls `body` with the context, to give something back.
template <typename Body>
void release(Driver& driver, Body body) noexcept {
  try {
    const Entered entered(driver);
    body();
  } catch (const std::runtime_error&) {
    // The device has faulted or been shut down, and the resource goes with its context.
  }
}

std::shared_ptr<Device> make_accelerator(std::unique_ptr<Driver> driver);

}  // namespace kvxferd
