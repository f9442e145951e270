// An accelerator's memory and Packer, for the direct path. Each keeps its driver alive.
#pragma once

#include "devices/driver.h"

namespace kvxferd {

// These two need the device's context, and throw a Lack.
std::unique_ptr<DeviceMemory> allocate_registrable(std::shared_ptr<Driver> driver, size_t bytes);
std::unique_ptr<Packer> open_frame_packer(std::shared_ptr<Driver> driver, Stream stream);

}  // namespace kvxferd
