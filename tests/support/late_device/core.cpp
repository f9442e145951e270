#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "state.h"

namespace late {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kEngineDelay = 3ms, kCopyDelay = 500us;
// The time over which the runs of one call land.
constexpr Clock::duration kCopySpread = 300us;

bool stalled(const Stream& stream) {
  return stream.engine ? stream.stalled : state().copies_stalled;
}

bool blocked(const Stream& stream, const Operation& next) {
  return (next.held && stalled(stream)) || (next.after && *next.after == Status::kNotReady);
}

void serve(std::shared_ptr<Stream> stream) {
  State& s = state();
  Lock lock(s.mutex);
  auto& queue = stream->queue;
  while (!(stream->destroyed && queue.empty())) {
    if (queue.empty() || blocked(*stream, queue.front())) {
      s.changed.wait(lock);
    } else if (const auto due = queue.front().due; Clock::now() < due) {
      s.changed.wait_until(lock, due);
    } else {
      const Operation operation = std::move(queue.front());
      queue.pop_front();
      if (operation.run) operation.run();
      if (operation.completion) *operation.completion = Status::kOk;
      if (operation.completion || queue.empty()) s.changed.notify_all();
    }
  }
}

void report(const char* misuse) {
  if (state().misuse.empty()) state().misuse = misuse;
}

Status ready() {
  if (current_device() < 0) return Status::kNoContext;
  return state().broken ? Status::kFault : Status::kOk;
}

Stream* find_stream(Handle handle) {
  const auto found = state().streams.find(handle);
  const bool ours = found != state().streams.end() && found->second->device == current_device();
  return ours ? found->second.get() : nullptr;
}

Event* find_event(Handle handle) {
  const auto found = state().events.find(handle);
  const bool ours = found != state().events.end() && found->second.device == current_device();
  return ours ? &found->second : nullptr;
}

Status accepts_work(const Stream* stream) {
  if (const Status status = ready(); status != Status::kOk) return status;
  if (stream == nullptr) return Status::kInvalid;
  if (!stream->capturing) return Status::kOk;
  report("work was added to the engine's graph");
  return Status::kCapturing;
}

// Counts what the copier pays for each frame.
Status count_queued(const Stream* stream) {
  const Status status = accepts_work(stream);
  if (status == Status::kOk && !stream->engine) ++state().calls["queued"];
  return status;
}

void fail_late(const Stream& stream) {
  ++state().calls["late_failure"];
  if (stream.stops_on_failure) break_device();
}

void move_bytes(Run run, Direction direction, const Stream& stream, const std::string& early) {
  char* const there = backing(run.device, run.bytes, stream.device);
  char* const here = reinterpret_cast<char*>(run.host);
  if (there == nullptr) return report("device memory was freed under a copy");
  if (!is_pinned(run.host, run.bytes) && !is_pageable(run.host, run.bytes)) {
    return report("host memory was unpinned under a copy");
  }
  if (state().refused.contains("copy_lands")) return fail_late(stream);
  const bool to_host = direction == Direction::kToHost;
  const char* const source = !early.empty() ? early.data() : to_host ? there : here;
  std::memcpy(to_host ? here : there, source, run.bytes);
}

}  // namespace

State& state() {
  static State* const state = new State;  // never destroyed: its threads run until the exit
  return *state;
}

int& current_device() {
  thread_local int device = -1;
  return device;
}

bool& relaxed() {
  thread_local bool relaxed = false;
  return relaxed;
}

void start_stream(Handle handle, int device, bool engine) {
  const auto stream = std::make_shared<Stream>(Stream{device, engine});
  state().streams[handle] = stream;
  std::thread(serve, stream).detach();
}

void enqueue(Stream& stream, std::function<void()> run, Completion completion,
             Clock::duration extra_delay) {
  const auto due = Clock::now() + (stream.engine ? kEngineDelay : kCopyDelay) + extra_delay;
  if (stream.queue.empty()) state().changed.notify_all();
  stream.queue.push_back({due, stalled(stream), std::move(run), std::move(completion)});
}

// For the calls that are unsafe while any thread captures a graph.
Status ready_for_unsafe_call() {
  if (state().captures > 0 && !relaxed()) {
    report("a call outside the relaxed mode ruined a capture");
    return Status::kCapturing;
  }
  return ready();
}

// Queued copies are lost, and every event under way fails for good. The engine's writes go on, so
// that a test knows what the memory holds afterwards.
void break_device() {
  state().broken = true;
  for (const auto& [handle, stream] : state().streams) {
    for (Operation& operation : stream->queue) {
      if (operation.completion) *std::exchange(operation.completion, nullptr) = Status::kFault;
    }
    if (!stream->engine) stream->queue.clear();
  }
  state().changed.notify_all();
}

bool refused(const char* call) {
  const Lock lock(state().mutex);
  ++state().calls[call];
  return state().refused.contains(call);
}

