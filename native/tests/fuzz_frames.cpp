// Frames whose checksums are right and whose fields are not, and gaps that no receiver would name.
#include <poll.h>

#include "fuzz.h"
#include "kernels/codec.h"
#include "rig.h"

using namespace kvxferd;

namespace {

// A quarter of blocks 1 to 3, so that there are canaries on every side of each run.
constexpr Span kSpan{1, 3, 256, 256, 4, 512, 2, 4096};
constexpr uint32_t kStreamBytes = 3 * 2 * 4 * 256, kPlanes = 2 * kLayers;
constexpr uint64_t kAttempt = 5;
constexpr int kCanary = 0xA5;

struct Frame {
  FrameHeader header;
  std::vector<Piece> pieces;
  std::vector<Run> runs = {};
};

// The sender's pool holds the streams one after another.
Run run_for(const Piece& piece, Dice& dice) {
  const uint64_t plane = 2 * (piece.layer % kLayers) + piece.segment % 2;
  const uint32_t bytes = std::clamp(piece.bytes, 1u, 2 * kStreamBytes);
  const uint32_t rows = std::gcd<uint32_t>(bytes, 1 + dice.below(64));
  return {plane * kStreamBytes + piece.offset % kStreamBytes, bytes / rows, rows - 1, bytes / rows};
}

std::vector<Frame> whole_transfer(uint64_t id, uint64_t share, Dice& dice) {
  std::vector<Piece> pieces;
  for (uint16_t plane = 0; plane < kPlanes; ++plane) {
    for (uint32_t at = 0; at < kStreamBytes; at += pieces.back().bytes) {
      const uint32_t bytes = std::min<uint32_t>(kStreamBytes - at, 1 + dice.below(kStreamBytes));
      pieces.push_back({uint16_t(plane / 2), uint16_t(plane % 2), bytes, at});
    }
  }
  dice.shuffle(pieces);
  std::vector<Frame> frames;
  for (const Piece& piece : pieces) {
    if (frames.empty() || dice.one_in(3))
      frames.push_back({{kFrameMagic, 0, 0, 0, id, kAttempt, share, 0, 0}, {}});
    frames.back().pieces.push_back(piece);
  }
  return frames;
}

// These leave each piece with its true bytes, so a transfer that completes must be exact.
void mutate_claims(std::vector<Frame>& frames, Dice& dice) {
  Frame& frame = dice.pick(frames);
  Piece& piece = dice.pick(frame.pieces);
  switch (dice.below(10)) {
    case 0:
      return dice.mutate(piece.layer);
    case 1:
      return dice.mutate(piece.segment);
    case 2:
      return dice.mutate(piece.bytes);
    case 3:
      return dice.mutate(piece.offset);
    case 4:
      return dice.mutate(frame.header.transfer);
    case 5:
      return dice.mutate(frame.header.attempt);
    case 6:
      return dice.mutate(frame.header.share);
    case 7:
      return dice.mutate(frame.header.control_entry);
    case 8:
      frame = dice.pick(frames);
      return;
    default:
      frames.insert(frames.begin() + dice.below(frames.size()), Frame(frame));
  }
}

void mutate_run(Run& run, Dice& dice) {
  switch (dice.below(4)) {
    case 0:
      return dice.mutate(run.offset);
    case 1:
      return dice.mutate(run.bytes);
    case 2:
      run.repeats = dice.instead_of(run.repeats);
      return;
    default:
      run.stride = dice.instead_of(run.stride);
  }
}

template <typename Item>
void append(std::string& bytes, const Item* items, size_t count) {
  bytes.append(reinterpret_cast<const char*>(items), count * sizeof(Item));
}

class Receiver {
 public:
  Receiver(Way way, bool staged) : way_(way), near_(1), far_(2, staged) {
    Dice dice(0);
    for (uint32_t at = 0; at < kPlanes * kStreamBytes; ++at) kv()[at] = std::byte(dice.any());
    for (uint32_t at = 1; at < kPlanes * kStreamBytes; at += 2) {  // most exponents alike
      if (!dice.one_in(8)) kv()[at] = std::byte(0x3E + dice.below(3));
    }
    near_.control_table->entry(0).open(kAttempt);
    std::memset(far_.cache->mapping().data(), kCanary, far_.cache->mapping().size());
  }

