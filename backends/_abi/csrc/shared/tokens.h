// Where a token's heads and indices lie.
#pragma once

#include "platform.h"

namespace rope {

struct Division {
  uint32_t quotient, remainder;
};

ROPE_DEVICE Division divide(uint32_t number, const Divisor& divisor) {
  const uint32_t quotient = (__umulhi(number, divisor.multiplier) + number) >> divisor.shift;
  return {quotient, number - quotient * divisor.value};
}

struct Token {
  uint32_t batch, sequence;
};

ROPE_DEVICE Token token_at(const Kind& kind, const Job& job, uint32_t number) {
  if (!kind.has_batch) return {0, number};
  const Division place = divide(number, job.sequence_length);
  return {place.quotient, place.remainder};
}

ROPE_DEVICE char* head_address(const Operand& operand, Token token, uint32_t head) {
  return operand.data + token.batch * operand.outer + token.sequence * operand.inner + head * operand.head;
}

ROPE_DEVICE int64_t load_index(const char* address, uint32_t bytes) {
  return bytes == 8 ? *reinterpret_cast<const int64_t*>(address) : *reinterpret_cast<const int32_t*>(address);
}

// In a move, the batch counts the layers.
ROPE_DEVICE LayerOffsets load_layer(const Kind& kind, const Job& job, Token token, uint32_t segment) {
  if (!kind.slot_bytes) return {};
  return reinterpret_cast<const LayerOffsets*>(job.layers.data + token.batch * job.layers.stride)[segment];
}

}  // namespace rope
