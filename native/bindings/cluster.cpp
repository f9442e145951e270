// The native ends of the Mooncake transport and of the cluster store.
#include "bindings/common.h"
#include "prefix/store_objects.h"
#include "transports/mooncake/inbox.h"
#include "transports/mooncake/outbox.h"

namespace kvxferd {

void bind_cluster(py::module_& m) {
  m.attr("FRAME_SLOT_BYTES") = FrameSlots::kBytesEach;
  Shared<Outbox>(m, "Outbox")
      .def(py::init<std::shared_ptr<Mapping>>())
      .def("served_by", &Outbox::served_by)
      .def("review", [](Outbox& outbox, double timeouts) { outbox.review(to_ns(timeouts)); });
  Shared<Inbox>(m, "Inbox")
      .def(py::init<std::shared_ptr<Mapping>>())
      .def("use_reader", &Inbox::use_reader)
      .def("review", [](Inbox& inbox, double timeouts) { return inbox.review(to_ns(timeouts)); });
  py::class_<StoreObjects>(m, "StoreObjects")
      .def(py::init<PoolEntries, const std::string&, std::shared_ptr<Mapping>>())
      .def("pack", &StoreObjects::pack, WithoutGil())
      .def("unpack", &StoreObjects::unpack, WithoutGil());
}

}  // namespace kvxferd