  void round(Dice& dice) {
    const bool lent = way_ == Way::kShm && !dice.one_in(4);
    const bool resumed = dice.one_in(2), lying = dice.one_in(3);
    const uint64_t mutations = dice.below(4);
    const Fd data_connection = open(resumed);
    auto frames = whole_transfer(id_, lent ? kShare : 0, dice);
    for (uint64_t i = 0; i < mutations; ++i) mutate_claims(frames, dice);
    for (Frame& frame : frames) {
      const std::string bytes = encode(frame, lying && dice.one_in(4), dice);
      send(data_connection.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    }
    shutdown(data_connection.get(), SHUT_WR);
    await_the_data_connections_end();
    if (mutations == 0 && !lying) far_.await_complete();
    const bool complete = stream_->close();
    link_->close();
    far_.await_device_copier();
    take_out_the_request(complete && !lying);
    check_canaries(kSpan.first_block + kSpan.blocks + 1);
  }

  void check_canaries(uint32_t blocks) const {
    const std::string canaries(kBlockBytes, static_cast<char>(kCanary));
    for (uint32_t plane = 0; plane < kPlanes; ++plane) {
      for (uint32_t block = 0; block < blocks; ++block)
        REQUIRE(std::memcmp(far_.block(plane, block), canaries.data(), kBlockBytes) == 0);
    }
  }

 private:
  std::byte* kv() const { return near_.cache->mapping().data(); }

  Fd open(bool resumed) {
    link_ = new_link(way_, far_, ++id_, near_);
    far_.control_table->entry(0).open(id_);
    stream_ = std::make_shared<Inbound>(far_.rank, id_, 0, id_, far_.tables(), plan_of(kSpan));
    stream_->listen(link_);
    if (resumed) link_->find_gaps();
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    link_->add_receive_connection(far_.workers, Fd(ends[1], "socketpair").get());
    return Fd(ends[0], "socketpair");
  }

  std::string encode(Frame& frame, bool lying, Dice& dice) const {
    FrameHeader& header = frame.header;
    const bool by_reference = way_ == Way::kShm && header.share != 0;
    std::string body;
    append(body, frame.pieces.data(), header.pieces = frame.pieces.size());
    for (const Piece& piece : frame.pieces) {
      Run run = run_for(piece, dice);
      if (by_reference) {
        if (lying) mutate_run(run, dice);
        append(body, &run, 1);
      } else {
        append(body, kv() + run.offset, run.all_bytes());
      }
    }
    const std::string plain = body;
    const bool compressed = !by_reference && dice.one_in(2);
    if (compressed) compress(header, body, lying && way_ == Way::kTcp, dice);
    header.payload_bytes = body.size() - header.pieces_bytes();
    if (lying && dice.one_in(2)) {
      dice.mutate(dice.one_in(2) ? header.pieces : header.payload_bytes);
      if (header.frame_bytes() < 64 << 10) body.resize(header.frame_bytes() - sizeof header);
    }
    const bool all = way_ == Way::kTcp || by_reference;
    const size_t checked = header.pieces_bytes() + (all ? header.payload_bytes : 0);
    header.body_crc = compressed && all ? crc32c(plain.data(), plain.size())
                                        : crc32c(body.data(), std::min(body.size(), checked));
    header.header_crc = header.expected_header_crc();
    std::string bytes;
    append(bytes, &header, 1);
    append(bytes, body.data(), body.size());
    return bytes;
  }

  static void compress(FrameHeader& header, std::string& body, bool damaged, Dice& dice) {
    const Run payload{header.pieces_bytes(), uint32_t(body.size() - header.pieces_bytes())};
    Source source(reinterpret_cast<const std::byte*>(body.data()), {&payload, 1});
    std::vector<std::byte> room(payload.bytes + 1024);
    Encoder encoder(room, std::nullopt);
    REQUIRE(encoder.add(source, payload.bytes));
    if (damaged) room[dice.below(dice.one_in(2) ? 8 : encoder.size())] = std::byte(dice.any());
    body.resize(payload.offset);
    append(body, room.data(), encoder.size());
    header.magic = kCompressedMagic;
  }

  void await_the_data_connections_end() const {
    while (!link_->has_failed()) {
      pollfd bell{far_.data_plane->events.descriptors().first, POLLIN, 0};
      REQUIRE(poll(&bell, 1, 20'000) == 1);
      far_.data_plane->events.take();
    }
  }

  void take_out_the_request(bool exact) const {
    const std::byte* wanted = kv();
    for (uint32_t plane = 0; plane < kPlanes; ++plane) {
      for (uint32_t run = 0; run < kStreamBytes / 256; ++run, wanted += 256) {
        std::byte* const found =
            far_.block(plane, 1 + run / 8) + 256 + run % 8 / 4 * 4096 + run % 4 * 512;
        REQUIRE((!exact || std::memcmp(found, wanted, 256) == 0));
        std::memset(found, kCanary, 256);
      }
    }
  }

  const Way way_;
  Side near_, far_;
  std::shared_ptr<Link> link_;
  std::shared_ptr<Inbound> stream_;
  uint64_t id_ = 0;
};

void rewind_at_random(Outbound& out, uint64_t generation, Dice& dice) {
  std::vector<Gap> gaps(dice.below(6));
  bool possible = true;
  for (Gap& gap : gaps) {
    gap = {uint32_t(dice.below(kLayers)), uint32_t(dice.below(2)), dice.below(kPlaneBytes)};
    if (dice.one_in(3)) dice.mutate(gap.offset);
    if (dice.one_in(12)) dice.mutate(dice.one_in(2) ? gap.layer : gap.segment);
    possible &= gap.layer < kLayers && gap.segment < 2;
  }
  try {
    out.rewind(dice.one_in(8) ? dice.instead_of(generation) : generation, gaps);
    REQUIRE(possible);
  } catch (const std::invalid_argument&) {
    REQUIRE(!possible);
    out.rewind(generation, {});  // the gaps before the wrong one are due, and nobody was woken
  }
}

}  // namespace

TEST_CASE("frames write only the request and complete it only exactly", "[fuzz]") {
  for (const Way way : {Way::kTcp, Way::kUncheckedTcp, Way::kShm}) {
    for (const bool staged : {false, true}) {
      Receiver receiver(way, staged);
      fuzz(150, [&](Dice& dice) { receiver.round(dice); });
      receiver.check_canaries(kBlocks);
    }
  }
}

TEST_CASE("gaps cost only a repeat", "[fuzz]") {
  for (const Setup setup : kSetups) {
    Pair pair(setup);
    uint64_t id = 0;
    fuzz(4, [&](Dice& dice) {
      pair.near.fill(++id);
      const auto into = pair.receive(id);
      pair.far.link->find_gaps();
      const auto out = pair.send(id, kTokens);
      for (uint64_t left = dice.below(8); left > 0; --left) {
        usleep(dice.below(300));
        rewind_at_random(*out, pair.generation, dice);
      }
      pair.finish_exactly(*into, *out);
      REQUIRE(pair.near.rank_thread->statistics().waiting_bytes == 0);
    });
  }
}
