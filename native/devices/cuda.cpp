// NVIDIA GPUs, through the driver API. The declarations are ours; the tests run them against
// stand-ins that are compiled with NVIDIA's headers.
#include <atomic>

#include "devices/driver.h"

namespace kvxferd {
namespace {

constexpr int kNotReady = 600, kNotSupported = 801, kCaptureImplicit = 906;
constexpr int kMaxPitchAttribute = 11;
constexpr int kRelaxedCapture = 2;
constexpr int kHostMemory = 1, kDeviceMemory = 2;
constexpr int kReadInStreamOrder = 1;
constexpr unsigned kPinForAllContexts = 1;
constexpr unsigned kNonBlockingStream = 1;
constexpr unsigned kBlockingEvent = 1, kUntimedEvent = 2;

// CUDA_MEMCPY2D.
struct Rectangle {
  struct Side {
    size_t x, y;
    int memory;
    void* host;
    uintptr_t device;
    void* array;
    size_t pitch;
  };
  Side from, to;
  size_t width, height;
};

// CUmemcpyAttributes.
struct BatchAttributes {
  int read_order;
  int location_hints[4];
  unsigned flags;
};

class Cuda final : public Driver {
 public:
  Cuda(const std::string& path, int index)
      : library_(path, "CUDA tensors need NVIDIA's driver, visible to this process") {
    check(init_, 0);
    check(get_device_, &device_, index);
    check(get_attribute_, &pitch_max_, kMaxPitchAttribute, device_);
    // The one that torch, and every other user of the runtime API, works in.
    check(retain_context_, &context_, device_);
  }

  ~Cuda() override { release_context_(device_); }

  ThreadState enter() override {
    check(push_context_, context_);
    ThreadState before{nullptr, kRelaxedCapture};
    if (const int status = swap_capture_mode_(&before.capture_mode)) {
      pop_context_(&before.context);
      fail(swap_capture_mode_.name, status);
    }
    return before;
  }

  void leave(ThreadState before) noexcept override {
    swap_capture_mode_(&before.capture_mode);
    pop_context_(&before.context);
  }

  void pin(std::span<std::byte> memory) override {
    check(register_, memory.data(), memory.size(), kPinForAllContexts);
  }
  void unpin(std::span<std::byte> memory) override { check(unregister_, memory.data()); }

  Stream create_stream() override {
    Stream stream;
    check(create_stream_, &stream, kNonBlockingStream);
    return stream;
  }
  void destroy_stream(Stream stream) override { check(destroy_stream_, stream); }

  bool capturing(Stream stream) override {
    int capture = 0;
    const int status = is_capturing_(stream, &capture);
    // The default stream, while one that it waits for is captured: using it would end the capture.
    if (status == kCaptureImplicit) return true;
    if (status != 0) fail(is_capturing_.name, status);
    return capture != 0;
  }

  Event create_event() override {
    Event event;
    check(create_event_, &event, kBlockingEvent | kUntimedEvent);
    return event;
  }
  void destroy_event(Event event) override { check(destroy_event_, event); }
  void record(Event event, Stream stream) override { check(record_, event, stream); }
  void wait(Event event) override { check(synchronize_, event); }

  bool reached(Event event) override {
    const int status = query_(event);
    if (status != 0 && status != kNotReady) fail(query_.name, status);
    return status == 0;
  }

  void copy(Stream stream, Direction direction, void* to, void* from, size_t bytes) override {
    check(direction == Direction::kToHost ? to_host_ : to_device_, to, from, bytes, stream);
  }

  bool try_batch(Stream stream, Direction, Runs& runs) override {
    if (!batches_) return false;
    BatchAttributes attributes{kReadInStreamOrder, {}, 0};
    size_t first = 0, failed = 0;
    auto& [to, from, sizes] = runs;
    const int status = batch_13_ ? batch_13_(to.data(), from.data(), sizes.data(), sizes.size(),
                                             &attributes, &first, 1, stream)
                                 : batch_12_(to.data(), from.data(), sizes.data(), sizes.size(),
                                             &attributes, &first, 1, &failed, stream);
    if (status == kNotSupported) batches_ = false;
    return status == 0;
  }

