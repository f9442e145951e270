// What a broken engine could put into its queue, its device progress and its DP metadata.
#include <sys/msg.h>

#include "fuzz.h"
#include "rig.h"
#include "signals/readers.h"

using namespace kvxferd;

namespace {

constexpr Chunk kWhole{0, 0, kTokens};

class Signals {
 public:
  // With an attachment the queue is a foreign sender's, and else our own client's.
  explicit Signals(uint64_t attachment) : attachment_(attachment) {}
  ~Signals() {
    reader_.close();
    msgctl(queue_, IPC_RMID, nullptr);
  }

  void round(Dice& dice) {
    for (int i = 0; i < 100; ++i) {
      if (dice.one_in(10)) steps_->declare(++step_, kLayers, {}, ++run_, {kWhole});
      dice.one_in(10) ? say_barrier(dice.instead_of(run_)) : say_anything(dice);
    }
    say(layer(kLayersMax + 1), LayerMessage::payload_bytes(1));
    say_barrier(run_);
    stream_a_step_by_its_signals();
  }

 private:
  LayerMessage layer(int32_t number) const {
    return {attachment_ ? 1 : kStepTypeBase + static_cast<long>(step_), 1, number, {kWhole}};
  }

  void say(const LayerMessage& message, size_t bytes) const {
    char buffer[sizeof message + 64] = {};
    std::memcpy(buffer, &message, sizeof message);
    REQUIRE(msgsnd(queue_, buffer, bytes, 0) == 0);
  }

  void say_barrier(uint64_t runs) const {
    const BarrierMessage barrier{BarrierMessage::kType, attachment_, runs};
    REQUIRE(msgsnd(queue_, &barrier, BarrierMessage::kPayloadBytes, 0) == 0);
  }

  void say_anything(Dice& dice) const {
    LayerMessage message = layer(dice.below(kLayers));
    if (dice.one_in(4)) message.count = dice.below(kChunksMax + 1);
    std::fill_n(message.chunks, message.count, kWhole);
    size_t bytes = LayerMessage::payload_bytes(dice.one_in(2) ? message.count : kChunksMax);
    Chunk& chunk = message.chunks[0];
    int32_t* const fields[] = {&message.count, &message.layer, &chunk.slot, &chunk.cached,
                               &chunk.added};
    if (dice.one_in(2)) dice.mutate(*dice.pick(fields));
    if (dice.one_in(4)) bytes = dice.instead_of(bytes) % (sizeof message + 56);
    if (dice.one_in(4)) {
      const uint64_t types[] = {dice.instead_of(message.type), BarrierMessage::kType, kWakeType};
      message.type = std::max<long>(dice.pick(types), 1);
    }
    say(message, bytes);
  }

  // The step never ends, so only its signals can complete the transfer.
  void stream_a_step_by_its_signals() {
    const auto into = pair_.receive(++step_);
    const auto out = pair_.send(step_, 0);
    steps_->declare(step_, kLayers, {{out, kTokens}}, ++run_, {kWhole});
    for (uint32_t i = 0; i < kLayers; ++i) say(layer(i), LayerMessage::payload_bytes(1));
    pair_.await_complete();
    REQUIRE(into->close());
    out->close();
  }

  const uint64_t attachment_;
  const int queue_ = msgget(IPC_PRIVATE, 0600);
  Pair pair_{kSetups[2]};
  const std::shared_ptr<Steps> steps_ = std::make_shared<Steps>(pair_.near.data_plane);
  QueueReader reader_{steps_, pair_.near.control_table, queue_, attachment_};
  uint64_t step_ = 0, run_ = 0;
};

void publish_anything(DeviceProgress& progress, Dice& dice) {
  const auto list = [&] {
    std::vector<int32_t> values(dice.below(5));
    for (int32_t& value : values) dice.mutate(value);
    return values;
  };
  const auto moment = [&] { return static_cast<int64_t>(dice.instead_of(now_ns())); };
  progress.dp_metadata().write({dice.instead_of(kTokens), list(), list(), moment()});
  progress.publish({dice.instead_of(1), uint32_t(dice.instead_of(kLayers) % 1024),
                    static_cast<Activity>(dice.below(4)), moment()});
}

// Mostly in the counts and sizes, which lie at the start of the device progress and of its DP
// metadata.
void scribble(DeviceProgress& progress, size_t first_byte, Dice& dice) {
  auto* const words = reinterpret_cast<uint32_t*>(&progress.doorbell());
  const size_t dp_metadata = (DeviceProgress::kBytes - sizeof(DpMetadata)) / 4;
  const size_t places[] = {dice.below(32), dp_metadata + dice.below(8),
                           dp_metadata + 7 + kDpRanksMax, dice.below(DeviceProgress::kBytes / 4)};
  std::atomic_ref word(words[std::max(dice.pick(places), first_byte / 4)]);
  word = dice.instead_of(word);
}

}  // namespace

TEST_CASE("queue messages leave the next step its signals", "[fuzz]") {
  for (const uint64_t attachment : {0, 7}) {
    Signals signals(attachment);
    fuzz(20, [&](Dice& dice) { signals.round(dice); });
  }
}

// A gate that never opens gives way at its deadline, so every transfer must still complete.
TEST_CASE("device progress and dp metadata only delay their own rank", "[fuzz]") {
  for (const Setup setup : {kSetups[0], kSetups[4]}) {
    Pair pair(setup, {{true, true, true}, 64 << 10, 1, 0.5, 100'000, 1'000'000});
    Side& near = pair.near;
    near.rank_thread->join(std::make_shared<DpGroup>(false, nullptr), 1, 1 << 20);
    near.data_plane->trace.turn(true);
    uint64_t id = 0;
    fuzz(15, [&](Dice& dice) {
      near.fill(++id);
      const auto into = pair.receive(id);
      const auto out = pair.send(id, kTokens);
      for (int i = 0; i < 100; ++i) {
        publish_anything(*near.progress, dice);
        scribble(*near.progress, sizeof(Doorbell), dice);
        const StepCounts counts = near.rank_thread->statistics().counts;
        REQUIRE(std::max(counts.dp_tokens.size(), counts.dp_is_decode.size()) <= kDpRanksMax);
        REQUIRE(near.rank_thread->copying().fault.value_or("").size() <= 512);
      }
      pair.await_complete();
      REQUIRE(into->close());
      REQUIRE(pair.equal());
      out->close();
      near.await_device_copier();
    });
  }
}

TEST_CASE("doorbells cannot keep a rank from closing", "[fuzz]") {
  fuzz(20, [](Dice& dice) {
    Side side(1);
    for (int i = 0; i < 200; ++i) scribble(*side.progress, 0, dice);
    side.rank_thread->close();
  });
}
