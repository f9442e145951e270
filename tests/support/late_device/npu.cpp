// A stand-in for libascendcl. Huawei's header decides each signature and constant.
#include <acl/acl_rt.h>

#include <utility>

#include "core.h"

using late::Direction;
using late::Handle;
using late::Status;

namespace {

constexpr size_t kBatchEntriesMax = 4096;

char contexts[late::kDeviceCount];
thread_local aclmdlRICaptureMode capture_mode = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;
thread_local const char* recent_error = nullptr;

aclError result(Status status) {
  switch (status) {
    case Status::kOk:
      return ACL_SUCCESS;
    case Status::kNoContext:
      return ACL_ERROR_RT_CONTEXT_NULL;
    case Status::kCapturing:
      return ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT;
    case Status::kFault:
      recent_error = "an AI core has faulted";
      return ACL_ERROR_RT_AICORE_EXCEPTION;
    case Status::kNoMemory:
      return ACL_ERROR_RT_MEMORY_ALLOCATION;
    default:
      return ACL_ERROR_RT_PARAM_INVALID;
  }
}

Handle raw(const void* pointer) { return reinterpret_cast<Handle>(pointer); }

late::Run run_of(aclrtMemcpyKind kind, const void* to, const void* from, size_t bytes) {
  if (kind == ACL_MEMCPY_DEVICE_TO_HOST) return {raw(to), raw(from), bytes};
  return {raw(from), raw(to), bytes};
}

aclError copy(aclrtStream stream, aclrtMemcpyKind kind, std::vector<late::Run> runs) {
  const bool to_host = kind == ACL_MEMCPY_DEVICE_TO_HOST;
  if (!to_host && kind != ACL_MEMCPY_HOST_TO_DEVICE) return ACL_ERROR_RT_PARAM_INVALID;
  return result(late::copy(raw(stream), to_host ? Direction::kToHost : Direction::kToDevice, runs));
}

// With another code than "not supported", as some releases and kernels do.
aclError pin(const char* way, void* memory, uint64_t bytes) {
  if (!late::refused(way) && !late::refused("register")) return result(late::pin(memory, bytes));
  late::leave_pageable(memory, bytes);
  return ACL_ERROR_RT_DRV_INTERNAL_ERROR;
}

}  // namespace

#define COUNT_OR_REFUSE(call) \
  if (late::refused(call)) return ACL_ERROR_RT_FEATURE_NOT_SUPPORT

const char* aclGetRecentErrMsg() { return std::exchange(recent_error, nullptr); }

aclError aclrtGetCurrentContext(aclrtContext* context) {
  if (late::current_device() < 0) return ACL_ERROR_RT_CONTEXT_NULL;
  *context = &contexts[late::current_device()];
  return ACL_SUCCESS;
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  const Handle device = raw(context) - raw(contexts);
  if (device >= late::kDeviceCount) return ACL_ERROR_RT_PARAM_INVALID;
  late::current_device() = device;
  return ACL_SUCCESS;
}

aclError aclrtGetDevice(int32_t* device) {
  *device = late::current_device();
  return *device < 0 ? ACL_ERROR_RT_CONTEXT_NULL : ACL_SUCCESS;
}

aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode* mode) {
  COUNT_OR_REFUSE("capture_mode");
  std::swap(*mode, capture_mode);
  late::relaxed() = capture_mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus* status,
                                aclmdlRI* graph) {
  COUNT_OR_REFUSE("capture_status");
  bool capturing = false;
  const Status found = late::is_capturing(raw(stream), &capturing);
  *status = capturing ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  *graph = nullptr;
  return result(found);
}

aclError aclrtHostRegister(void* memory, uint64_t bytes, aclrtHostRegisterType type,
                           void** mapped) {
  if (type != ACL_HOST_REGISTER_MAPPED) return ACL_ERROR_RT_PARAM_INVALID;
  *mapped = nullptr;
  return pin("register_v1", memory, bytes);
}

aclError aclrtHostUnregister(void* memory) { return result(late::unpin(memory)); }

aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy policy) {
  if (policy != ACL_MEM_MALLOC_HUGE_FIRST) return ACL_ERROR_RT_PARAM_INVALID;
  return result(late::allocate(bytes, reinterpret_cast<uintptr_t*>(address)));
}

aclError aclrtFree(void* address) { return result(late::free(raw(address))); }
aclError aclrtFreeHost(void* memory) { return result(late::free_host(memory)); }

aclError aclrtMallocHost(void** memory, size_t bytes) {
  return result(late::allocate_host(bytes, memory));
}

