#include <deque>
#include <limits>

#include "base/system.h"
#include "bindings/common.h"
#include "devices/device.h"
#include "devices/polling.h"

namespace kvxferd {
namespace {

// The fields of Copy, with the host address as a number.
using CopyRows = std::vector<std::tuple<uintptr_t, uintptr_t, size_t, size_t, size_t>>;

std::byte* at(uintptr_t address) { return reinterpret_cast<std::byte*>(address); }

// CUDA has no wait with a timeout, so this polls.
bool wait_for(DeviceEvent& event, double seconds) {
  if (seconds == std::numeric_limits<double>::infinity()) {
    event.wait();
    return true;
  }
  return poll_until([&] { return event.reached(); }, seconds, 1e-3);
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

std::vector<Copy> copies_of(const CopyRows& rows) {
  std::vector<Copy> copies;
  for (const auto& [host, address, bytes, count, pitch] : rows) {
    copies.push_back({at(host), address, bytes, count, pitch});
  }
  return copies;
}

template <Direction direction>
void queue_copies(Device& device, Stream stream, const CopyRows& rows) {
  device.copy(stream, direction, copies_of(rows));
}

// For a benchmark, whose Python would be slower than the copies. As in the device copier, two
// batches are in flight. Returns the seconds.
double time_copies(Device& device, const std::vector<Stream>& streams, bool to_host,
                   const std::vector<CopyRows>& rows) {
  if (streams.empty()) throw std::invalid_argument("the copies need a stream");
  std::vector<std::vector<Copy>> batches;
  for (const CopyRows& batch : rows) batches.push_back(copies_of(batch));
  std::deque<std::unique_ptr<DeviceEvent>> ends;
  const int64_t began = now_ns();
  for (size_t next = 0; next < batches.size() || !ends.empty();) {
    if (next < batches.size() && ends.size() < 2) {
      const Stream stream = streams[next % streams.size()];
      device.copy(stream, to_host ? Direction::kToHost : Direction::kToDevice, batches[next++]);
      if (auto end = device.record(stream)) ends.push_back(std::move(end));
    } else {
      ends.front()->wait();
      ends.pop_front();
    }
  }
  return (now_ns() - began) / 1e9;
}

std::shared_ptr<Packer> open_packer(Device& device, Stream stream) {
  return device.open_packer(stream);
}

void pack_frame(Packer& packer, const CopyRows& rows, uint32_t index) {
  packer.pack(copies_of(rows), index);
}

void unpack_frame(Packer& packer, const CopyRows& rows) { packer.unpack(copies_of(rows)); }

}  // namespace

void bind_devices(py::module_& m) {
  Shared<DeviceEvent>(m, "DeviceEvent")
      .def("reached", &DeviceEvent::reached)
      .def("wait", &wait_for, "seconds"_a, WithoutGil());
  Shared<Packer>(m, "Packer")
      .def("pack", &pack_frame, "copies"_a, "index"_a, WithoutGil())
      .def("unpack", &unpack_frame, "copies"_a, WithoutGil())
      .def("sum", &Packer::sum, "address"_a, "size"_a, "index"_a, WithoutGil())
      .def("checksum", &Packer::checksum, "index"_a);
  Shared<Device>(m, "Device")
      .def_property_readonly("synchronous", &Device::synchronous)
      .def("fallbacks", &list_fallbacks)
      .def("pin", &on_memory<&Device::pin>, "address"_a, "size"_a, WithoutGil())
      .def("unpin", &on_memory<&Device::unpin>, "address"_a, "size"_a, WithoutGil())
      .def("create_stream", &Device::create_stream, WithoutGil())
      .def("create_plain_stream", &Device::create_plain_stream, WithoutGil())
      .def("behind_task_queue", &Device::behind_task_queue, "stream"_a)
      .def("open_packer", &open_packer, "stream"_a, WithoutGil())
      .def("destroy_stream", &Device::destroy_stream, "stream"_a, WithoutGil())
      // With the GIL: the call is short, and the engine's thread might wait long to get it back.
      .def("record", &record_event, "stream"_a)
      .def("copy_to_host", &queue_copies<Direction::kToHost>, "stream"_a, "copies"_a, WithoutGil())
      .def("copy_to_device", &queue_copies<Direction::kToDevice>, "stream"_a, "copies"_a,
           WithoutGil());
  m.def("time_copies", &time_copies, "device"_a, "streams"_a, "to_host"_a, "batches"_a,
        WithoutGil());
  m.def("open_cpu", &open_cpu);
  m.def("open_cuda", &open_cuda, "library"_a, "index"_a, WithoutGil());
  m.def("open_npu", &open_npu, "library"_a, "index"_a, "operators"_a, "framework"_a, WithoutGil());
}

}  // namespace kvxferd
