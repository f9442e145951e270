// Packing on an Ascend NPU, with operators that CANN ships.
#pragma once

#include "devices/driver.h"

namespace kvxferd {

// CANN has no operator for a CRC. This is the CRC32C of a frame's column sums: see npu_packing.cpp.
constexpr char kNpuChecksumName[] = "columns1016";

// `operators` is CANN's library of them, and is loaded only now.
std::unique_ptr<Packing> open_npu_packing(Driver& driver, const std::string& operators,
                                          Stream stream, uint32_t checksums);

}  // namespace kvxferd