// Only the kinds of stream and event that the device interface promises: no spinning, no timing.
aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t priority, uint32_t flags) {
  if (priority != 0 || (flags & ~ACL_STREAM_FAST_LAUNCH)) return ACL_ERROR_RT_PARAM_INVALID;
  return result(late::create_stream(reinterpret_cast<Handle*>(stream), false));
}

aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode) {
  if (mode != ACL_STOP_ON_FAILURE) return ACL_ERROR_RT_PARAM_INVALID;
  return result(late::stop_on_failure(raw(stream)));
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flags) {
  COUNT_OR_REFUSE("create_event");
  if (flags != ACL_EVENT_CAPTURE_STREAM_PROGRESS) return ACL_ERROR_RT_PARAM_INVALID;
  return result(late::create_event(reinterpret_cast<Handle*>(event)));
}

aclError aclrtDestroyStream(aclrtStream stream) {
  COUNT_OR_REFUSE("destroy_stream");
  return result(late::destroy_stream(raw(stream)));
}

aclError aclrtDestroyEvent(aclrtEvent event) { return result(late::destroy_event(raw(event))); }

// The real one spins until the event is reached.
aclError aclrtSynchronizeEvent(aclrtEvent event) {
  if (late::query(raw(event)) == Status::kNotReady) late::refused("spin");
  return result(late::wait(raw(event)));
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  return result(late::record(raw(event), raw(stream)));
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* state) {
  const Status status = late::query(raw(event));
  // CANN may learn of a failure only while somebody synchronizes.
  const bool pending =
      status == Status::kNotReady || (status == Status::kFault && late::refused("failed_query"));
  *state = pending ? ACL_EVENT_RECORDED_STATUS_NOT_READY : ACL_EVENT_RECORDED_STATUS_COMPLETE;
  return pending ? ACL_SUCCESS : result(status);
}

aclError aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes,
                          aclrtMemcpyKind kind, aclrtStream stream) {
  COUNT_OR_REFUSE("copy");
  if (bytes > room) return ACL_ERROR_RT_PARAM_INVALID;
  return copy(stream, kind, {run_of(kind, to, from, bytes)});
}

aclError aclrtMemcpy2dAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                            size_t width, size_t height, aclrtMemcpyKind kind, aclrtStream stream) {
  COUNT_OR_REFUSE("pitched");
  if (width > to_pitch || width > from_pitch) return ACL_ERROR_RT_PARAM_INVALID;
  const bool to_host = kind == ACL_MEMCPY_DEVICE_TO_HOST;
  return copy(stream, kind,
              late::rows(run_of(kind, to, from, width), to_host ? to_pitch : from_pitch,
                         to_host ? from_pitch : to_pitch, height));
}

#ifndef LATE_OLD_LIBRARY
aclError aclrtHostRegisterV2(void* memory, uint64_t bytes, uint32_t flags) {
  COUNT_OR_REFUSE("register_v2");
  if (flags == ACL_HOST_REG_MAPPED) return pin("register_mapped", memory, bytes);
  if (flags == ACL_HOST_REG_PINNED) return pin("register_pinned", memory, bytes);
  if (flags != (ACL_HOST_REG_MAPPED | ACL_HOST_REG_PINNED)) return ACL_ERROR_RT_PARAM_INVALID;
  return pin("register_both", memory, bytes);
}

aclError aclrtMemcpyBatchAsync(void** to, size_t* rooms, void** from, size_t* sizes, size_t count,
                               aclrtMemcpyBatchAttr* attributes, size_t* firsts,
                               size_t attribute_count, size_t* failed, aclrtStream stream) {
  COUNT_OR_REFUSE("batch");
  *failed = SIZE_MAX;
  const bool to_host = attributes->dstLoc.type == ACL_MEM_LOCATION_TYPE_HOST;
  const aclrtMemLocation host = to_host ? attributes->dstLoc : attributes->srcLoc;
  const aclrtMemLocation device = to_host ? attributes->srcLoc : attributes->dstLoc;
  bool valid = count > 0 && count <= kBatchEntriesMax && attribute_count == 1 && firsts[0] == 0 &&
               host.type == ACL_MEM_LOCATION_TYPE_HOST &&
               device.type == ACL_MEM_LOCATION_TYPE_DEVICE &&
               static_cast<int>(device.id) == late::current_device();
  for (const uint8_t reserved : attributes->rsv) valid &= reserved == 0;
  const auto kind = to_host ? ACL_MEMCPY_DEVICE_TO_HOST : ACL_MEMCPY_HOST_TO_DEVICE;
  std::vector<late::Run> runs;
  for (size_t i = 0; i < count; ++i) {
    valid &= sizes[i] <= rooms[i];
    runs.push_back(run_of(kind, to[i], from[i], sizes[i]));
  }
  return valid ? copy(stream, kind, runs) : ACL_ERROR_RT_PARAM_INVALID;
}
#endif
