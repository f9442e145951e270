// The engine's end of the direct path.
#include <pybind11/functional.h>

#include "bindings/common.h"
#include "direct/direct_copier.h"
#include "direct/nixl.h"
#include "direct/read_queue.h"
#include "engine/device_copier.h"

namespace kvxferd {

KVXFERD_AS_TUPLE(RemoteRing, peer, address, slots, slot_bytes, device)

namespace {

std::shared_ptr<DeviceMemory> allocate_on(Device& device, size_t bytes) {
  py::gil_scoped_release released;
  return device.allocate(bytes);
}

std::shared_ptr<Nixl> start_nixl(const std::string& library, const std::string& name,
                                 const std::string& ucx_settings,
                                 std::shared_ptr<DeviceMemory> memory, size_t offset, size_t bytes,
                                 int32_t device, bool serves) {
  py::gil_scoped_release released;
  return std::make_shared<Nixl>(library, name, ucx_settings,
                                Nixl::Region{memory, offset, bytes, device}, serves);
}

std::string add_nixl_peer(Nixl& agent, const py::bytes& metadata) {
  const std::string bytes = metadata;
  py::gil_scoped_release released;
  return agent.add_peer(bytes);
}

auto start_direct_copier(DeviceCopier& copier, std::shared_ptr<DirectRing> ring,
                         std::shared_ptr<DeviceMemory> memory, std::shared_ptr<Reader> reader,
                         double read_seconds) {
  py::gil_scoped_release loading_kernels_is_slow;
  return std::make_unique<DirectCopier>(copier.cache(), ring, memory, reader, to_ns(read_seconds));
}

}  // namespace

void bind_direct(py::module_& m) {
  m.def("checksum_name", &Device::checksum_name, "device"_a);
  m.def("enter_device", &Device::enter, "device"_a, "body"_a);
  Shared<DeviceMemory>(m, "DeviceMemory")
      .def(py::init(&allocate_on), "device"_a, "size"_a)
      .def_property_readonly("address", &DeviceMemory::address);

  Shared<Reader>(m, "Reader");
  py::class_<Nixl, Reader, std::shared_ptr<Nixl>>(m, "Nixl",
                                                  py::release_gil_before_calling_cpp_dtor())
      .def(py::init(&start_nixl), "library"_a, "name"_a, "ucx_settings"_a, "memory"_a, "offset"_a,
           "size"_a, "device"_a, "serves"_a)
      .def("metadata", [](const Nixl& self) { return py::bytes(self.metadata()); })
      .def("add_peer", &add_nixl_peer, "metadata"_a)
      .def("remove_peer", &Nixl::remove_peer, "name"_a, WithoutGil());
  py::class_<ReadQueue::Batch>(m, "ReadBatch")
      .def_readonly("peer", &ReadQueue::Batch::peer)
      .def_readonly("targets", &ReadQueue::Batch::targets)
      .def_readonly("sources", &ReadQueue::Batch::sources)
      .def_readonly("sizes", &ReadQueue::Batch::sizes);
  py::class_<ReadQueue, Reader, std::shared_ptr<ReadQueue>>(m, "ReadQueue")
      .def(py::init<std::shared_ptr<DirectRing>>(), "ring"_a)
      .def("take", &ReadQueue::take, WithoutGil())
      .def("finish", &ReadQueue::finish, "batch"_a, "well"_a)
      .def("close", &ReadQueue::close);

  const auto close = [](DirectCopier& self, double seconds) { return self.close(to_ns(seconds)); };
  py::class_<DirectCopier>(m, "DirectCopier", py::release_gil_before_calling_cpp_dtor())
      .def(py::init(&start_direct_copier), "copier"_a, "ring"_a, "memory"_a, "reader"_a,
           "read_seconds"_a)
      .def("add_source", &DirectCopier::add_source, "id"_a, "ring"_a, WithoutGil())
      .def("remove_source", &DirectCopier::remove_source, "id"_a)
      .def("close", close, "seconds"_a, WithoutGil());
}

}  // namespace kvxferd
