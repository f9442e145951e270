// The prefix pool's entries, and the same as objects of a cluster store.
#include "bindings/common.h"
#include "prefix/store_objects.h"

namespace kvxferd {

KVXFERD_AS_TUPLE(PoolEntries::Extent, offset, bytes)
KVXFERD_AS_TUPLE(PoolEntries::Layer, offset, kind)

void bind_prefix(py::module_& m) {
  using Entries = std::vector<PoolEntries::Extents>;
  py::class_<PoolEntries>(m, "PoolEntries")
      .def(py::init<std::shared_ptr<Mapping>, Entries, std::vector<PoolEntries::Layer>,
                    std::vector<Entries>>(),
           "memory"_a, "entries"_a, "layers"_a, "kinds"_a);
  py::class_<StoreObjects>(m, "StoreObjects")
      .def(py::init<PoolEntries, py::bytes, std::shared_ptr<Mapping>>(), "entries"_a, "names"_a,
           "staging"_a)
      .def("pack", &StoreObjects::pack, "entry"_a, "at"_a, WithoutGil())
      .def("unpack", &StoreObjects::unpack, "first_entry"_a, "end_entry"_a, "first_layer"_a,
           "end_layer"_a, "at"_a, WithoutGil());
}

}  // namespace kvxferd