Status create_stream(Handle* stream, bool stops_on_failure) {
  const Lock lock(state().mutex);
  if (const Status status = ready(); status != Status::kOk) return status;
  start_stream(*stream = state().next_handle++, current_device(), false);
  find_stream(*stream)->stops_on_failure = stops_on_failure;
  return Status::kOk;
}

Status stop_on_failure(Handle handle) {
  const Lock lock(state().mutex);
  Stream* const stream = find_stream(handle);
  if (stream == nullptr || std::exchange(stream->stops_on_failure, true)) return Status::kInvalid;
  return Status::kOk;
}

Status destroy_stream(Handle handle) {
  const Lock lock(state().mutex);
  Stream* const stream = find_stream(handle);
  if (stream == nullptr || stream->engine) {
    report("a stream was destroyed twice, or by another than its owner");
    return Status::kInvalid;
  }
  stream->destroyed = true;
  state().streams.erase(handle);
  state().changed.notify_all();
  return ready();
}

Status is_capturing(Handle handle, bool* capturing) {
  const Lock lock(state().mutex);
  if (const Status status = ready(); status != Status::kOk) return status;
  const Stream* const stream = find_stream(handle);
  if (stream == nullptr) return Status::kInvalid;
  *capturing = stream->capturing;
  return Status::kOk;
}

Status create_event(Handle* event) {
  const Lock lock(state().mutex);
  if (const Status status = ready(); status != Status::kOk) return status;
  *event = state().next_handle++;
  // Until it is recorded, an event counts as complete.
  state().events[*event] = {current_device(), std::make_shared<Status>(Status::kOk)};
  return Status::kOk;
}

Status destroy_event(Handle event) {
  const Lock lock(state().mutex);
  if (find_event(event) == nullptr) return Status::kInvalid;
  state().events.erase(event);
  return ready();
}

Status record(Handle event_handle, Handle stream_handle) {
  const Lock lock(state().mutex);
  Stream* const stream = find_stream(stream_handle);
  Event* const event = find_event(event_handle);
  ++state().calls[stream && stream->engine ? "engine_record" : "record"];
  if (const Status status = count_queued(stream); status != Status::kOk) return status;
  if (event == nullptr) return Status::kInvalid;
  event->completion = std::make_shared<Status>(Status::kNotReady);
  enqueue(*stream, nullptr, event->completion);
  return Status::kOk;
}

Status query(Handle handle) {
  const Lock lock(state().mutex);
  if (const Status status = ready_for_unsafe_call(); status != Status::kOk) return status;
  const Event* const event = find_event(handle);
  return event ? *event->completion : Status::kInvalid;
}

Status wait(Handle handle) {
  Lock lock(state().mutex);
  if (const Status status = ready_for_unsafe_call(); status != Status::kOk) return status;
  const Event* const event = find_event(handle);
  if (event == nullptr) return Status::kInvalid;
  const Completion completion = event->completion;
  state().changed.wait(lock, [&] { return *completion != Status::kNotReady; });
  return *completion;
}

Status copy(Handle handle, Direction direction, std::vector<Run> runs, bool read_now) {
  Lock lock(state().mutex);
  Stream* const stream = find_stream(handle);
  if (const Status status = count_queued(stream); status != Status::kOk) return status;
  bool pageable = false;
  for (const Run& run : runs) {
    pageable |= is_pageable(run.host, run.bytes);
    const bool known = is_pinned(run.host, run.bytes) || is_pageable(run.host, run.bytes);
    if (!known || !backing(run.device, run.bytes, stream->device) || run.bytes == 0) {
      return Status::kInvalid;
    }
  }
  state().calls["piece"] += runs.size();
  std::shuffle(runs.begin(), runs.end(), state().random);
  for (size_t i = 0; i < runs.size(); ++i) {
    const Run run = runs[i];
    const char* const source = direction == Direction::kToHost
                                   ? backing(run.device, run.bytes, stream->device)
                                   : reinterpret_cast<char*>(run.host);
    const auto move = [run, direction, stream, early = std::string(source, read_now * run.bytes)] {
      move_bytes(run, direction, *stream, early);
    };
    enqueue(*stream, move, nullptr, kCopySpread * i / runs.size());
  }
  if (!pageable) return Status::kOk;
  const Completion completion = std::make_shared<Status>(Status::kNotReady);
  enqueue(*stream, nullptr, completion);
  state().changed.wait(lock, [&] { return *completion != Status::kNotReady; });
  return *completion;
}

Status launch(Handle handle, Kernel kernel) {
  const Lock lock(state().mutex);
  Stream* const stream = find_stream(handle);
  if (const Status status = count_queued(stream); status != Status::kOk) return status;
  enqueue(*stream, [stream, kernel = std::move(kernel)] {
    try {
      Memory memory(stream->device);
      if (!state().refused.contains("kernel_writes")) kernel(memory);
    } catch (const std::runtime_error&) {
      fail_late(*stream);
    }
  });
  return Status::kOk;
}

}  // namespace late
