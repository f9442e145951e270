// NVIDIA GPUs, through the driver API. The declarations are ours; the tests run them against
// stand-ins that are compiled with NVIDIA's headers.
#include <atomic>

#include "devices/cuda_packing.h"
#include "devices/packing.h"

namespace kvxferd {
namespace {

constexpr int kOutOfMemory = 2, kNotReady = 600, kNotSupported = 801, kCaptureImplicit = 906;
constexpr int kMaxPitchAttribute = 11, kHostPointersAttribute = 91;
constexpr int kRelaxedCapture = 2;
constexpr int kHostMemory = 1, kDeviceMemory = 2;
constexpr int kReadInStreamOrder = 1, kReadInAnyOrder = 3;
constexpr unsigned kOverlapWithCompute = 1;
constexpr unsigned kPinForAllContexts = 1, kMapToDevice = 2;
constexpr unsigned kNonBlockingStream = 1;
// Above the engine's, or the short kernel of a frame would wait for all the blocks of a long one.
constexpr int kStreamPriority = -1;
constexpr Stream kLegacyStream = 1;  // as is 0
constexpr unsigned kBlockingEvent = 1, kUntimedEvent = 2;

constexpr char kUpgrade[] = "Upgrade NVIDIA's driver to 570 or later.";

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
    check(get_attribute_, &host_pointers_, kHostPointersAttribute, device_);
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
    if (const int status = register_(memory.data(), memory.size(), kPinForAllContexts)) {
      throw Lack(describe(register_.name, status),
                 "Raise the limit on locked memory (ulimit -l), or lower staging.ring_bytes.");
    }
  }
  void unpin(std::span<std::byte> memory) override { check(unregister_, memory.data()); }

  uintptr_t allocate(size_t bytes) override {
    uintptr_t address = 0;
    const int status = allocate_(&address, bytes);
    if (status == kOutOfMemory) return 0;
    if (status != 0) fail(allocate_.name, status);
    return address;
  }
  void free(uintptr_t address) noexcept override { free_(address); }

  std::byte* allocate_host(size_t bytes) override {
    void* memory = nullptr;
    check(allocate_host_, &memory, bytes, kMapToDevice);
    return static_cast<std::byte*>(memory);
  }
  void free_host(std::byte* memory) noexcept override { free_host_(memory); }
  size_t registered_alignment() const override { return 64 << 10; }  // GPUDirect's page

  Stream create_stream() override {
    Stream stream;
    check(create_stream_, &stream, kNonBlockingStream, kStreamPriority);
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

  bool try_batch(Stream stream, Direction direction, Runs& runs,
                 std::optional<Lack>& lack) override {
    if (stream <= kLegacyStream) return false;
    // A batch takes a host pointer as the device's own, and would fault long after the call.
    if (!host_pointers_) {
      lack.emplace("the GPU cannot use the host's own pointers to pinned memory",
                   "Small pieces are still packed. For batches, use a host on which it can.");
      return false;
    }
    if (!batches_) {
      lack.emplace("the driver does not support cuMemcpyBatchAsync", kUpgrade);
      return false;
    }
    const int order = direction == Direction::kToDevice ? kReadInAnyOrder : kReadInStreamOrder;
    BatchAttributes attributes{order, {}, kOverlapWithCompute};
    size_t first = 0, failed = 0;
    auto& [to, from, sizes] = runs;
    const int status = batch_13_ ? batch_13_(to.data(), from.data(), sizes.data(), sizes.size(),
                                             &attributes, &first, 1, stream)
                                 : batch_12_(to.data(), from.data(), sizes.data(), sizes.size(),
                                             &attributes, &first, 1, &failed, stream);
    if (status == kNotSupported) batches_ = false;
    if (status != 0) lack.emplace(describe(batch_12_.name, status), kUpgrade);
    return status == 0;
  }

  bool try_pitched(Stream stream, Direction direction, const Copy& copy,
                   std::optional<Lack>& lack) override {
    if (copy.pitch > static_cast<size_t>(pitch_max_)) return false;
    const Rectangle::Side host{0, 0, kHostMemory, copy.host, 0, nullptr, copy.bytes};
    const Rectangle::Side device{0, 0, kDeviceMemory, nullptr, copy.device, nullptr, copy.pitch};
    const bool to_host = direction == Direction::kToHost;
    const Rectangle area{to_host ? device : host, to_host ? host : device, copy.bytes, copy.rows};
    const int status = pitched_(&area, stream);
    if (status != 0) lack.emplace(describe(pitched_.name, status), kUpgrade);
    return status == 0;
  }

  std::unique_ptr<Packing> open_packing(Stream stream, uint32_t checksums) override {
    return module_.open_packing(stream, checksums);
  }
  std::string checksum_name() const override { return "crc32c"; }

  // A batch slows down sharply below 28 KiB a piece. A call of its own takes about as long as
  // 256 KiB take on PCIe 5.
  size_t large_piece_bytes() const override {
    return batches_ && host_pointers_ ? 64 << 10 : 256 << 10;
  }

  std::string describe(const char* call, int status) const override {
    const char* name = nullptr;
    error_name_(status, &name);
    return std::string(call) + " failed with " + (name ? name : "error") + " (" +
           std::to_string(status) + ")";
  }

 private:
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
  const Call<uintptr_t*, size_t> allocate_ = library_.required("cuMemAlloc_v2");
  const Call<uintptr_t> free_ = library_.required("cuMemFree_v2");
  const Call<void**, size_t, unsigned> allocate_host_ = library_.required("cuMemHostAlloc");
  const Call<void*> free_host_ = library_.required("cuMemFreeHost");
  const Call<Stream*, unsigned, int> create_stream_ =
      library_.required("cuStreamCreateWithPriority");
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
  int host_pointers_ = 0;
  void* context_ = nullptr;
  CudaModule module_{*this, library_};
};

}  // namespace

std::shared_ptr<Device> open_cuda(const std::string& library, int index) {
  return make_accelerator(std::make_unique<Cuda>(library, index));
}

}  // namespace kvxferd