  bool try_pitched(Stream stream, Direction direction, const Copy& copy) override {
    if (copy.pitch > static_cast<size_t>(pitch_max_)) return false;
    const Rectangle::Side host{0, 0, kHostMemory, copy.host, 0, nullptr, copy.bytes};
    const Rectangle::Side device{0, 0, kDeviceMemory, nullptr, copy.device, nullptr, copy.pitch};
    const bool to_host = direction == Direction::kToHost;
    const Rectangle area{to_host ? device : host, to_host ? host : device, copy.bytes, copy.rows};
    return pitched_(&area, stream) == 0;
  }

 private:
  [[noreturn]] void fail(const char* call, int status) const override {
    const char* name = nullptr;
    error_name_(status, &name);
    throw std::runtime_error(std::string(call) + " failed with " + (name ? name : "error") + " (" +
                             std::to_string(status) + ")");
  }

  const Library library_;
  const Call<int, const char**> error_name_ = library_.required("cuGetErrorName");
  const Call<unsigned> init_ = library_.required("cuInit");
  const Call<int*, int> get_device_ = library_.required("cuDeviceGet");
  const Call<int*, int, int> get_attribute_ = library_.required("cuDeviceGetAttribute");
  const Call<void**, int> retain_context_ = library_.required("cuDevicePrimaryCtxRetain");
  const Call<int> release_context_ = library_.required("cuDevicePrimaryCtxRelease_v2");
  const Call<void*> push_context_ = library_.required("cuCtxPushCurrent_v2");
  const Call<void**> pop_context_ = library_.required("cuCtxPopCurrent_v2");
  const Call<int*> swap_capture_mode_ = library_.required("cuThreadExchangeStreamCaptureMode");
  const Call<void*, size_t, unsigned> register_ = library_.required("cuMemHostRegister_v2");
  const Call<void*> unregister_ = library_.required("cuMemHostUnregister");
  const Call<Stream*, unsigned> create_stream_ = library_.required("cuStreamCreate");
  const Call<Stream> destroy_stream_ = library_.required("cuStreamDestroy_v2");
  const Call<Stream, int*> is_capturing_ = library_.required("cuStreamIsCapturing");
  const Call<Event*, unsigned> create_event_ = library_.required("cuEventCreate");
  const Call<Event> destroy_event_ = library_.required("cuEventDestroy_v2");
  const Call<Event, Stream> record_ = library_.required("cuEventRecord");
  const Call<Event> query_ = library_.required("cuEventQuery");
  const Call<Event> synchronize_ = library_.required("cuEventSynchronize");
  const Call<void*, void*, size_t, Stream> to_host_ = library_.required("cuMemcpyDtoHAsync_v2");
  const Call<void*, void*, size_t, Stream> to_device_ = library_.required("cuMemcpyHtoDAsync_v2");
  const Call<const Rectangle*, Stream> pitched_ = library_.required("cuMemcpy2DAsync_v2");
  // From CUDA 12.8. The one of CUDA 13 no longer tells which entry failed.
  const Call<void**, void**, size_t*, size_t, BatchAttributes*, size_t*, size_t, size_t*, Stream>
      batch_12_ = library_.optional("cuMemcpyBatchAsync");
  const Call<void**, void**, size_t*, size_t, BatchAttributes*, size_t*, size_t, Stream> batch_13_ =
      library_.optional("cuMemcpyBatchAsync_v2");

  std::atomic<bool> batches_ = batch_12_ || batch_13_;
  int device_ = 0;
  int pitch_max_ = 0;
  void* context_ = nullptr;
};

}  // namespace

std::shared_ptr<Device> open_cuda(const std::string& library, int index) {
  return make_accelerator(std::make_unique<Cuda>(library, index));
}

}  // namespace kvxferd
