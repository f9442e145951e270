#include "dataplane/worker.h"

#include <sched.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <optional>
#include <stdexcept>

namespace kvxferd {

namespace {
// Further spare buffers are kept only so long. A new one costs more in page faults than its frame.
constexpr size_t kSpareBuffersKept = 4;
constexpr int64_t kSpareNs = 500'000'000;
constexpr int kEventsPerWait = 64;
constexpr int64_t kInlineNsMax = 500'000;

thread_local InlineTurns* inline_turns = nullptr;
thread_local std::optional<Wakeups> held_wakeups;
thread_local bool holding = false;
}  // namespace

void hold_wakeups() {
  if (!std::exchange(holding, true)) held_wakeups.emplace();
}

void release_wakeups() {
  holding = false;
  held_wakeups.reset();
}

bool holds_wakeups() { return holding; }

InlineTurns::InlineTurns() { inline_turns = this; }

InlineTurns::~InlineTurns() {
  const int64_t until_ns = woken_.size() == 1 ? now_ns() + kInlineNsMax : 0;
  for (; !woken_.empty() && now_ns() < until_ns; woken_.pop_front()) {
    const auto connection = woken_.front();
    if (!connection->has_little_to_send()) break;
    if (!connection->worker_->give_turns_here(connection, until_ns))
      connection->worker_->wake(connection);
  }
  inline_turns = nullptr;
  for (const auto& connection : woken_) connection->wake();
}

bool InlineTurns::active() { return inline_turns != nullptr; }

void DataConnection::wake() {
  if (inline_turns && sends()) return inline_turns->woken_.push_back(shared_from_this());
  if (holding && sends()) return held_wakeups->add(shared_from_this());
  worker_->wake(shared_from_this());
}

void DataConnection::close() {
  closing_ = true;
  wake();
}

ssize_t DataConnection::send_some(std::span<const std::byte> bytes) {
  if (tls_) return tls_->send(socket_.get(), bytes);
  return send(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

ssize_t DataConnection::receive_some(std::span<std::byte> room) {
  if (tls_) return tls_->receive(socket_.get(), room);
  return recv(socket_.get(), room.data(), room.size(), MSG_DONTWAIT);
}

Worker::Worker() : epoll_(epoll_create1(EPOLL_CLOEXEC), "creating an epoll set") {
  // Edge-triggered, so neither ever has to be cleared.
  epoll_event event{.events = EPOLLIN | EPOLLET, .data = {.ptr = nullptr}};
  for (const int fd : {bell_.fd(), alarm_.fd()}) {
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) throw_errno("epoll_ctl");
  }
  thread_ = start_thread("kvxferd-data", [this] { run(); });
}

void Worker::stop() {
  {
    std::lock_guard lock(mutex_);
    if (std::exchange(stopping_, true)) return;
  }
  bell_.notify();
  thread_.join();
  std::lock_guard turns(turns_mutex_);
  woken_.clear();
  runnable_.clear();
  connections_.clear();
}

void Worker::wake(std::shared_ptr<DataConnection> connection) {
  {
    std::lock_guard lock(mutex_);
    if (stopping_) return;
    woken_.push_back(std::move(connection));
    if (!std::exchange(asleep_, false)) return;
  }
  bell_.notify();
}

bool Worker::give_turns_here(const std::shared_ptr<DataConnection>& connection, int64_t until_ns) {
  std::unique_lock turns(turns_mutex_, std::try_to_lock);
  if (!turns || !runnable_.empty()) return false;
  if (std::lock_guard lock(mutex_); stopping_) return false;
  const size_t timers = timers_.size();
  do {
    runnable_.clear();
    give_turn(connection);
  } while (!runnable_.empty() && now_ns() < until_ns && connection->has_little_to_send());
  const bool more = !runnable_.empty() || timers_.size() > timers;
  turns.unlock();
  if (more) bell_.notify();
  return true;
}

uint64_t Worker::poke() {
  const uint64_t rounds = rounds_.load();
  bell_.notify();
  return rounds;
}

std::unique_ptr<Buffer> Worker::take_buffer() {
  if (spare_buffers_.empty()) return std::make_unique_for_overwrite<Buffer>();
  auto buffer = std::move(spare_buffers_.back().first);
  spare_buffers_.pop_back();
  return buffer;
}

void Worker::give_back(std::unique_ptr<Buffer> buffer) {
  spare_buffers_.emplace_back(std::move(buffer), now_ns());
}

// Returns when there may be more to shed.
int64_t Worker::shed_buffers() {
  for (; spare_buffers_.size() > kSpareBuffersKept; spare_buffers_.pop_front()) {
    if (const int64_t due = spare_buffers_.front().second + kSpareNs; due > now_ns()) return due;
  }
  return INT64_MAX;
}

void Worker::run() {
  std::vector<std::shared_ptr<DataConnection>> round;
  std::unique_lock turns(turns_mutex_);
  while (collect_woken()) {
    rounds_.fetch_add(1, std::memory_order_relaxed);
    round.swap(runnable_);
    size_t waiting = 0;
    for (const auto& connection : round)
      waiting += give_turn(connection) == DataConnection::Next::kStayAwake;
    if (waiting > 0 && waiting == round.size()) sched_yield();
    round.clear();
    wait_for_sockets(turns);
  }
}

// Returns false when the worker is to stop.
bool Worker::collect_woken() {
  std::lock_guard lock(mutex_);
  asleep_ = false;
  for (const auto& connection : woken_) make_runnable(connection);
  woken_.clear();
  return !stopping_;
}

// It sleeps when idle. Polling all the time takes a core from the other threads that a layer has to
// wake.
void Worker::wait_for_sockets(std::unique_lock<std::mutex>& turns) {
  int timeout_ms = 0;
  if (runnable_.empty()) {
    std::lock_guard lock(mutex_);
    asleep_ = woken_.empty();
    if (asleep_) timeout_ms = -1;
  }
  const int64_t due =
      std::min(shed_buffers(), timers_.empty() ? INT64_MAX : timers_.begin()->first);
  if (timeout_ms != 0 && due != INT64_MAX) alarm_.set(due);
  epoll_event events[kEventsPerWait];
  if (timeout_ms != 0) turns.unlock();
  const int count = epoll_wait(epoll_.get(), events, kEventsPerWait, timeout_ms);
  if (timeout_ms != 0) turns.lock();
  for (int i = 0; i < count; ++i) {
    const auto found = connections_.find(static_cast<DataConnection*>(events[i].data.ptr));
    if (found == connections_.end()) continue;
    found->second->reset_ |= events[i].events & EPOLLERR;
    make_runnable(found->second);
  }
  while (!timers_.empty() && timers_.begin()->first <= now_ns()) {
    if (auto connection = timers_.begin()->second.lock()) make_runnable(connection);
    timers_.erase(timers_.begin());
  }
}

void Worker::make_runnable(const std::shared_ptr<DataConnection>& connection) {
  if (!std::exchange(connection->runnable_, true)) runnable_.push_back(connection);
}

DataConnection::Next Worker::give_turn(const std::shared_ptr<DataConnection>& connection) {
  connection->runnable_ = false;
  DataConnection::Next next = DataConnection::Next::kClose;
  try {
    if (!connection->closing_) {
      if (connections_.try_emplace(connection.get(), connection).second) {
        epoll_event event{.events = connection->epoll_events_ | EPOLLET,
                          .data = {.ptr = connection.get()}};
        if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, connection->socket_.get(), &event) != 0) {
          throw_errno("watching a data connection");
        }
      }
      next = connection->turn();
    }
  } catch (const std::exception& error) {
    connection->fail(error.what());
  }
  switch (next) {
    case DataConnection::Next::kStayAwake:
    case DataConnection::Next::kAgain:
      make_runnable(connection);
      break;
    case DataConnection::Next::kSleep:
      break;
    case DataConnection::Next::kSleepUntilDue:
      timers_.emplace(connection->due_ns_, connection);
      break;
    case DataConnection::Next::kClose:
      connection->closing_ = true;
      epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, connection->socket_.get(), nullptr);
      connection->socket_.close();
      connections_.erase(connection.get());
      break;
  }
  return next;
}

Workers::Workers(uint32_t count) {
  if (count == 0) throw std::invalid_argument("at least one data thread is needed");
  grow(count);
}

void Workers::grow(uint32_t count) {
  if (count > workers_.size()) turn_ = workers_.size();
  while (workers_.size() < count) workers_.push_back(std::make_shared<Worker>());
}

std::vector<uint64_t> Workers::poke() {
  std::vector<uint64_t> rounds;
  for (const auto& worker : workers_) rounds.push_back(worker->poke());
  return rounds;
}

void Workers::stop() {
  for (const auto& worker : workers_) worker->stop();
}

}  // namespace kvxferd
