// Stand-ins for libopapi, and for the task queue in libtorch_npu. An operator takes only what every
// Ascend model with CANN 8.3 runs on its AI cores, and touches only the rows that it is given.
#include "operators.h"

#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>

#include "core.h"

struct aclTensor {
  std::vector<int64_t> shape;
  aclDataType type;
  uintptr_t address;
};

struct aclIntArray {
  std::vector<int64_t> values;
};

struct aclOpExecutor {
  std::string name;
  uint64_t workspace_bytes;
  late::Kernel kernel;
};

namespace {

using Shape = std::vector<int64_t>;
constexpr int kBadArgument = 161002, kRuntimeError = 361001;

std::mutex tasks_mutex;
std::map<size_t, at_npu::native::PROC_FUNC> tasks;
size_t task_count = 0;
void (*enqueue_task)(size_t) = nullptr;

// A larger job asks for a larger workspace.
int prepare(const char* name, int64_t rows, late::Kernel kernel, uint64_t* workspace_size,
            aclOpExecutor** executor) {
  if (late::refused("prepare")) return kBadArgument;
  *workspace_size = 4096 + 256 * rows;
  *executor = new aclOpExecutor{name, *workspace_size, std::move(kernel)};
  return 0;
}

int execute(const char* name, void* workspace, uint64_t size, aclOpExecutor* given,
            aclrtStream stream) {
  const aclOpExecutor executor = *given;
  delete given;
  if (late::refused("launch")) return kRuntimeError;
  if (executor.name != name || executor.workspace_bytes != size) return kBadArgument;
  const auto kernel = [=](late::Memory& memory) {
    *memory(reinterpret_cast<uintptr_t>(workspace), size) = 0;
    executor.kernel(memory);
  };
  const late::Status status = late::launch(reinterpret_cast<late::Handle>(stream), kernel);
  return status == late::Status::kOk ? 0 : kRuntimeError;
}

// A row that is not whole 32-byte blocks would have its neighbours read and written back.
int prepare_rows(const char* name, aclTensor table, aclTensor index, aclTensor packed, bool scatter,
                 uint64_t* workspace_size, aclOpExecutor** executor) {
  if (table.shape.size() != 2 || index.shape.empty()) return kBadArgument;
  const int64_t count = index.shape[0], bytes = 2 * table.shape[1];
  const bool valid = table.type == ACL_FLOAT16 && packed.type == ACL_FLOAT16 &&
                     index.type == ACL_INT64 && table.shape[0] <= INT32_MAX &&
                     index.shape == (scatter ? Shape{count, 1} : Shape{count}) &&
                     packed.shape == Shape{count, table.shape[1]} &&
                     (bytes | table.address | packed.address) % 32 == 0;
  const auto kernel = [=](late::Memory& memory) {
    const auto* rows = reinterpret_cast<int64_t*>(memory(index.address, 8 * count));
    for (int64_t i = 0; i < count; ++i) {
      if (rows[i] < 0 || rows[i] >= table.shape[0]) throw std::runtime_error("no such row");
      char* const there = memory(table.address + rows[i] * bytes, bytes);
      char* const here = memory(packed.address + i * bytes, bytes);
      std::memcpy(scatter ? there : here, scatter ? here : there, bytes);
    }
  };
  return valid ? prepare(name, count, kernel, workspace_size, executor) : kBadArgument;
}

}  // namespace

aclTensor* aclCreateTensor(const int64_t* view, uint64_t rank, aclDataType type,
                           const int64_t* strides, int64_t offset, aclFormat format,
                           const int64_t* storage, uint64_t storage_rank, void* data) {
  const Shape shape(view, view + rank);
  bool plain = offset == 0 && format == ACL_FORMAT_ND;
  plain &= shape == Shape(storage, storage + storage_rank);
  for (int64_t stride = 1; rank-- > 0; stride *= shape[rank]) plain &= strides[rank] == stride;
  if (!plain || late::refused("create_argument")) return nullptr;
  return new aclTensor{shape, type, reinterpret_cast<uintptr_t>(data)};
}

aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t size) {
  return late::refused("create_argument") ? nullptr : new aclIntArray{{values, values + size}};
}

int aclDestroyTensor(const aclTensor* tensor) {
  delete tensor;
  return late::refused("destroy_argument");
}

int aclDestroyIntArray(const aclIntArray* array) {
  delete array;
  return late::refused("destroy_argument");
}

int aclnnIndexSelectGetWorkspaceSize(const aclTensor* self, int64_t dim, const aclTensor* index,
                                     aclTensor* out, uint64_t* size, aclOpExecutor** executor) {
  if (dim != 0) return kBadArgument;
  return prepare_rows("select", *self, *index, *out, false, size, executor);
}

int aclnnScatterNdUpdateGetWorkspaceSize(aclTensor* self, const aclTensor* index,
                                         const aclTensor* updates, uint64_t* size,
                                         aclOpExecutor** executor) {
  return prepare_rows("scatter", *self, *index, *updates, true, size, executor);
}

int aclnnReduceSumGetWorkspaceSize(const aclTensor* self, const aclIntArray* dims, bool keep_dims,
                                   aclDataType type, aclTensor* out, uint64_t* size,
                                   aclOpExecutor** executor) {
  const bool valid = self->shape.size() == 2 && dims->values == Shape{0} && !keep_dims &&
                     out->shape == Shape{self->shape[1]} && self->type == ACL_INT32 &&
                     type == ACL_INT32 && out->type == ACL_INT32 && self->address % 4 == 0;
  if (!valid) return kBadArgument;
  const auto kernel = [from = self->address, to = out->address, rows = self->shape[0],
                       width = self->shape[1]](late::Memory& memory) {
    const auto* words = reinterpret_cast<uint32_t*>(memory(from, 4 * rows * width));
    auto* const sums = reinterpret_cast<uint32_t*>(memory(to, 4 * width));
    std::fill_n(sums, width, 0);
    for (int64_t i = 0; i < rows * width; ++i) sums[i % width] += words[i];
  };
  return prepare("sum", self->shape[0], kernel, size, executor);
}

int aclnnIndexSelect(void* workspace, uint64_t size, aclOpExecutor* executor, aclrtStream stream) {
  return execute("select", workspace, size, executor, stream);
}

int aclnnScatterNdUpdate(void* workspace, uint64_t size, aclOpExecutor* executor,
                         aclrtStream stream) {
  return execute("scatter", workspace, size, executor, stream);
}

int aclnnReduceSum(void* workspace, uint64_t size, aclOpExecutor* executor, aclrtStream stream) {
  return execute("sum", workspace, size, executor, stream);
}

void late_set_task_queue(void (*enqueue)(size_t)) { enqueue_task = enqueue; }

void late_run_task(size_t number, bool dropped) {
  std::unique_lock lock(tasks_mutex);
  const auto task = tasks.extract(number);
  lock.unlock();
  if (!dropped) task.mapped()();
}

void at_npu::native::OpCommand::RunOpApiV2(const string&, const PROC_FUNC& func, bool sync) {
  if (sync) throw std::logic_error("this would wait for the stream");
  std::unique_lock lock(tasks_mutex);
  const size_t number = ++task_count;
  tasks[number] = func;
  lock.unlock();
  enqueue_task(number);
}
