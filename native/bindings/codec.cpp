// The codec alone, for its tests and its benchmark. Both ways compute the checksum, as a link does.
#include "kernels/codec.h"

#include "bindings/common.h"

namespace kvxferd {
namespace {

std::span<std::byte> bytes_in(const py::buffer_info& buffer) {
  return {static_cast<std::byte*>(buffer.ptr), static_cast<size_t>(buffer.size * buffer.itemsize)};
}

const ExponentKernel& exponent_kernel(const std::string& name) {
  const auto found = std::ranges::find(exponent_kernels(), name, &ExponentKernel::name);
  if (found == exponent_kernels().end()) throw std::invalid_argument("no such kernel");
  return *found;
}

// Buffers come as objects, since the type stub would need a further package to name them.
// Returns the size, or 0 if the room is too small.
size_t encode_kv(const py::object& kv, const py::object& room, const std::string& kernel) {
  const py::buffer_info from = py::buffer(kv).request(), to = py::buffer(room).request(true);
  const Run whole{0, static_cast<uint32_t>(bytes_in(from).size())};
  Source source(bytes_in(from).data(), {&whole, 1});
  Encoder encoder(bytes_in(to), 0, exponent_kernel(kernel));
  return encoder.add(source, whole.bytes) ? encoder.size() : 0;
}

bool decode_kv(const py::object& encoded, const py::object& kv, const std::string& kernel) {
  std::optional<uint32_t> crc = 0;
  return decode(bytes_in(py::buffer(encoded).request()), bytes_in(py::buffer(kv).request(true)),
                crc, exponent_kernel(kernel));
}

}  // namespace

void bind_codec(py::module_& m) {
  m.def("codec_kernels", [] {
    std::vector<std::string> names;
    for (const ExponentKernel& kernel : exponent_kernels()) names.emplace_back(kernel.name);
    return names;
  });
  m.def("encode_kv", &encode_kv, "kv"_a, "room"_a, "kernel"_a);
  m.def("decode_kv", &decode_kv, "encoded"_a, "kv"_a, "kernel"_a);
}

}  // namespace kvxferd
