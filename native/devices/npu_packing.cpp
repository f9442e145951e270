// The memory that a frame's pieces lie in is described as one table, with rows of the largest size
// that all of them are made of. IndexSelect then packs the frame, and ScatterNdUpdate unpacks it.
// The table may span several allocations, of which they touch only the rows that they are given.
#include "devices/npu_packing.h"

#include <algorithm>
#include <bit>
#include <initializer_list>

#include "devices/packing.h"
#include "kernels/crc32c.h"

namespace kvxferd {
namespace {

// Any bytes move as float16, the one type that every model's ScatterNdUpdate takes.
constexpr int kFloat16 = 1, kInt32 = 3, kInt64 = 9;
constexpr int kPlainFormat = 2;
// An AI core moves blocks of 32 bytes. For a shorter row it might write back the bytes beside it,
// which the engine may be changing.
constexpr size_t kRowBytesMin = 32, kRowBytesMax = 8 << 10;
constexpr size_t kIndicesMax = TableRing::kTableBytesMax / sizeof(int64_t);
// The operators' kernels count rows in 32 bits.
constexpr size_t kTableRowsMax = INT32_MAX;

// For the checksum, a frame is rows of so many 32-bit words. The device adds up each column, and
// the host takes the CRC32C of those sums and of the bytes after the last whole row. Stale or torn
// bytes pass only if every column's changes cancel. 1016 is 8 x 127, so pieces that have swapped
// places fall into other columns, unless they are a multiple of 127 x 32 bytes apart.
constexpr size_t kColumns = 1016, kSumsBytes = kColumns * sizeof(uint32_t);

constexpr char kFix[] = "Install CANN's operator package for this NPU, and source its set_env.sh.";

// An aclTensor or an aclIntArray.
using Argument = std::unique_ptr<void, int (*)(void*)>;

class Operators {
 public:
  explicit Operators(const std::string& path) : library_(path, "packing needs CANN's operators") {}

  template <typename... Args>
  struct Operator {
    Call<Args..., uint64_t*, void**> prepare;
    Call<void*, uint64_t, void*, Stream> run;
  };

  Argument tensor(uintptr_t address, int type, std::initializer_list<size_t> sizes) const {
    const std::vector<int64_t> shape(sizes.begin(), sizes.end());
    const int64_t strides[] = {shape.back(), 1}, *const own = strides + 2 - shape.size();
    return made(create_tensor_(shape.data(), shape.size(), type, own, 0, kPlainFormat, shape.data(),
                               shape.size(), as_pointer(address)),
                destroy_tensor_);
  }

  Argument axis(int64_t number) const { return made(create_array_(&number, 1), destroy_array_); }

 private:
  static Argument made(void* handle, const Call<void*>& destroy) {
    if (handle == nullptr) throw std::runtime_error("CANN made no argument for an operator");
    return {handle, destroy.function};
  }

  template <typename... Args>
  using Create = void* (*)(Args...);
  using CreateTensor = Create<const int64_t*, uint64_t, int, const int64_t*, int64_t, int,
                              const int64_t*, uint64_t, void*>;
  using CreateArray = Create<const int64_t*, uint64_t>;

  const Library library_;
  const CreateTensor create_tensor_ =
      reinterpret_cast<CreateTensor>(library_.required("aclCreateTensor").address);
  const CreateArray create_array_ =
      reinterpret_cast<CreateArray>(library_.required("aclCreateIntArray").address);
  const Call<void*> destroy_tensor_ = library_.required("aclDestroyTensor");
  const Call<void*> destroy_array_ = library_.required("aclDestroyIntArray");

 public:
  const Operator<void*, int64_t, void*, void*> select = {
      library_.required("aclnnIndexSelectGetWorkspaceSize"), library_.required("aclnnIndexSelect")};
  const Operator<void*, void*, void*> scatter = {
      library_.required("aclnnScatterNdUpdateGetWorkspaceSize"),
      library_.required("aclnnScatterNdUpdate")};
  const Operator<void*, void*, bool, int, void*> reduce = {
      library_.required("aclnnReduceSumGetWorkspaceSize"), library_.required("aclnnReduceSum")};
};

struct Range {
  uintptr_t low = UINTPTR_MAX, high = 0;

  Range with(const Copy& copy) const {
    const uintptr_t end = copy.device + (copy.rows - 1) * copy.pitch + copy.bytes;
    return {std::min(low, copy.device), std::max(high, end)};
  }
};

size_t row_bytes_of(std::span<const Copy> copies) {
  size_t bits = kRowBytesMax;
  for (const Copy& copy : copies) {
    bits |= (copy.device - copies[0].device) | copy.bytes | (copy.rows > 1 ? copy.pitch : 0);
  }
  return size_t{1} << std::countr_zero(bits);
}

class NpuPacking final : public Packing {
 public:
  NpuPacking(Driver& driver, const Operators& operators, Stream stream, uint32_t checksums)
      : Packing(driver, stream),
        operators_(operators),
        inputs_(driver, TableRing::kTableBytesMax + kRowBytesMax),
        workspace_(driver, stream),
        summed_bytes_(checksums) {
    if (checksums != 0) results_.emplace(driver, checksums * 2 * kSumsBytes);
  }

  size_t alignment() const override { return kRowBytesMin; }

