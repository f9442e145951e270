// The CUDA kernel that packs, unpacks and checksums a frame. It includes nothing, since NVRTC has
// no headers. After a change, run `make kernel`.
//
// Each block takes one share of the frame. A `Block` is the device's in cuda_kernel.cu, and the
// host's in the tests:
//   index()                 its number in the grid
//   each_thread(body)       runs body(thread) in each of its threads, and waits for all
//   at<T>(address, count)   a pointer to global memory
#pragma once

#ifdef __CUDACC__
#define KVXFERD_KEEP_LOOP _Pragma("unroll 1")
#else
#define KVXFERD_KEEP_LOOP
#endif

namespace kvxferd::cuda_kernel {

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;

// So it takes at most 16 of an H100's 132 multiprocessors from the model. Each of those has
// kThreads * kWordsInFlight loads of 16 bytes under way, to cover the memory's latency.
constexpr u32 kBlocksMax = 16, kThreads = 512, kWordsInFlight = 4;
constexpr u32 kWordBytes = 16, kLanes = 4;
constexpr u32 kRoundBytes = kThreads * kWordBytes;  // a word for each thread

struct alignas(kWordBytes) Word {
  u32 lanes[kLanes];
};

// A piece is some rows in the engine's tensors, which fill the frame from its start to the next
// piece's. The table is an array for each field, so that a warp's reads of it are contiguous: it
// lies in host memory.
constexpr u32 kPieceBytes = 24;
constexpr u32 kAddressesAt = 0, kPitchesAt = 8, kStartsAt = 16, kRowBytesAt = 20;  // times `pieces`

struct Launch {
  u64 frame;
  u64 table;
  u64 remainders;  // one for each block, or 0 for no checksum
  u32 bytes;
  u32 share;
  u32 pieces;  // 0 if nothing moves
  u32 unpack;
  u32 first[kBlocksMax + 1];  // the piece in which each share begins, and then the last piece
};

// A block's shared memory.
struct Shared {
  u64 addresses[kThreads], pitches[kThreads];
  u32 starts[kThreads], row_bytes[kThreads];
  // Times kRoundFactor, for each nibble of a lane. Rows of 16 words cause no bank conflict.
  u32 advance[8][16];
  u32 remainders[kThreads];
};

// Polynomials modulo CRC32C's, with x^0 in the top bit. Four bytes of a frame are one as they lie.
constexpr u32 multiply(u32 a, u32 b) {
  u32 product = 0;
  KVXFERD_KEEP_LOOP
  for (; a != 0; a <<= 1) {
    if (a >> 31) product ^= b;
    b = (b >> 1) ^ (b & 1 ? 0x82F63B78 : 0);
  }
  return product;
}

// What a remainder is multiplied by when so many bytes follow.
constexpr u32 factor_of(u32 bytes) {
  u32 factor = 1u << 31;
  for (u32 square = 1u << 23; bytes != 0; bytes >>= 1, square = multiply(square, square)) {
    if (bytes & 1) factor = multiply(factor, square);
  }
  return factor;
}

constexpr u32 kLaneFactor = factor_of(4), kWordFactor = factor_of(kWordBytes),
              kRoundFactor = factor_of(kRoundBytes);

constexpr u32 least(u32 a, u32 b) { return a < b ? a : b; }

struct Place {
  u64 address;
  u32 left;  // of its row
};

// Where some bytes of the frame lie in the tensors. The searches run side by side.
template <u32 N>
void locate(const Shared& shared, u32 pieces, const u32 (&at)[N], Place (&places)[N]) {
  u32 found[N] = {};
  for (u32 half; (half = pieces / 2) != 0; pieces -= half) {
    for (u32 i = 0; i < N; ++i) found[i] += shared.starts[found[i] + half] <= at[i] ? half : 0;
  }
  for (u32 i = 0; i < N; ++i) {
    const u32 piece = found[i], row_bytes = shared.row_bytes[piece];
    const u32 inside = at[i] - shared.starts[piece];
    const u32 row = inside / row_bytes, skip = inside % row_bytes;
    places[i] = {shared.addresses[piece] + row * shared.pitches[piece] + skip, row_bytes - skip};
  }
}

template <typename Block>
void move_bytes(Block& block, const Launch& launch, const Shared& shared, u32 pieces, u32 begin,
                u32 end) {
  while (begin < end) {
    Place place[1];
    locate(shared, pieces, {begin}, place);
    const u32 count = least(place->left, end - begin);
    const u64 packed = launch.frame + begin;
    u8* const to = block.template at<u8>(launch.unpack ? place->address : packed, count);
    const u8* const from = block.template at<u8>(launch.unpack ? packed : place->address, count);
    KVXFERD_KEEP_LOOP
    for (u32 i = 0; i < count; ++i) to[i] = from[i];
    begin += count;
  }
}

// One thread's words of the frame's bytes [begin, end). Neighbouring threads take neighbouring
// words. A word that is cut, or not aligned on both sides, goes byte by byte.
template <typename Block>
void move_words(Block& block, const Launch& launch, const Shared& shared, u32 pieces, u32 begin,
                u32 end, u32 thread) {
  for (u32 first = (begin / kWordBytes + thread) * kWordBytes; first < end;
       first += kWordsInFlight * kRoundBytes) {
    u32 at[kWordsInFlight], whole = 0;
    Place places[kWordsInFlight];
    Word words[kWordsInFlight];
    for (u32 i = 0; i < kWordsInFlight; ++i) at[i] = first + i * kRoundBytes;
    locate(shared, pieces, at, places);
    for (u32 i = 0; i < kWordsInFlight; ++i) {
      const u64 packed = launch.frame + at[i], spread = places[i].address;
      const bool inside = at[i] >= begin && at[i] + kWordBytes <= end;
      if (inside && places[i].left >= kWordBytes && (packed | spread) % kWordBytes == 0) {
        words[i] = *block.template at<Word>(launch.unpack ? packed : spread, 1);
        whole |= 1 << i;
      }
    }
    for (u32 i = 0; i < kWordsInFlight; ++i) {
      const u64 to = launch.unpack ? places[i].address : launch.frame + at[i];
      if (whole >> i & 1) *block.template at<Word>(to, 1) = words[i];
    }
    KVXFERD_KEEP_LOOP
    for (u32 word = first, rest = ~whole & ((1 << kWordsInFlight) - 1); rest != 0 && word < end;
         rest >>= 1, word += kRoundBytes) {
      const u32 from = word < begin ? begin : word;
      if (rest & 1) move_bytes(block, launch, shared, pieces, from, least(word + kWordBytes, end));
    }
  }
}

// Takes the share's pieces into shared memory, as many at a time as there are threads.
template <typename Block>
void move_share(Block& block, const Launch& launch, Shared& shared, u32 begin, u32 end) {
  const u32 last = launch.first[block.index() + 1];
  for (u32 first = launch.first[block.index()]; begin < end; first += kThreads - 1) {
    const u32 pieces = least(last - first + 1, kThreads);
    block.each_thread([&](u32 thread) {
      if (thread >= pieces) return;
      const u64 table = launch.table, all = launch.pieces, i = first + thread;
      shared.addresses[thread] = *block.template at<u64>(table + kAddressesAt * all + 8 * i, 1);
      shared.pitches[thread] = *block.template at<u64>(table + kPitchesAt * all + 8 * i, 1);
      shared.starts[thread] = *block.template at<u32>(table + kStartsAt * all + 4 * i, 1);
      shared.row_bytes[thread] = *block.template at<u32>(table + kRowBytesAt * all + 4 * i, 1);
    });
    // While more follow, the last one only tells where the others end.
    const u32 stop = first + pieces > last ? end : shared.starts[kThreads - 1];
    block.each_thread(
        [&](u32 thread) { move_words(block, launch, shared, pieces, begin, stop, thread); });
    begin = stop;
  }
}

// Bytes before `start` count as zeros, which change no remainder.
template <typename Block>
Word read_word(Block& block, u64 start, int at) {
  if (at >= 0 && (start + at) % kWordBytes == 0) return *block.template at<Word>(start + at, 1);
  u64 low = 0, high = 0;
  KVXFERD_KEEP_LOOP
  for (int i = at < 0 ? 0 : at; i < at + int{kWordBytes}; ++i) {
    low = low >> 8 | high << 56;
    high = high >> 8 | u64{*block.template at<u8>(start + i, 1)} << 56;
  }
  return {{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}};
}

// The remainder of the share's bytes. A thread's words lie a round apart, and the last round ends
// with the share. Then neighbours join their remainders, in ever larger groups.
template <typename Block>
void sum_share(Block& block, const Launch& launch, Shared& shared, u32 begin, u32 end) {
  block.each_thread([&](u32 thread) {
    const u32 nibble = thread / 16, value = thread % 16;
    if (nibble < 8) shared.advance[nibble][value] = multiply(value << 4 * nibble, kRoundFactor);
  });
  const int bytes = end - begin, padding = (kRoundBytes - bytes % kRoundBytes) % kRoundBytes;
  block.each_thread([&](u32 thread) {
    Word state = {};
    KVXFERD_KEEP_LOOP
    for (int at = int(thread * kWordBytes) - padding; at < bytes; at += kRoundBytes) {
      Word word = read_word(block, launch.frame + begin, at);
      for (u32 lane = 0; lane < kLanes; ++lane) {
        for (u32 nibble = 0; nibble < 8; ++nibble) {
          word.lanes[lane] ^= shared.advance[nibble][state.lanes[lane] >> 4 * nibble & 15];
        }
      }
      state = word;
    }
    u32 remainder = 0;
    for (const u32 lane : state.lanes) remainder = multiply(remainder, kLaneFactor) ^ lane;
    shared.remainders[thread] = remainder;
  });
  KVXFERD_KEEP_LOOP
  for (u32 apart = 1, factor = kWordFactor; apart < kThreads; apart *= 2) {
    block.each_thread([&](u32 thread) {
      if (const u32 i = 2 * apart * thread; i < kThreads) {
        shared.remainders[i] =
            multiply(shared.remainders[i], factor) ^ shared.remainders[i + apart];
      }
    });
    factor = multiply(factor, factor);
  }
  block.each_thread([&](u32 thread) {
    const u64 out = launch.remainders + 4 * block.index();
    if (thread == 0) *block.template at<u32>(out, 1) = shared.remainders[0];
  });
}

// The checksum is that of the frame as it was written, even if the tensors change meanwhile.
template <typename Block>
void run(Block& block, const Launch& launch, Shared& shared) {
  const u32 begin = block.index() * launch.share, end = least(begin + launch.share, launch.bytes);
  if (launch.pieces != 0) move_share(block, launch, shared, begin, end);
  if (launch.remainders != 0) sum_share(block, launch, shared, begin, end);
}

}  // namespace kvxferd::cuda_kernel
