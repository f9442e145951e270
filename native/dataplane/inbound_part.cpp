#include "dataplane/inbound_part.h"

namespace kvxferd {

InboundPart::InboundPart(const KvCache& cache, const BlockTables& tables, Plan given, uint64_t link)
    : plan(std::move(given)), link(link), cache_(cache), tables_(tables) {
  plan.check(cache, tables);
}

void InboundPart::begin_attempt(uint64_t number) {
  attempt = number;
  last_layer = {plan.bytes(), plan.bytes(plan.first_layer() + plan.layers() - 1), now_ns()};
  admitted_.assign(plan.layers() * cache_.segments_max(), {});
  written_bytes.assign(plan.layers(), 0);
}

bool InboundPart::fits(const Piece& piece) const {
  if (piece.layer >= plan.layers() || piece.bytes == 0) return false;
  const auto& segments = plan.segments(plan.first_layer() + piece.layer);
  if (piece.segment >= segments.size()) return false;
  const uint64_t length = segments[piece.segment].bytes();
  return piece.offset <= length && piece.bytes <= length - piece.offset;
}

bool InboundPart::admit(std::span<Piece>& pieces, uint64_t& skipped, bool resumed,
                        const Capacity& capacity, Selection& kv) {
  kv.clear();
  while (!pieces.empty() && kv.bytes < capacity.bytes && kv.runs.size() < capacity.runs) {
    Piece& piece = pieces.front();
    if (!fits(piece)) return false;
    Coverage& admitted = admitted_[piece.layer * cache_.segments_max() + piece.segment];
    Piece front = piece;
    front.layer += plan.first_layer();
    if (const uint64_t present = resumed ? admitted.present_from(piece.offset) : 0) {
      if (kv.bytes > 0) break;  // the source can skip only what comes next
      front.bytes = std::min<uint64_t>(piece.bytes, present);
      skipped += front.bytes;
    } else {
      const uint64_t absent = resumed ? admitted.absent_from(piece.offset) : kUnlimited;
      const uint64_t wanted = std::min<uint64_t>(piece.bytes, absent);
      const Site& site = cache_.sites(front.layer)[piece.segment];
      front.bytes = plan.segments(front.layer)[piece.segment].locate(
          site, tables_[site.group], piece.offset, wanted, capacity, kv);
      if (!admitted.add(front.offset, front.offset + front.bytes)) return false;
      kv.pieces.push_back(front);
    }
    piece.offset += front.bytes;
    piece.bytes -= front.bytes;
    if (piece.bytes == 0) pieces = pieces.subspan(1);
  }
  return true;
}

void InboundPart::take_back(std::span<const Piece> pieces) {
  for (const Piece& piece : pieces) {
    admitted_[(piece.layer - plan.first_layer()) * cache_.segments_max() + piece.segment].remove(
        piece.offset, piece.offset + piece.bytes);
  }
}

std::vector<Gap> InboundPart::gaps() const {
  std::vector<Gap> gaps;
  for (uint32_t layer = 0; attempt > 0 && layer < plan.layers(); ++layer) {
    const auto& segments = plan.segments(plan.first_layer() + layer);
    for (uint32_t segment = 0; segment < segments.size(); ++segment) {
      const uint64_t end = admitted_[layer * cache_.segments_max() + segment].prefix();
      if (end < segments[segment].bytes()) gaps.push_back({layer, segment, end});
    }
  }
  return gaps;
}

std::vector<Gap> InboundPart::last_page() const {
  for (uint32_t layer = 0; layer < plan.layers(); ++layer) {
    const auto& segments = plan.segments(plan.first_layer() + layer);
    for (uint32_t segment = 0; segment < segments.size(); ++segment) {
      const uint64_t bytes = segments[segment].bytes();
      if (bytes > 0) return {{layer, segment, (bytes - 1) & ~uint64_t{4095}}};
    }
  }
  return {};
}

}  // namespace kvxferd
