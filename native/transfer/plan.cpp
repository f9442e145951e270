#include "transfer/plan.h"

#include <algorithm>
#include <stdexcept>

namespace kvxferd {
namespace {

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

}  // namespace

Pool::Pool(std::optional<int> fd, std::shared_ptr<Board> board, uint32_t blocks,
           std::vector<std::vector<Site>> sites)
    : board_(std::move(board)), blocks_(blocks), sites_(std::move(sites)) {
  if (fd) mapping_.emplace(*fd, Access::kWrite);
  require(!sites_.empty() && sites_.size() <= kLayersMax, "too few or too many layers");
  for (const auto& layer : sites_) {
    require(layer.size() == planes(), "layers differ in their number of planes");
    for (uint32_t plane = 0; plane < planes(); ++plane) {
      const Site& site = layer[plane];
      require(site.block_bytes == sites_[0][plane].block_bytes, "layers differ in their shape");
      require(!mapping_ || mapping_->contains(site.offset, uint64_t{site.block_bytes} * blocks),
              "the pool's memory is smaller than its layout");
    }
  }
}

void Pool::check(const BlockTable& table) const {
  require(std::ranges::all_of(table, [&](uint32_t block) { return block < blocks_; }),
          "a block id is outside the pool");
}

Plan::Plan(uint32_t tokens, uint32_t block_tokens, std::vector<std::vector<Span>> planes,
           uint32_t first_layer, uint32_t layers)
    : tokens_(tokens),
      block_tokens_(block_tokens),
      first_layer_(first_layer),
      layers_(layers),
      planes_(std::move(planes)) {
  require(block_tokens > 0, "a block holds no tokens");
  for (const auto& spans : planes_) {
    uint64_t end = 0;
    for (const Span& span : spans) {
      const bool shares_a_block = span.blocks == 1 && span.first_block + uint64_t{1} == end;
      require(span.first_block >= end || shares_a_block, "a span is out of order");
      require(span.bytes_per_block() > 0, "a span is empty");
      end = uint64_t{span.first_block} + span.blocks;
      require(end <= UINT32_MAX, "a span is too long");
    }
    blocks_ = std::max<uint32_t>(blocks_, end);
  }
}

void Plan::check(const Pool& pool) const {
  require(planes_.size() == pool.planes(), "the plan is for another number of planes");
  require(first_layer_ < pool.layers() && layers_ > 0, "the plan is for other layers");
  for (uint32_t plane = 0; plane < pool.planes(); ++plane) {
    const uint64_t limit = pool.site(0, plane).block_bytes;
    require(bytes(plane) > 0, "the plan moves nothing");
    for (const Span& span : planes_[plane]) {
      const uint64_t reach = uint64_t{span.run_stride} * (span.runs - 1) +
                             uint64_t{span.row_stride} * (span.rows - 1) + span.run_bytes;
      require(span.offset <= limit && reach <= limit - span.offset, "a span leaves its block");
    }
  }
}

uint64_t Plan::bytes(uint32_t plane, uint32_t blocks) const {
  uint64_t total = 0;
  for (const Span& span : planes_[plane]) {
    if (blocks <= span.first_block) break;
    total += span.bytes_per_block() * std::min(span.blocks, blocks - span.first_block);
  }
  return total;
}

uint64_t Plan::locate(uint32_t plane, const Site& site, const BlockTable& table, uint64_t from,
                      uint64_t bytes, std::vector<Run>& out, size_t runs_max) const {
  uint64_t left = bytes;
  for (const Span& span : planes_[plane]) {
    const uint64_t span_bytes = span.bytes_per_block() * span.blocks;
    if (from >= span_bytes) {
      from -= span_bytes;
      continue;
    }
    uint32_t block = from / span.bytes_per_block();
    const uint64_t in_block = from % span.bytes_per_block() / span.run_bytes;
    uint32_t row = in_block / span.runs, run = in_block % span.runs;
    uint64_t skip = from % span.run_bytes;
    for (; block < span.blocks && left > 0; ++block, row = 0) {
      const uint64_t start =
          site.offset + uint64_t{site.block_bytes} * table[span.first_block + block] + span.offset;
      for (; row < span.rows; ++row, run = 0) {
        for (; run < span.runs; ++run, skip = 0) {
          if (left == 0 || out.size() >= runs_max) return bytes - left;
          const uint64_t at =
              start + uint64_t{span.row_stride} * row + uint64_t{span.run_stride} * run + skip;
          const uint64_t length = std::min(span.run_bytes - skip, left);
          if (!out.empty() && out.back().offset + out.back().bytes == at) {
            out.back().bytes += length;
          } else {
            out.push_back({at, length});
          }
          left -= length;
        }
      }
    }
    from = 0;
  }
  return bytes - left;
}

}  // namespace kvxferd
