#include "shm/host_fields.h"

#include <stdexcept>
#include <string>

namespace kvxferd {
namespace {

void check_sizes(const std::string& name, const std::vector<int32_t>& list,
                 const std::string& other_name, const std::vector<int32_t>& other) {
  if (list.empty() || other.empty() || list.size() == other.size()) return;
  throw std::invalid_argument(name + " has " + std::to_string(list.size()) + " entries, but " +
                              other_name + " has " + std::to_string(other.size()));
}

}  // namespace

void HostFields::check() const {
  check_sizes("q_seq_lens_host_values", *q_lengths, "kv_seq_lens_host_values", *kv_lengths);
  check_sizes("dp_global_token_nums", dp.global_tokens, "raw_dp_global_token_nums", dp.raw_tokens);
  check_sizes("dp_is_decode", dp.is_decode, "raw_dp_global_token_nums", dp.raw_tokens);
  check_sizes("dp_is_decode", dp.is_decode, "dp_global_token_nums", dp.global_tokens);
}

}  // namespace kvxferd
