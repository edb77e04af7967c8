// What a thread loads, in the order that suits the size of the grid.
//
// Each loader finds its addresses, waits for the previous kernel, and then issues its loads.
#pragma once

#include "unit.cuh"

namespace rope {

constexpr uint32_t kNoSlot = ~0u;

template <typename Address>
ROPE_DEVICE Both<Address> both_computed_now(Both<Address> addresses) {
  return {computed_now(addresses.first), computed_now(addresses.second)};
}

template <typename Unit>
struct Inputs {
  using Chunks = typename Unit::Chunks;
  using Addresses = Both<const char*>;

  Both<typename Unit::Bits> bits;
  Index position, slot;
  float scale;
  // A small grid gains from having these under way with the rest, and a large one from free registers.
  typename Unit::Angles angles;
  typename Unit::WeightBits weights;

  // For a large grid. The angles come later, once the position is known.
  template <bool kWithScale>
  ROPE_DEVICE void load(const Job& job, const Segment& segment, const Work& work, Chunks chunks) {
    // Loads return in order, so the position must go first. The assembler puts one with a condition
    // after the channels', so an absent position is read from a stand-in. With a scale it keeps the order.
    constexpr bool kStandsIn = !kWithScale;
    const bool has_positions = job.positions.bytes != 0;
    const auto source = both_computed_now(Unit::addresses(segment.source, work, chunks));
    const char* position_address =
        computed_now(has_positions || !kStandsIn ? Unit::address(job.positions, work) : segment.source.data);
    const char* slot_address = computed_now(Unit::address(job.slots, work));
    const uint32_t counted = job.first_position + work.sequence;
    position = {counted, 0};
    use_from_here(position.high, job.tokens);  // keeps the addresses from sinking below the wait
    wait_for_previous_kernel();
    release_next_kernel();

    bits = {};
    slot = {kNoSlot, kNoSlot};
    scale = 1.0f;
    if (!work.exists) return;
    if constexpr (kStandsIn) {
      const uint32_t mask = computed_now(has_positions ? ~0u : 0u);
      position.low = (in_global_memory<const uint32_t>(position_address) & mask) | (counted & ~mask);
      position.load_high(position_address, job.positions.bytes);
    } else {
      position.load(position_address, job.positions.bytes);
    }
    bits = Unit::load(source);
    slot.load(slot_address, segment.slot_bytes);
    if (kWithScale && segment.scale != nullptr) scale = in_global_memory<const float>(scale_address(segment, work));
  }

  // For a small grid. The table must be fp32.
  ROPE_DEVICE void load_with_angles(const Job& job, const Segment& segment, const Work& work, Chunks chunks) {
    const auto source = both_computed_now(Unit::addresses(segment.source, work, chunks));
    const char* position_address = computed_now(Unit::address(job.positions, work));
    const char* slot_address = computed_now(Unit::address(job.slots, work));
    const bool rotates = work.exists && work.unit < segment.rotating_units;
    position = {job.first_position + work.sequence, 0};
    uint32_t guess = rotates && job.positions.bytes != 0 ? peek(position_address) : position.low;
    const Addresses guessed_row = guessed_addresses(job, work, guess);
    wait_for_previous_kernel();
    release_next_kernel();

    bits = {};
    slot = {kNoSlot, kNoSlot};
    scale = 1.0f;
    if (!work.exists) return;
    if (rotates) Unit::load_angles(segment, guessed_row, Dtype::kFloat32, angles);
    position.load(position_address, job.positions.bytes);
    bits = Unit::load(source);
    slot.load(slot_address, segment.slot_bytes);
    if (rotates) correct_guess(job, segment, work, guess);
  }

  // The weights too, and all in one round trip to memory. What is absent is read from a stand-in and
  // then dropped: behind this many conditions, the assembler makes some loads wait for others.
  ROPE_DEVICE void load_everything(const Job& job, const Segment& segment, const Work& work, Chunks chunks) {
    const auto or_stand_in = [&](bool is_present, const void* address) {
      return computed_now((work.exists & is_present) ? static_cast<const char*>(address) : segment.source.data);
    };
    const auto both = [&](bool is_present, auto addresses) {
      return Addresses{or_stand_in(is_present, addresses.first), or_stand_in(is_present, addresses.second)};
    };
    const auto halves = [&](const Indices& indices, uint32_t bytes) {
      const char* low = Unit::address(indices, work);
      return both(bytes != 0, Addresses{low, low + (bytes == 8 ? 4 : 0)});
    };
    const auto load_index = [](Addresses from) {
      return Index{in_global_memory<const uint32_t>(from.first), in_global_memory<const uint32_t>(from.second)};
    };
    const Norm& norm = segment.norm;
    const bool rotates = work.exists & (work.unit < segment.rotating_units), has_positions = job.positions.bytes != 0;
    const Addresses position_halves = halves(job.positions, job.positions.bytes);
    const uint32_t peeked = peek(position_halves.first), counted = job.first_position + work.sequence;
    const Addresses source = both(true, Unit::addresses(segment.source, work, chunks));
    const Addresses slot_halves = halves(job.slots, segment.slot_bytes);
    const char* scale_or_stand_in = or_stand_in(segment.scale != nullptr, scale_address(segment, work));
    const Addresses weight_halves =
        both(norm.weight != nullptr, Unit::weight_addresses(norm, norm.weight_dtype, chunks));
    const bool has_later_halves = work.exists & (norm.weight != nullptr) & (norm.weight_dtype == Dtype::kFloat32);
    const uint32_t later = has_later_halves ? Unit::WeightHalf::kBytes : 0;
    const auto later_halves = both_computed_now(Addresses{weight_halves.first + later, weight_halves.second + later});
    uint32_t guess = has_positions ? peeked : counted;
    const Addresses guessed_row = guessed_addresses(job, work, guess);
    wait_for_previous_kernel();
    release_next_kernel();

    if (rotates) Unit::load_angles(segment, guessed_row, Dtype::kFloat32, angles);
    bits = {Unit::Bits::load(source.first), Unit::Bits::load(source.second)};
    position = load_index(position_halves);
    slot = load_index(slot_halves);
    weights = Unit::load_weight_bits(weight_halves, later_halves);
    scale = in_global_memory<const float>(scale_or_stand_in);
    use_from_here(position.low, job.tokens);
    if (!has_positions) position.low = counted;
    if (!work.exists | (segment.slot_bytes == 0)) slot = {kNoSlot, kNoSlot};
    if (segment.scale == nullptr) scale = 1.0f;
    if (rotates) correct_guess(job, segment, work, guess);
  }

 private:
  ROPE_DEVICE static const float* scale_address(const Segment& segment, const Work& work) {
    return segment.scale + Unit::times(work.head, segment.scale_stride);
  }

  // With a guess at the position, the table's row can be loaded beside the position, not after it.
  ROPE_DEVICE static Addresses guessed_addresses(const Job& job, const Work& work, uint32_t& guess) {
    const Addresses row = both_computed_now(Unit::angle_addresses(job, work, guess, Dtype::kFloat32));
    use_from_here(guess, job.tokens);  // which also keeps the addresses from sinking below the wait
    return row;
  }

  ROPE_DEVICE void correct_guess(const Job& job, const Segment& segment, const Work& work, uint32_t guess) {
    if (position.low == guess) return;
    Unit::load_angles(segment, Unit::angle_addresses(job, work, position.low, Dtype::kFloat32), Dtype::kFloat32,
                      angles);
  }
};

}  // namespace rope
