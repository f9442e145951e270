#include <catch2/catch.hpp>
#include <list>

#include "prefix/host_index.h"

using namespace kvxferd;

namespace {

constexpr uint64_t kPage = 4096, kPages = 12;
constexpr int kHeads = 4;

Heads heads_of(int bits) { return std::make_shared<HeadBits>(HeadBits{std::string(1, bits)}); }

// What each head of each page holds: a key of a scope, or 0 while it is being written.
struct Memory {
  template <typename Visit>
  void each(const Places& places, size_t entry, int bits, Visit visit) {
    for (const Extent& extent : places[entry]) {
      for (uint64_t at = extent.offset; at < extent.offset + extent.bytes; at += kPage) {
        for (int head = 0; head < kHeads; ++head) {
          if (bits >> head & 1) visit(cells.at(at / kPage)[head]);
        }
      }
    }
  }
  void put(const Places& places, size_t entry, int bits, uint64_t content) {
    each(places, entry, bits, [&](uint64_t& cell) { cell = content; });
  }
  void check(const Places& places, const std::vector<uint64_t>& contents, int bits) {
    REQUIRE(places.count() == contents.size());
    for (size_t entry = 0; entry < contents.size(); ++entry) {
      each(places, entry, bits, [&](uint64_t cell) { REQUIRE(cell == contents[entry]); });
    }
  }

  std::array<std::array<uint64_t, kHeads>, kPages> cells{};
};

struct PoolCall {
  PoolCall(std::shared_ptr<Scope> scope, int bits, uint32_t first, uint32_t fetch, bool writes)
      : reservation(std::move(scope), heads_of(bits), first, fetch), bits(bits), writes(writes) {}

  Reservation reservation;
  int bits;
  bool writes;
  std::vector<uint64_t> contents;  // of its places
};

}  // namespace

TEST_CASE("a read finds only what finished writes put there and nothing leaks") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    HostIndex index(kPages * kPage, 1000);
    std::array<std::shared_ptr<Scope>, 2> scopes;
    const auto renew = [&](int n) { scopes[n] = index.new_scope("", (1 + 2 * n) * kPage, 1, !n); };
    renew(0), renew(1);
    Memory memory;
    std::list<PoolCall> calls;
    std::list<std::tuple<Snapshot, std::vector<uint64_t>, int>> snapshots;

    for (uint32_t step = 1; step <= 80; ++step) {
      const int n = random() % 2, bits = std::array{15, 3, 12, 1, 6}[random() % 5];
      const uint32_t first = random() % 3, count = 1 + random() % 4, prompt = random() % 2;
      const auto content_of = [&](Key key) { return (key ^ scopes[n]->salt).low | 1; };
      std::string keys;
      for (uint32_t i = 0; i < count; ++i) Key{2 * (8 * prompt + first + i), 0}.append_to(keys);
      const unsigned action = random() % 16;

      if (action < 5) {
        const uint32_t fetch = action == 0 ? step : 0;
        PoolCall& call = calls.emplace_back(scopes[n], bits, first, fetch, true);
        index.follow(call.reservation, Key{2 * (8 * prompt + first) - 2, 0});
        for (auto [at, end] : index.write(call.reservation, keys, random() % 5)) {
          for (; at < end; ++at) {
            memory.put(*call.reservation.places, call.contents.size(), fetch ? 15 : bits, 0);
            call.contents.push_back(content_of(Key::at(keys, at)));
          }
        }
      } else if (action < 7) {
        const std::string found = index.find(*scopes[n], keys, heads_of(bits), true);
        PoolCall& call = calls.emplace_back(scopes[n], bits, first, 0, false);
        for (size_t at = 0; at < count; ++at) {
          if (found[at] != static_cast<char>(Presence::kHere)) continue;
          index.read(call.reservation, keys.substr(at * sizeof(Key), sizeof(Key)));
          call.contents.push_back(content_of(Key::at(keys, at)));
        }
      } else if (action == 7) {
        auto& [taken, contents, _] = snapshots.emplace_back(
            index.snapshot(*scopes[n], keys, heads_of(bits)), std::vector<uint64_t>(), bits);
        for (size_t at = 0; at < Key::count_in(taken.keys); ++at) {
          contents.push_back(content_of(Key::at(taken.keys, at)));
        }
      } else if (action == 8 && random() % 3 == 0) {
        scopes[n]->flushed = true;
        renew(n);
        index.sweep(0, random() % 12);
      } else if (!calls.empty()) {
        const auto call = std::next(calls.begin(), random() % calls.size());
        if (call->writes && action > 9) {
          for (size_t at = 0; at < call->contents.size(); ++at) {
            memory.put(*call->reservation.places, at, call->bits, call->contents[at]);
          }
          while (index.commit(call->reservation, heads_of(15), 2)) continue;
        }
        while (index.release(call->reservation, 2)) continue;
        calls.erase(call);
      }

      for (PoolCall& call : calls) {
        if (!call.writes) memory.check(*call.reservation.places, call.contents, call.bits);
      }
      for (const auto& [taken, contents, its_bits] : snapshots) {
        if (index.unchanged(taken)) memory.check(*taken.places, contents, its_bits);
      }
    }

    for (PoolCall& call : calls) index.release(call.reservation, SIZE_MAX);
    REQUIRE(index.uses == 0);
    Reservation all(index.new_scope("", kPages * kPage, 1, true), heads_of(15), 0, 0);
    index.write(all, std::string(sizeof(Key), 'z'), SIZE_MAX);
    REQUIRE(index.entries() == 1);
    REQUIRE((*all.places)[0].size() == 1);  // the free extents have joined again
  }
}
