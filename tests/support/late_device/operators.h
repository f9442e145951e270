// CANN's operators, and torch_npu's task queue, as far as kvxferd calls them.
//
// No wheel has the operators' headers. Where CANN's own are found, these must agree with them.
#pragma once

#include <acl/acl_base.h>

#include <functional>
#include <string>

#if __has_include(<aclnnop/aclnn_index_select.h>)
#include <aclnnop/aclnn_index_select.h>
#include <aclnnop/aclnn_reduce_sum.h>
#include <aclnnop/aclnn_scatter_nd_update.h>
#endif

struct aclTensor;
struct aclIntArray;
struct aclOpExecutor;

extern "C" {

aclTensor* aclCreateTensor(const int64_t* view_dims, uint64_t view_dims_num, aclDataType data_type,
                           const int64_t* stride, int64_t offset, aclFormat format,
                           const int64_t* storage_dims, uint64_t storage_dims_num,
                           void* tensor_data);
aclIntArray* aclCreateIntArray(const int64_t* value, uint64_t size);
int aclDestroyTensor(const aclTensor* tensor);
int aclDestroyIntArray(const aclIntArray* array);

int aclnnIndexSelectGetWorkspaceSize(const aclTensor* self, int64_t dim, const aclTensor* index,
                                     aclTensor* out, uint64_t* workspace_size,
                                     aclOpExecutor** executor);
int aclnnScatterNdUpdateGetWorkspaceSize(aclTensor* self, const aclTensor* index,
                                         const aclTensor* updates, uint64_t* workspace_size,
                                         aclOpExecutor** executor);
int aclnnReduceSumGetWorkspaceSize(const aclTensor* self, const aclIntArray* dims, bool keep_dims,
                                   aclDataType type, aclTensor* out, uint64_t* workspace_size,
                                   aclOpExecutor** executor);
int aclnnIndexSelect(void* workspace, uint64_t size, aclOpExecutor* executor, aclrtStream stream);
int aclnnScatterNdUpdate(void* workspace, uint64_t size, aclOpExecutor* executor,
                         aclrtStream stream);
int aclnnReduceSum(void* workspace, uint64_t size, aclOpExecutor* executor, aclrtStream stream);

// The task queue itself is in frameworks.py. It is given a number for each task, to run it by.
void late_set_task_queue(void (*enqueue)(size_t task));
void late_run_task(size_t task, bool dropped);

}  // extern "C"

namespace at_npu::native {

using std::string;
using PROC_FUNC = std::function<int()>;

class OpCommand {
 public:
  static void RunOpApiV2(const string& op_name, const PROC_FUNC& func, bool sync = false);
};

}  // namespace at_npu::native
