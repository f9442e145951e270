// What the parts of kvxferd._native share.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <tuple>
#include <vector>

namespace kvxferd {

namespace py = pybind11;

template <typename T>
using Shared = py::class_<T, std::shared_ptr<T>>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Python passes small records as tuples.
template <typename Record, typename... Fields>
std::vector<Record> records(const std::vector<std::tuple<Fields...>>& rows) {
  std::vector<Record> out;
  out.reserve(rows.size());
  for (const auto& row : rows) {
    out.push_back(std::apply([](const auto&... fields) { return Record{fields...}; }, row));
  }
  return out;
}

template <typename Record, typename Row>
std::vector<std::vector<Record>> nested_records(const std::vector<std::vector<Row>>& groups) {
  std::vector<std::vector<Record>> out;
  for (const auto& rows : groups) out.push_back(records<Record>(rows));
  return out;
}

inline int64_t to_ns(double seconds) { return static_cast<int64_t>(seconds * 1e9); }

void bind_cluster(py::module_& m);
void bind_devices(py::module_& m);
void bind_engine(py::module_& m);
void bind_gather(py::module_& m);
void bind_metadata(py::module_& m);
void bind_ranks(py::module_& m);
void bind_stats(py::module_& m);
void bind_tls(py::module_& m);

}  // namespace kvxferd
