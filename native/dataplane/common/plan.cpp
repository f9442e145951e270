#include "dataplane/common/plan.h"

#include <algorithm>
#include <stdexcept>

namespace kvxferd {
namespace {

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

void append(std::vector<Run>& runs, Run run) {
  Run* const last = runs.empty() ? nullptr : &runs.back();
  if (last && last->repeats == 0 && run.repeats == 0 && last->offset + last->bytes == run.offset) {
    last->bytes += run.bytes;
  } else {
    runs.push_back(run);
  }
}

}  // namespace

KvCache::KvCache(std::optional<int> fd, std::shared_ptr<ControlTable> control_table,
                 std::vector<uint32_t> blocks, std::vector<std::vector<Site>> sites)
    : control_table_(std::move(control_table)),
      blocks_(std::move(blocks)),
      sites_(std::move(sites)) {
  if (fd) mapping_.emplace(*fd, Access::kWrite);
  require(!sites_.empty() && sites_.size() <= kLayersMax, "too few or too many layers");
  for (const auto& layer : sites_) {
    require(layer.size() <= kSegmentsMax, "a layer has too many planes");
    segments_max_ = std::max<uint32_t>(segments_max_, layer.size());
    for (const Site& site : layer) {
      require(site.group < blocks_.size(), "a plane is in no group");
      const uint64_t bytes = uint64_t{site.block_bytes} * blocks_[site.group];
      require(!mapping_ || mapping_->contains(site.offset, bytes),
              "the cache's memory is smaller than its layout");
    }
  }
}

void KvCache::check(const BlockTables& tables) const {
  require(tables.size() == blocks_.size(), "the block tables are for other groups");
  for (size_t group = 0; group < tables.size(); ++group) {
    const auto inside = [blocks = blocks_[group]](uint32_t block) { return block < blocks; };
    require(std::ranges::all_of(tables[group], inside), "a block id is outside the cache");
  }
}

SegmentPlan::SegmentPlan(uint32_t tokens, uint32_t block_tokens, std::vector<Span> spans)
    : tokens_(tokens), block_tokens_(block_tokens), spans_(std::move(spans)) {
  require(block_tokens > 0, "a block holds no tokens");
  for (const Span& span : spans_) {
    const bool shares_a_block = span.blocks == 1 && span.first_block + uint64_t{1} == blocks_;
    require(span.first_block >= blocks_ || shares_a_block, "a span is out of order");
    require(span.bytes_per_block() > 0, "a span is empty");
    require(span.blocks <= UINT32_MAX - span.first_block && span.offset <= UINT32_MAX,
            "a span is too long");
    blocks_ = span.first_block + span.blocks;
    bytes_ += span.bytes_per_block() * span.blocks;
    reach_ = std::max(reach_, span.offset + uint64_t{span.run_stride} * (span.runs - 1) +
                                  uint64_t{span.row_stride} * (span.rows - 1) + span.run_bytes);
  }
}

uint64_t SegmentPlan::final_bytes(uint32_t written, size_t entries) const {
  const uint32_t final = written >= tokens_ ? blocks_ : written / block_tokens_;
  const uint32_t blocks = std::min<size_t>(final, entries);
  uint64_t total = 0;
  for (const Span& span : spans_) {
    if (blocks <= span.first_block) break;
    total += span.bytes_per_block() * std::min(span.blocks, blocks - span.first_block);
  }
  return total;
}

uint64_t SegmentPlan::locate(const Site& site, const BlockTable& table, uint64_t from,
                             uint64_t bytes, const Capacity& capacity, Selection& out) const {
  const uint64_t wanted = std::min(bytes, capacity.bytes - out.bytes);
  uint64_t left = wanted;
  const auto full = [&] { return left == 0 || out.runs.size() >= capacity.runs; };
  for (const Span& span : spans_) {
    const uint64_t span_bytes = span.bytes_per_block() * span.blocks;
    if (from >= span_bytes) {
      from -= span_bytes;
      continue;
    }
    const bool repeats = span.runs > 1 && span.run_stride <= Run::kStrideMax;
    uint32_t block = from / span.bytes_per_block();
    const uint64_t in_block = from % span.bytes_per_block() / span.run_bytes;
    uint32_t row = in_block / span.runs, run = in_block % span.runs;
    uint32_t skip = std::exchange(from, 0) % span.run_bytes;
    for (; block < span.blocks && !full(); ++block, row = 0) {
      const uint64_t start =
          site.offset + uint64_t{site.block_bytes} * table[span.first_block + block] + span.offset;
      for (; row < span.rows && !full(); ++row, run = 0) {
        for (; run < span.runs && !full(); skip = 0) {
          Run next{start + uint64_t{span.row_stride} * row + uint64_t{span.run_stride} * run + skip,
                   static_cast<uint32_t>(std::min<uint64_t>(span.run_bytes - skip, left))};
          if (repeats && next.bytes == span.run_bytes) {
            const uint64_t whole = std::min<uint64_t>(span.runs - run, left / span.run_bytes);
            next.repeats = std::min<uint64_t>(whole - 1, Run::kRepeatsMax);
            next.stride = next.repeats > 0 ? span.run_stride : 0;
          }
          append(out.runs, next);
          left -= next.all_bytes();
          run += next.repeats + 1;
        }
      }
    }
  }
  out.bytes += wanted - left;
  return wanted - left;
}

Plan::Plan(uint32_t first_layer, std::vector<uint16_t> layer_kinds,
           std::vector<std::vector<SegmentPlan>> kinds)
    : first_layer_(first_layer),
      layers_(layer_kinds.size()),
      shared_(std::make_shared<Shared>(Shared{std::move(layer_kinds), std::move(kinds)})) {
  for (uint32_t index = 0; index < layers(); ++index) {
    require(shared_->layer_kinds[index] < shared_->kinds.size(), "a layer is of no kind");
    bytes_ += bytes(first_layer_ + index);
  }
}

void Plan::check(const KvCache& cache) const {
  require(uint64_t{first_layer_} + layers() <= cache.layers(), "the plan is for other layers");
  require(bytes_ > 0, "the plan moves nothing");
  for (uint32_t layer = first_layer_; covers(layer); ++layer) {
    const auto fits = [](auto& segment, auto& site) { return segment.reach() <= site.block_bytes; };
    require(std::ranges::equal(segments(layer), cache.sites(layer), fits),
            "the plan is for other planes");
  }
}

void Plan::check(const KvCache& cache, const BlockTables& tables) const {
  check(cache);
  for (uint32_t layer = first_layer_; covers(layer); ++layer) {
    const auto fits = [&](const SegmentPlan& segment, const Site& site) {
      return segment.blocks() <= tables[site.group].size();
    };
    require(std::ranges::equal(segments(layer), cache.sites(layer), fits),
            "the block table is too short");
  }
}

uint64_t Plan::bytes(uint32_t layer) const {
  uint64_t total = 0;
  for (const SegmentPlan& segment : segments(layer)) total += segment.bytes();
  return total;
}

}  // namespace kvxferd
