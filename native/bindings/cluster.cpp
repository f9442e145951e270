// The native ends of the Mooncake transport and of the cluster store.
#include "bindings/common.h"
#include "fabric/inbox.h"
#include "fabric/outbox.h"
#include "prefix/parcels.h"

namespace kvxferd {

void bind_cluster(py::module_& m) {
  m.attr("FRAME_SLOT_BYTES") = FrameSlots::kBytesEach;
  Shared<Outbox>(m, "Outbox")
      .def(py::init<std::shared_ptr<Mapping>>())
      .def("served_by", &Outbox::served_by)
      .def("review", [](Outbox& outbox, double patience) { outbox.review(to_ns(patience)); });
  Shared<Inbox>(m, "Inbox")
      .def(py::init<std::shared_ptr<Mapping>>())
      .def("use_reader", &Inbox::use_reader)
      .def("review", [](Inbox& inbox, double patience) { return inbox.review(to_ns(patience)); });
  py::class_<Parcels>(m, "Parcels")
      .def(py::init<Shelf, const std::string&, std::shared_ptr<Mapping>>())
      .def("pack", &Parcels::pack, WithoutGil())
      .def("unpack", &Parcels::unpack, WithoutGil());
}

}  // namespace kvxferd
