// What the parts of kvxferd._native share. stub.py makes the type stub from the bindings, so they
// name their arguments, and use std::optional for whatever may be None. Times are time.monotonic().
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/typing.h>

#include <memory>
#include <tuple>
#include <vector>

namespace kvxferd {

namespace py = pybind11;
using namespace py::literals;

template <typename T>
using Shared = py::class_<T, std::shared_ptr<T>>;
template <typename T>
using OrNone = std::optional<std::shared_ptr<T>>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

inline int64_t to_ns(double seconds) { return static_cast<int64_t>(seconds * 1e9); }

// Gives the class the size and the populate() of the Mapping that `mapping_of` finds in it.
template <typename T, typename MappingOf>
void def_mapping(Shared<T>& bound, MappingOf mapping_of) {
  const auto size = [=](T& self) { return std::invoke(mapping_of, self).size(); };
  const auto populate = [=](T& self, size_t offset, size_t bytes) {
    std::invoke(mapping_of, self).populate(offset, bytes);
  };
  bound.def_property_readonly("size", size);
  bound.def("populate", populate, "offset"_a, "size"_a, WithoutGil());
}

void bind_dataplane(py::module_& m);
void bind_devices(py::module_& m);
void bind_direct(py::module_& m);
void bind_dispatch(py::module_& m);
void bind_engine(py::module_& m);
void bind_framing(py::module_& m);
void bind_gather(py::module_& m);
void bind_metadata(py::module_& m);
void bind_prefix(py::module_& m);
void bind_ranks(py::module_& m);
void bind_codec(py::module_& m);
void bind_shm(py::module_& m);
void bind_signals(py::module_& m);
void bind_streams(py::module_& m);
void bind_tls(py::module_& m);
void bind_transports(py::module_& m);

}  // namespace kvxferd

// Python sees this small struct as a tuple of all its fields.
#define KVXFERD_AS_TUPLE(Record, ...)          \
  inline auto as_tuple(const Record& record) { \
    const auto& [__VA_ARGS__] = record;        \
    return std::tuple(__VA_ARGS__);            \
  }

template <typename Record>
  requires requires(const Record& record) { as_tuple(record); }
struct pybind11::detail::type_caster<Record> {
  using Row = decltype(as_tuple(std::declval<Record>()));
  PYBIND11_TYPE_CASTER(Record, make_caster<Row>::name);

  bool load(handle source, bool convert) {
    make_caster<Row> row;
    if (!row.load(source, convert)) return false;
    const auto make = [](auto&&... fields) { return Record{std::move(fields)...}; };
    value = std::apply(make, cast_op<Row>(std::move(row)));
    return true;
  }
  static handle cast(const Record& record, return_value_policy, handle parent) {
    return make_caster<Row>::cast(as_tuple(record), return_value_policy::move, parent);
  }
};
