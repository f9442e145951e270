// kvxferd._native. The headers under native/ explain each class.
#include <system_error>

#include "bindings/common.h"
#include "kernels/copy.h"
#include "kernels/crc32c.h"

PYBIND11_MODULE(_native, m) {
  using namespace kvxferd;
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      py::set_error(PyExc_OSError, py::make_tuple(error.code().value(), error.what()));
    }
  });
  m.def("kernels",
        [] { return std::pair(crc_kernels().front().name, store_kernels().front().name); });
  // A class is bound before any signature that names it.
  bind_codec(m);
  bind_framing(m);
  bind_dispatch(m);
  bind_shm(m);
  bind_devices(m);
  bind_tls(m);
  bind_dataplane(m);
  bind_transports(m);
  bind_streams(m);
  bind_prefix(m);
  bind_ranks(m);
  bind_signals(m);
  bind_engine(m);
  bind_direct(m);
  bind_gather(m);
  bind_metadata(m);
}
