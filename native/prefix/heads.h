// Which heads of a block an entry has: a bit for each head of each segment of each layer.
//
// A set never changes, so the entries of one call share one, and null is the empty set.
#pragma once

#include <algorithm>
#include <memory>
#include <string>

namespace kvxferd {

struct HeadBits {
  std::string bytes;  // all sets of one scope have as many
};
using Heads = std::shared_ptr<HeadBits>;

// Relates many sets to one. Neighbouring entries mostly have the same set, so it keeps its last
// answers.
class HeadsRelation {
 public:
  explicit HeadsRelation(Heads heads) : heads_(std::move(heads)) {}

  bool within(const Heads& other) { return other && compare(other).within; }
  bool meets(const Heads& other) { return other && compare(other).meets; }
  Heads added_to(const Heads& other) {
    return other ? combine(other, sum_, [](char a, char b) { return a | b; }) : heads_;
  }
  Heads taken_from(const Heads& other) {
    if (!other || other == heads_) return nullptr;
    return combine(other, rest_, [](char a, char b) { return a & ~b; });
  }

 private:
  struct Comparison {
    Heads other;
    bool within, meets;
  };
  struct Combination {
    Heads other, result;
  };

  const Comparison& compare(const Heads& other) {
    if (last_.other != other) {
      char lacking = 0, common = 0;
      for (size_t i = 0; i < other->bytes.size(); ++i) {
        lacking |= heads_->bytes[i] & ~other->bytes[i];
        common |= heads_->bytes[i] & other->bytes[i];
      }
      last_ = {other, lacking == 0, common != 0};
    }
    return last_;
  }

  template <typename Operation>
  Heads combine(const Heads& other, Combination& last, Operation operation) {
    if (last.other != other) {
      std::string bytes(other->bytes.size(), 0);
      std::ranges::transform(other->bytes, heads_->bytes, bytes.begin(), operation);
      const bool empty = bytes.find_first_not_of('\0') == bytes.npos;
      last = {other, empty ? nullptr : std::make_shared<HeadBits>(HeadBits{std::move(bytes)})};
    }
    return last.result;
  }

  const Heads heads_;
  Comparison last_{};
  Combination sum_, rest_;
};

}  // namespace kvxferd
