// The engine's side of the test device, and the tests' levers. library.py calls these.
#include <sys/mman.h>

#include <cstring>
#include <utility>

#include "state.h"

using namespace late;

namespace {

template <typename Change>
void change(Change body) {
  const Lock lock(state().mutex);
  body(state());
  state().changed.notify_all();
}

}  // namespace

extern "C" {

uintptr_t late_allocate(size_t bytes, int device) {
  // One byte more, so that two allocations never touch.
  void* const area = mmap(nullptr, bytes + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const auto address = reinterpret_cast<uintptr_t>(area);
  const auto allocation = std::make_shared<Allocation>(device, bytes);
  change([&](State& s) { s.allocations[address] = allocation; });
  return address;
}

// The addresses stay reserved, so that a stale one never leads to other memory.
void late_free(uintptr_t address) {
  change([&](State& s) { s.allocations.erase(address); });
}

void late_read(uintptr_t address, char* out) {
  const Lock lock(state().mutex);
  const Allocation& allocation = *state().allocations.at(address);
  std::memcpy(out, allocation.bytes, allocation.size);
}

void late_write(Handle handle, uintptr_t address, size_t offset, const char* data, size_t bytes) {
  const Lock lock(state().mutex);
  Stream& stream = *state().streams.at(handle);
  if (stream.capturing) return;
  enqueue(stream, [to = state().allocations.at(address), offset, from = std::string(data, bytes)] {
    std::memcpy(to->bytes + offset, from.data(), from.size());
  });
}

// Makes one of the engine's streams, unless it exists.
void late_open_stream(Handle handle, int device) {
  const Lock lock(state().mutex);
  if (!state().streams.contains(handle)) start_stream(handle, device, true);
}

void late_synchronize(Handle handle) {
  Lock lock(state().mutex);
  const auto stream = state().streams.at(handle);
  state().changed.wait(lock, [&] { return stream->queue.empty(); });
}

// Makes `waiter` run nothing more until `other` has run what it has now.
void late_order(Handle waiter, Handle other) {
  const Lock lock(state().mutex);
  const Completion completion = std::make_shared<Status>(Status::kNotReady);
  enqueue(*state().streams.at(other), nullptr, completion);
  Stream& stream = *state().streams.at(waiter);
  enqueue(stream, nullptr);
  stream.queue.back().after = completion;
}

void late_stall(Handle stream, bool on) {
  change([&](State& s) { s.streams.at(stream)->stalled = on; });
}

void late_stall_copies(bool on) {
  change([&](State& s) { s.copies_stalled = on; });
}

// Lets the copies that are queued now run, while later ones stall.
void late_release_copies() {
  change([](State& s) {
    for (const auto& [handle, stream] : s.streams) {
      for (Operation& operation : stream->queue) operation.held &= stream->engine;
    }
  });
}

void late_capture(Handle stream, bool on) {
  change([&](State& s) {
    s.streams.at(stream)->capturing = on;
    s.captures += on ? 1 : -1;
  });
}

void late_break(bool on) {
  change([&](State& s) { on ? break_device() : void(s.broken = false); });
}

// Readies the device for the next test, and tells whether this one has left it at fault.
bool late_reset() {
  const Lock lock(state().mutex);
  state().pageable.clear();
  return std::exchange(state().broken, false);
}

void late_refuse(const char* call, bool on) {
  change([&](State& s) { on ? void(s.refused.insert(call)) : void(s.refused.erase(call)); });
}

size_t late_calls(const char* call) {
  const Lock lock(state().mutex);
  return state().calls[call];
}

const char* late_take_misuse() {
  thread_local std::string taken;
  change([&](State& s) { taken = std::exchange(s.misuse, {}); });
  return taken.c_str();
}

void late_set_device(int device) { current_device() = device; }
int late_device() { return current_device(); }
bool late_relaxed() { return relaxed(); }

}  // extern "C"
