// What core.cpp and memory.cpp, which serve the vendors' calls, share with controls.cpp.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <utility>

#include "core.h"

namespace late {

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

// The outcome of one record. A wait keeps the one it began with.
using Completion = std::shared_ptr<Status>;

struct Operation {
  Clock::time_point due;
  bool held;  // queued during a stall
  std::function<void()> run;
  Completion completion;
  Completion after{};  // a point of another stream
};

struct Stream {
  int device;
  bool engine;
  bool stops_on_failure = true;
  bool stalled = false;
  bool capturing = false;
  bool destroyed = false;
  std::deque<Operation> queue{};
};

struct Event {
  int device;
  Completion completion;
};

struct Allocation {
  Allocation(int device, size_t size);
  Allocation(const Allocation&) = delete;
  ~Allocation();

  const int device;
  const size_t size;
  char* const bytes;
};

// One mutex guards it all, and operations run under it.
struct State {
  std::mutex mutex;
  std::condition_variable changed;
  Handle next_handle = 0x1000;
  std::map<Handle, std::shared_ptr<Stream>> streams;
  std::map<Handle, Event> events;
  std::map<uintptr_t, std::shared_ptr<Allocation>> allocations;
  std::map<uintptr_t, size_t> pinned, pageable, mapped;
  bool copies_stalled = false;
  bool broken = false;
  int captures = 0;
  std::minstd_rand random;
  std::map<std::string, size_t> calls;
  std::set<std::string> refused;
  std::string misuse;  // the first that a real device would not have reported to the caller
};

State& state();

// The caller of these holds the mutex.
Status ready_for_unsafe_call();
void break_device();
bool is_pinned(uintptr_t address, size_t bytes);
bool is_pageable(uintptr_t address, size_t bytes);
void start_stream(Handle handle, int device, bool engine);
void enqueue(Stream& stream, std::function<void()> run, Completion completion = nullptr,
             Clock::duration extra_delay = {});
// Where a run of device memory really is, or null.
char* backing(uintptr_t address, size_t bytes, int device);

}  // namespace late
