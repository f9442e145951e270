// A stream's staged copies. Small pieces are packed in a buffer on the device, and cross the bus as
// one copy: the copy engine pays for each piece, and reaches a fraction of its rate on small ones.
#pragma once

#include "devices/packing.h"

namespace kvxferd {

// Every call needs the device's context.
class Bounce {
 public:
  // Throws if the device cannot pack.
  Bounce(Driver& driver, Stream stream);

  // As Device::copy. Should packing fail, it notes that and goes on without.
  void copy(Direction direction, std::span<const Copy> copies);

 private:
  // Returns whether packing is worth its calls.
  bool sort(std::span<const Copy> copies);
  void pack(Direction direction, std::span<const Copy> copies);

  Driver& driver_;
  const Stream stream_;
  const DeviceBuffer buffer_;
  const std::unique_ptr<Packing> packing_;
  std::mutex mutex_;
  bool given_up_ = false;
  std::vector<Copy> aligned_, others_, extents_;
};

}  // namespace kvxferd
