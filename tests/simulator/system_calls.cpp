// Linked into a copy of kvxferd._native, in place of the clock, the threads and the sockets that
// the production objects call. It reaches private members through -fno-access-control.
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "bindings/common.h"
#include "dataplane/worker.h"
#include "ranks/rank_thread.h"
#include "signals/readers.h"

namespace kvxferd {

void bind_engine_threads(py::module_& m);
uintptr_t watch(const std::atomic<uint32_t>& futex);

namespace {

constexpr int kFirstFd = 1 << 24;  // lower ones are real

py::handle kernel;
int64_t clock_ns = 0;
std::vector<epoll_event> ready_events;
std::set<uintptr_t> watched_futexes;

template <typename Result = int, typename... Arguments>
Result call(const char* name, Arguments&&... arguments) {
  py::gil_scoped_acquire gil;
  return kernel.attr(name)(std::forward<Arguments>(arguments)...).template cast<Result>();
}

ssize_t with_errno(ssize_t result) {
  if (result >= 0) return result;
  errno = -result;
  return -1;
}

// One round of Worker::run(). Returns whether another follows at once.
bool data_turn(Workers& workers, int epoll,
               const std::vector<std::pair<uint64_t, uint32_t>>& ready) {
  Worker& worker = **std::ranges::find(workers.workers_, epoll,
                                       [](const auto& each) { return each->epoll_.get(); });
  for (const auto& [data, events] : ready) ready_events.push_back({events, {.u64 = data}});
  std::unique_lock turns(worker.turns_mutex_);
  worker.wait_for_sockets(turns);
  worker.collect_woken();
  for (const auto& data_connection : std::exchange(worker.runnable_, {}))
    worker.give_turn(data_connection);
  worker.wait_for_sockets(turns);
  return !worker.runnable_.empty() || !worker.woken_.empty();
}

// One round of RankThread::run(). Returns when the next is due even if nobody rings, if ever.
std::optional<double> rank_turn(RankThread& rank_thread) {
  if (rank_thread.stopping_) return {};
  int64_t due = rank_thread.review();
  if (rank_thread.copier_->turn(due)) return 0;
  return due == kNever ? std::nullopt : std::optional(due * 1e-9);
}

uintptr_t watch_doorbell(DeviceProgress& device_progress) {
  device_progress.doorbell().asleep_ = 1;
  return watch(device_progress.doorbell().rings_);
}

// One round of QueueReader::run().
void read_signal(std::shared_ptr<Steps> steps, uint64_t attachment, std::string_view sent) {
  QueueReader reader(std::move(steps), nullptr, -1, attachment);
  reader.stopping_ = true;
  LayerMessage message;
  std::memcpy(&message, sent.data(), sent.size());
  const InlineTurns turns;
  reader.take(message, sent.size() - sizeof(long));
}

}  // namespace

// From now on the kernel hears of each wake-up at this address.
uintptr_t watch(const std::atomic<uint32_t>& futex) {
  return *watched_futexes.insert(reinterpret_cast<uintptr_t>(&futex)).first;
}

// The build passes --wrap for each of these.
extern "C" {

int __real_close(int fd);

int __wrap_clock_gettime(clockid_t, timespec* now) {
  *now = {clock_ns / 1'000'000'000, clock_ns % 1'000'000'000};
  return 0;
}

// Only futexes come here.
long __wrap_syscall(long, uintptr_t word) {
  return watched_futexes.contains(word) ? call("futex_wake", word) : 0;
}

int __wrap_eventfd(unsigned, int) { return call("eventfd"); }
int __wrap_eventfd_write(int fd, eventfd_t) { return call("ring", fd); }
int __wrap_eventfd_read(int, eventfd_t*) { return 0; }
int __wrap_timerfd_create(int, int) { return call("eventfd"); }
int __wrap_epoll_create1(int) { return call("epoll_create"); }
int __wrap_close(int fd) { return fd < kFirstFd ? __real_close(fd) : call("close", fd); }

int __wrap_timerfd_settime(int fd, int, const itimerspec* when, itimerspec*) {
  return call("ring_at", fd, when->it_value.tv_sec + (when->it_value.tv_nsec + 1000) * 1e-9);
}

int __wrap_epoll_ctl(int epoll, int operation, int fd, epoll_event* event) {
  if (operation == EPOLL_CTL_DEL) return call("epoll_remove", epoll, fd);
  return call("epoll_add", epoll, fd, uint32_t{event->events}, uint64_t{event->data.u64});
}

int __wrap_epoll_wait(int, epoll_event* events, int, int) {
  return std::ranges::copy(std::exchange(ready_events, {}), events).out - events;
}

ssize_t __wrap_send(int fd, const char* data, size_t bytes, int) {
  return with_errno(call("send", fd, py::bytes(data, bytes)));
}

ssize_t __wrap_recv(int fd, char* room, size_t bytes, int) {
  const auto got = call<py::object>("recv", fd, bytes);
  if (py::isinstance<py::int_>(got)) return with_errno(got.cast<int>());
  return got.cast<std::string_view>().copy(room, bytes);
}

int __wrap_msgsnd(int queue, const char* message, size_t bytes, int) {
  return with_errno(call("msgsnd", queue, py::bytes(message, sizeof(long) + bytes)));
}

}  // extern "C"

// And for Fd::copy_of, start_thread, join and detach, under their mangled names.
Fd copy_fd(int fd) asm("__wrap__ZN7kvxferd2Fd7copy_ofEi");
Fd copy_fd(int fd) { return Fd(call("dup", fd), "copying a descriptor"); }

std::thread start_nothing(const char*, std::function<void()>) asm(
    "__wrap__ZN7kvxferd12start_threadEPKcSt8functionIFvvEE");
std::thread start_nothing(const char*, std::function<void()>) { return {}; }

void join_nothing(std::thread*) asm("__wrap__ZNSt6thread4joinEv");
void join_nothing(std::thread*) {}

void detach_nothing(std::thread*) asm("__wrap__ZNSt6thread6detachEv");
void detach_nothing(std::thread*) {}

}  // namespace kvxferd

PYBIND11_MODULE(_threads, m) {
  using namespace kvxferd;
  m.attr("FIRST_FD") = kFirstFd;
  m.def("use_kernel", [](py::object given) { kernel = given.release(); });
  m.def("set_clock", [](double seconds) { clock_ns = to_ns(seconds); });
  m.def("data_turn", &data_turn);
  m.def("rank_turn", &rank_turn);
  m.def("watch_doorbell", &watch_doorbell);
  m.def("watch_control_entry", [](ControlTable& control_table, uint32_t control_entry) {
    return watch(control_table.entry(control_entry).changes(false));
  });
  m.def("read_signal", &read_signal);
  bind_engine_threads(m);
}
