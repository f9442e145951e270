// The tuples that several of the bindings' files use.
#pragma once

#include "bindings/common.h"
#include "dataplane/common/plan.h"
#include "engine/tensors.h"

namespace kvxferd {

KVXFERD_AS_TUPLE(Axis, size, stride_bytes)
KVXFERD_AS_TUPLE(Gap, layer, segment, offset)

}  // namespace kvxferd
