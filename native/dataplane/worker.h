// The threads that move bytes. Each serves many data connections and never blocks on one.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/wakeups.h"
#include "dataplane/frame.h"
#include "tls/session.h"

namespace kvxferd {

class Worker;

// Room for one frame and the start of the next. A data connection holds one only while a frame is
// under way.
struct alignas(4096) Buffer {
  static constexpr size_t kLookahead = 4096;
  std::byte bytes[kFrameBytesMax + kLookahead];
};

// One socket that carries frames in one direction.
class DataConnection : public Sleeper, public std::enable_shared_from_this<DataConnection> {
 public:
  // Both may be called from any thread.
  void wake() override;
  void close();

  // Before its first turn. From then on the session is the data connection's alone.
  void encrypt_with(std::shared_ptr<TlsSession> tls) { tls_ = std::move(tls); }

 protected:
  // kStayAwake is kAgain with nothing to do yet, so other threads may go first.
  enum class Next { kAgain, kStayAwake, kSleep, kSleepUntilDue, kClose };

  DataConnection(std::shared_ptr<Worker> worker, Fd socket, uint32_t epoll_events)
      : worker_(std::move(worker)), socket_(std::move(socket)), epoll_events_(epoll_events) {}

  // Does at most one frame's work, so that the data connections of a worker take turns.
  virtual Next turn() = 0;
  virtual void fail(const std::string& problem) = 0;
  // Whether it sends, and whether that would take less time now than waking a thread a few times.
  virtual bool sends() const { return false; }
  virtual bool has_little_to_send() const { return false; }

  // As send(2) and recv(2) without blocking, through TLS if the data connection has it.
  ssize_t send_some(std::span<const std::byte> bytes);
  ssize_t receive_some(std::span<std::byte> room);

  std::shared_ptr<Worker> worker_;
  Fd socket_;
  int64_t due_ns_ = 0;
  bool reset_ = false;  // its socket has an error

 private:
  friend class InlineTurns;
  friend class Worker;

  const uint32_t epoll_events_;
  std::shared_ptr<TlsSession> tls_;
  std::atomic<bool> closing_ = false;
  bool runnable_ = false;
};

// While one exists, the sending data connections that its thread wakes are only noted. If that is a
// single one with little to send, this thread gives it its turns in the end, and so saves a
// wake-up. No turn blocks. Declare it before any lock.
class InlineTurns {
 public:
  InlineTurns();
  InlineTurns(const InlineTurns&) = delete;
  ~InlineTurns();

  // Whether this thread has one.
  static bool active();

 private:
  friend class DataConnection;

  std::deque<std::shared_ptr<DataConnection>> woken_;
};

// From the first call to the second, the sending data connections that this thread wakes are only
// noted. So one wake-up serves all the streams that a burst of messages starts.
void hold_wakeups();
void release_wakeups();
bool holds_wakeups();

class Worker {
 public:
  Worker();
  ~Worker() { stop(); }

  void stop();
  void wake(std::shared_ptr<DataConnection> connection);
  // On the caller's thread, if the worker's own is asleep. Returns whether it was.
  bool give_turns_here(const std::shared_ptr<DataConnection>& connection, int64_t until_ns);
  // Returns how often it has gone round its loop, and makes it do so once more unless it is stuck.
  uint64_t poke();

  // For data connections, during their turn. The buffer given back last is taken first: it is in
  // the cache.
  std::unique_ptr<Buffer> take_buffer();
  void give_back(std::unique_ptr<Buffer> buffer);

 private:
  void run();
  bool collect_woken();
  void wait_for_sockets(std::unique_lock<std::mutex>& turns);
  int64_t shed_buffers();
  void make_runnable(const std::shared_ptr<DataConnection>& connection);
  DataConnection::Next give_turn(const std::shared_ptr<DataConnection>& connection);

  Fd epoll_;
  TimerFd alarm_;  // epoll's own timeout counts in milliseconds, which is longer than a frame
  EventFd bell_;
  std::atomic<uint64_t> rounds_ = 0;

  std::mutex mutex_;
  std::vector<std::shared_ptr<DataConnection>> woken_;
  bool asleep_ = false;
  bool stopping_ = false;

  // For the rest. The worker's own thread lets go of it only to sleep.
  std::mutex turns_mutex_;
  std::unordered_map<DataConnection*, std::shared_ptr<DataConnection>> connections_;
  std::vector<std::shared_ptr<DataConnection>> runnable_;
  std::multimap<int64_t, std::weak_ptr<DataConnection>> timers_;
  std::deque<std::pair<std::unique_ptr<Buffer>, int64_t>> spare_buffers_;  // and since when

  std::thread thread_;
};

// Hands out its workers in turn. Only Python's thread uses it.
class Workers {
 public:
  explicit Workers(uint32_t count);
  ~Workers() { stop(); }

  // To so many. The new ones get the next data connections.
  void grow(uint32_t count);
  size_t size() const { return workers_.size(); }
  std::shared_ptr<Worker> next() { return workers_[turn_++ % workers_.size()]; }
  std::vector<uint64_t> poke();
  void stop();

 private:
  std::vector<std::shared_ptr<Worker>> workers_;
  size_t turn_ = 0;
};

}  // namespace kvxferd
