// A stand-in for libcuda. NVIDIA's header decides each symbol's name, signature and constants.
#include <cuda.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "core.h"
#include "tests/host_block.h"

using late::Direction;
using late::Handle;
using late::Status;

namespace {

char contexts[late::kDeviceCount];
bool initialised = false;
thread_local std::vector<int> pushed_over;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult result(Status status) {
  switch (status) {
    case Status::kOk:
      return CUDA_SUCCESS;
    case Status::kNotReady:
      return CUDA_ERROR_NOT_READY;
    case Status::kNoContext:
      return CUDA_ERROR_INVALID_CONTEXT;
    case Status::kCapturing:
      return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    case Status::kFault:
      return CUDA_ERROR_ILLEGAL_ADDRESS;
    case Status::kNoMemory:
      return CUDA_ERROR_OUT_OF_MEMORY;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

Handle raw(const void* pointer) { return reinterpret_cast<Handle>(pointer); }
CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(&contexts[device]); }

}  // namespace

#define COUNT_OR_REFUSE(call) \
  if (late::refused(call)) return CUDA_ERROR_NOT_SUPPORTED

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_ILLEGAL_ADDRESS  ? "CUDA_ERROR_ILLEGAL_ADDRESS"
          : error == CUDA_ERROR_INVALID_VALUE  ? "CUDA_ERROR_INVALID_VALUE"
          : error == CUDA_ERROR_OUT_OF_MEMORY  ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == CUDA_ERROR_INVALID_DEVICE ? "CUDA_ERROR_INVALID_DEVICE"
                                               : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned flags) {
  initialised = flags == 0;
  return initialised ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (!initialised) return CUDA_ERROR_NOT_INITIALIZED;
  if (ordinal < 0 || ordinal >= late::kDeviceCount) return CUDA_ERROR_INVALID_DEVICE;
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  if (attribute == CU_DEVICE_ATTRIBUTE_MAX_PITCH) {
    *value = late::kPitchMax;
  } else if (attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) {
    *value = !late::refused("host_pointers");
  } else {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }

CUresult cuCtxPushCurrent(CUcontext context) {
  const Handle device = raw(context) - raw(contexts);
  if (device >= late::kDeviceCount) return CUDA_ERROR_INVALID_CONTEXT;
  pushed_over.push_back(std::exchange(late::current_device(), device));
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (pushed_over.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = context_of(std::exchange(late::current_device(), pushed_over.back()));
  pushed_over.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  late::relaxed() = capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED;
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* memory, size_t bytes, unsigned flags) {
  if (flags != CU_MEMHOSTREGISTER_PORTABLE) return CUDA_ERROR_INVALID_VALUE;
  if (!late::refused("register")) return result(late::pin(memory, bytes));
  late::leave_pageable(memory, bytes);
  return CUDA_ERROR_OPERATING_SYSTEM;
}

CUresult cuMemHostUnregister(void* memory) { return result(late::unpin(memory)); }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return result(late::allocate(bytes, reinterpret_cast<uintptr_t*>(address)));
}

CUresult cuMemFree(CUdeviceptr address) { return result(late::free(address)); }

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned flags) {
  if (flags != CU_MEMHOSTALLOC_DEVICEMAP) return CUDA_ERROR_INVALID_VALUE;
  return result(late::allocate_host(bytes, memory));
}

CUresult cuMemFreeHost(void* memory) { return result(late::free_host(memory)); }

CUresult cuModuleLoadData(CUmodule* module, const void* ptx) {
  if (late::refused("module")) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  if (late::current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  *module = static_cast<CUmodule>(const_cast<void*>(ptx));
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const std::string_view ptx = reinterpret_cast<const char*>(module);
  if (ptx.find(".entry " + std::string(name) + "(") == ptx.npos) return CUDA_ERROR_NOT_FOUND;
  *function = reinterpret_cast<CUfunction>(context_of(late::current_device()));
  return CUDA_SUCCESS;
}

// It runs the source that the PTX is compiled from.
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  using namespace kvxferd::cuda_kernel;
  COUNT_OR_REFUSE("launch");
  if (raw(function) != raw(context_of(late::current_device()))) return CUDA_ERROR_INVALID_HANDLE;
  if (blocks == 0 || blocks > kBlocksMax || threads != kThreads || shared_bytes || extra ||
      grid_y * grid_z * block_y * block_z != 1) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const auto kernel = [blocks, launch = *static_cast<Launch*>(arguments[0])](late::Memory& memory) {
    run_on_host(launch, blocks, memory);
  };
  return result(late::launch(raw(stream), kernel));
}

