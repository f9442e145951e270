// Linked into a copy of kvxferd._native, in place of the clock, the threads and the sockets that
// the production objects call. It reaches private members through -fno-access-control.
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <set>

#include "bindings/common.h"
#include "resident/scheduler.h"
#include "signals/steps.h"
#include "transfer/worker.h"

namespace kvxferd {
namespace {

constexpr int kFirstFd = 1 << 24;  // lower ones are real

py::handle kernel;
int64_t clock_ns = 0;
std::vector<epoll_event> ready_events;
std::set<uintptr_t> doorbells;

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
  worker.wait_for_sockets();
  worker.collect_woken();
  for (const auto& lane : std::exchange(worker.runnable_, {})) worker.give_turn(lane);
  worker.wait_for_sockets();
  return !worker.runnable_.empty() || !worker.woken_.empty();
}

// One round of Scheduler::run(), but for the prefix pool. Returns when the next is due.
double rank_turn(Scheduler& scheduler) {
  scheduler.resident_->pulse->doorbell().asleep_ = 1;
  return scheduler.review() * 1e-9;
}

uintptr_t watch_doorbell(Pulse& pulse) {
  return *doorbells.insert(reinterpret_cast<uintptr_t>(&pulse.doorbell().rings_)).first;
}

void foreign_signal(Steps& steps, uint32_t counter,
                    const std::vector<std::tuple<int32_t, int32_t, int32_t>>& chunks) {
  steps.foreign_signal(counter, records<Chunk>(chunks));
}

}  // namespace

// The build passes --wrap for each of these.
extern "C" {

int __real_close(int fd);

int __wrap_clock_gettime(clockid_t, timespec* now) {
  *now = {clock_ns / 1'000'000'000, clock_ns % 1'000'000'000};
  return 0;
}

// Only futexes come here.
long __wrap_syscall(long, uintptr_t word) {
  return doorbells.contains(word) ? call("futex_wake", word) : 0;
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

}  // extern "C"

// And for Fd::copy_of, start_thread and std::thread::join, under their mangled names.
Fd copy_fd(int fd) asm("__wrap__ZN7kvxferd2Fd7copy_ofEi");
Fd copy_fd(int fd) { return Fd(call("dup", fd), "copying a descriptor"); }

std::thread start_nothing(const char*, std::function<void()>) asm(
    "__wrap__ZN7kvxferd12start_threadEPKcSt8functionIFvvEE");
std::thread start_nothing(const char*, std::function<void()>) { return {}; }

void join_nothing(std::thread*) asm("__wrap__ZNSt6thread4joinEv");
void join_nothing(std::thread*) {}

}  // namespace kvxferd

PYBIND11_MODULE(_threads, m) {
  using namespace kvxferd;
  m.attr("FIRST_FD") = kFirstFd;
  m.def("use_kernel", [](py::object given) { kernel = given.release(); });
  m.def("set_clock", [](double seconds) { clock_ns = to_ns(seconds); });
  m.def("data_turn", &data_turn);
  m.def("rank_turn", &rank_turn);
  m.def("watch_doorbell", &watch_doorbell);
  m.def("own_signal", &Steps::own_signal);
  m.def("foreign_signal", &foreign_signal);
  m.def("barrier", &Steps::barrier);
}
