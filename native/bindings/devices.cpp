#include "bindings/common.h"
#include "devices/device.h"

namespace kvxferd {

void bind_devices(py::module_& m) {
  Shared<Device>(m, "Device");
  m.def("open_cpu", &open_cpu);
}

}  // namespace kvxferd