// Only the kinds of stream and event that the device interface promises.
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
  return result(late::create_stream(reinterpret_cast<Handle*>(stream), true));
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  COUNT_OR_REFUSE("create_event");
  if (flags != (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)) return CUDA_ERROR_INVALID_VALUE;
  return result(late::create_event(reinterpret_cast<Handle*>(event)));
}

CUresult cuStreamDestroy(CUstream stream) {
  COUNT_OR_REFUSE("destroy_stream");
  return result(late::destroy_stream(raw(stream)));
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  // As for the default stream, while a stream that it waits for is captured.
  if (late::refused("capture_status")) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  bool capturing = false;
  const Status found = late::is_capturing(raw(stream), &capturing);
  *status = capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return result(found);
}

CUresult cuEventDestroy(CUevent event) { return result(late::destroy_event(raw(event))); }
CUresult cuEventQuery(CUevent event) { return result(late::query(raw(event))); }
CUresult cuEventSynchronize(CUevent event) { return result(late::wait(raw(event))); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return result(late::record(raw(event), raw(stream)));
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  COUNT_OR_REFUSE("copy");
  return result(late::copy(raw(stream), Direction::kToHost, {{raw(to), from, bytes}}));
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  COUNT_OR_REFUSE("copy");
  return result(late::copy(raw(stream), Direction::kToDevice, {{raw(from), to, bytes}}));
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* area, CUstream stream) {
  COUNT_OR_REFUSE("pitched");
  const CUDA_MEMCPY2D& a = *area;
  const bool to_host = a.dstMemoryType == CU_MEMORYTYPE_HOST;
  const auto device_type = to_host ? a.srcMemoryType : a.dstMemoryType;
  const auto host_type = to_host ? a.dstMemoryType : a.srcMemoryType;
  if (device_type != CU_MEMORYTYPE_DEVICE || host_type != CU_MEMORYTYPE_HOST || a.srcXInBytes ||
      a.srcY || a.dstXInBytes || a.dstY) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  for (const size_t pitch : {a.srcPitch, a.dstPitch}) {
    if (pitch < a.WidthInBytes || pitch > late::kPitchMax) return CUDA_ERROR_INVALID_VALUE;
  }
  const size_t width = a.WidthInBytes;
  return result(late::copy(
      raw(stream), to_host ? Direction::kToHost : Direction::kToDevice,
      to_host
          ? late::rows({raw(a.dstHost), a.srcDevice, width}, a.dstPitch, a.srcPitch, a.Height)
          : late::rows({raw(a.srcHost), a.dstDevice, width}, a.srcPitch, a.dstPitch, a.Height)));
}

#ifndef LATE_OLD_LIBRARY
CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                            CUmemcpyAttributes* attributes, size_t* firsts, size_t attribute_count,
#if CUDA_VERSION < 13000
                            size_t* failed,
#endif
                            CUstream stream) {
  COUNT_OR_REFUSE("batch");
#if CUDA_VERSION < 13000
  *failed = SIZE_MAX;
#endif
  const bool any_order = attributes->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_ANY;
  if (stream == nullptr || count == 0 || attribute_count != 1 || firsts[0] != 0 ||
      (attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM && !any_order) ||
      (attributes->flags & ~CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (attributes->flags) late::refused("overlapping_batch");
  if (any_order) late::refused("any_order_batch");
  // Unlike the other copies, it takes a host pointer as the device's own.
  if (late::refused("host_pointers")) {
    return result(late::launch(raw(stream), [](auto&) { throw std::runtime_error("unmapped"); }));
  }
  // The call has no direction: the addresses tell it.
  std::vector<late::Run> down, up;
  for (size_t i = 0; i < count; ++i) {
    down.push_back({to[i], from[i], sizes[i]});
    up.push_back({from[i], to[i], sizes[i]});
  }
  const Status status = late::copy(raw(stream), Direction::kToHost, down, any_order);
  if (status != Status::kInvalid) return result(status);
  return result(late::copy(raw(stream), Direction::kToDevice, up, any_order));
}
#endif