  void move(Direction direction, std::span<const Copy> copies, uintptr_t frame) override {
    const size_t row_bytes = row_bytes_of(copies);
    in_parts(copies, kIndicesMax * row_bytes, SIZE_MAX, [&](std::span<const Copy> part, size_t) {
      while (!part.empty()) {
        Range table = Range().with(part[0]);
        size_t count = 1;
        for (; count < part.size(); ++count) {
          const Range wider = table.with(part[count]);
          if ((wider.high - wider.low) / row_bytes > kTableRowsMax) break;
          table = wider;
        }
        frame += move_rows(direction, part.first(count), table, row_bytes, frame);
        part = part.subspan(count);
      }
    });
  }

  void sum(uintptr_t address, size_t bytes, uint32_t index) override {
    const size_t rows = bytes / kSumsBytes, rest = bytes % kSumsBytes;
    const uintptr_t sums = inputs_.address() + TableRing::kTableBytesMax;
    summed_bytes_[index] = bytes;
    if (rows != 0) {
      run(operators_.reduce, operators_.tensor(address, kInt32, {rows, kColumns}).get(),
          operators_.axis(0).get(), false, kInt32,
          operators_.tensor(sums, kInt32, {kColumns}).get());
    }
    const Copy results[] = {{result_of(index), sums, rows != 0 ? kSumsBytes : 0, 1, 0},
                            {result_of(index) + kSumsBytes, address + bytes - rest, rest, 1, 0}};
    driver_.copy_plainly(stream_, Direction::kToHost, results);
  }

  uint32_t checksum(uint32_t index) override {
    return finish(result_of(index), result_of(index) + kSumsBytes, summed_bytes_[index]);
  }

 private:
  static uint32_t finish(const void* sums, const void* rest, size_t bytes) {
    const uint32_t crc = crc32c(sums, bytes < kSumsBytes ? 0 : kSumsBytes, bytes);
    return crc32c(rest, bytes % kSumsBytes, crc);
  }

  uint32_t checksum_on_host(std::span<const std::byte> frame) const override {
    const size_t summed = frame.size() - frame.size() % kSumsBytes;
    std::array<uint32_t, kColumns> sums{};
    for (size_t at = 0; at < summed; at += sizeof(uint32_t)) {
      uint32_t word;
      std::memcpy(&word, &frame[at], sizeof word);
      sums[at / sizeof word % kColumns] += word;
    }
    return finish(sums.data(), frame.data() + summed, frame.size());
  }

  std::byte* result_of(uint32_t index) const { return results_->data() + index * 2 * kSumsBytes; }

  // Returns how many bytes that is.
  size_t move_rows(Direction direction, std::span<const Copy> copies, Range range, size_t row_bytes,
                   uintptr_t frame) {
    const size_t bytes = bytes_of(copies), count = bytes / row_bytes, width = row_bytes / 2;
    auto* const indices = reinterpret_cast<int64_t*>(tables_.take(count * sizeof(int64_t)));
    const int shift = std::countr_zero(row_bytes);
    int64_t* next = indices;
    for (const Copy& copy : copies) {
      for (size_t row = 0; row < copy.rows; ++row) {
        const size_t first = copy.device + row * copy.pitch - range.low;
        for (size_t at = 0; at < copy.bytes; at += row_bytes) *next++ = (first + at) >> shift;
      }
    }
    const uintptr_t index = inputs_.address();
    driver_.copy(stream_, Direction::kToDevice, as_pointer(index), indices, count * sizeof *next);
    const size_t rows = (range.high - range.low) / row_bytes;
    const Argument table = operators_.tensor(range.low, kFloat16, {rows, width});
    const Argument packed = operators_.tensor(frame, kFloat16, {count, width});
    if (direction == Direction::kToHost) {
      run(operators_.select, table.get(), int64_t{0},
          operators_.tensor(index, kInt64, {count}).get(), packed.get());
    } else {
      run(operators_.scatter, table.get(), operators_.tensor(index, kInt64, {count, 1}).get(),
          packed.get());
    }
    return bytes;
  }

  template <typename... Args>
  void run(const Operators::Operator<Args...>& op, std::type_identity_t<Args>... arguments) {
    uint64_t bytes = 0;
    void* executor = nullptr;
    if (const int status = op.prepare(arguments..., &bytes, &executor)) {
      throw Lack(driver_.describe(op.prepare.name, status), kFix);
    }
    void* const workspace = bytes == 0 ? nullptr : as_pointer(workspace_.at_least(bytes));
    driver_.check(op.run, workspace, bytes, executor, stream_);
  }

  const Operators operators_;
  const DeviceBuffer inputs_;  // an operator's indices, and then the column sums
  Scratch workspace_;
  std::vector<size_t> summed_bytes_;
  std::optional<HostBuffer> results_;  // for each checksum: the sums, and then the rest
};

Operators load(const std::string& path) {
  try {
    return Operators(path);
  } catch (const std::runtime_error& error) {
    throw Lack(error.what(), kFix);
  }
}

}  // namespace

std::unique_ptr<Packing> open_npu_packing(Driver& driver, const std::string& operators,
                                          Stream stream, uint32_t checksums) {
  return std::make_unique<NpuPacking>(driver, load(operators), stream, checksums);
}

}  // namespace kvxferd
