#include <algorithm>
#include <chrono>
#include <limits>
#include <thread>

#include "bindings/common.h"
#include "devices/device.h"

namespace kvxferd {
namespace {

// The fields of Copy, with the host address as a number.
using CopyRows = std::vector<std::tuple<uintptr_t, uintptr_t, size_t, size_t, size_t>>;

std::byte* at(uintptr_t address) { return reinterpret_cast<std::byte*>(address); }

// CUDA has no wait with a timeout, so this polls.
// The pauses grow with the time waited, so a short wait ends promptly and a long one costs little.
bool wait_for(DeviceEvent& event, double seconds) {
  if (seconds == std::numeric_limits<double>::infinity()) {
    event.wait();
    return true;
  }
  using Seconds = std::chrono::duration<double>;
  const auto start = std::chrono::steady_clock::now();
  while (!event.reached()) {
    const double waited = Seconds(std::chrono::steady_clock::now() - start).count();
    if (!(waited < seconds)) return false;
    std::this_thread::sleep_for(Seconds(std::clamp(waited / 32, 10e-6, 1e-3)));
  }
  return true;
}

template <auto kMethod>
void on_memory(Device& device, uintptr_t address, size_t size) {
  (device.*kMethod)({at(address), size});
}

OrNone<DeviceEvent> record_event(Device& device, Stream stream) { return device.record(stream); }

// As bytes, since a vendor's message need not be UTF-8.
auto list_fallbacks(const Device& device) {
  std::vector<std::tuple<py::bytes, py::bytes, py::bytes>> rows;
  for (const auto& [feature, cause, fix] : device.fallbacks())
    rows.emplace_back(feature, cause, fix);
  return rows;
}

template <Direction direction>
void queue_copies(Device& device, Stream stream, const CopyRows& rows) {
  std::vector<Copy> copies;
  for (const auto& [host, address, bytes, count, pitch] : rows) {
    copies.push_back({at(host), address, bytes, count, pitch});
  }
  device.copy(stream, direction, copies);
}

}  // namespace

void bind_devices(py::module_& m) {
  Shared<DeviceEvent>(m, "DeviceEvent")
      .def("reached", &DeviceEvent::reached)
      .def("wait", &wait_for, "seconds"_a, WithoutGil());
  Shared<Device>(m, "Device")
      .def_property_readonly("synchronous", &Device::synchronous)
      .def("fallbacks", &list_fallbacks)
      .def("pin", &on_memory<&Device::pin>, "address"_a, "size"_a, WithoutGil())
      .def("unpin", &on_memory<&Device::unpin>, "address"_a, "size"_a, WithoutGil())
      .def("create_stream", &Device::create_stream, WithoutGil())
      .def("destroy_stream", &Device::destroy_stream, "stream"_a, WithoutGil())
      // With the GIL: the call is short, and the engine's thread might wait long to get it back.
      .def("record", &record_event, "stream"_a)
      .def("copy_to_host", &queue_copies<Direction::kToHost>, "stream"_a, "copies"_a, WithoutGil())
      .def("copy_to_device", &queue_copies<Direction::kToDevice>, "stream"_a, "copies"_a,
           WithoutGil());
  m.def("open_cpu", &open_cpu);
  m.def("open_cuda", &open_cuda, "library"_a, "index"_a, WithoutGil());
  m.def("open_npu", &open_npu, "library"_a, "index"_a, WithoutGil());
}

}  // namespace kvxferd
