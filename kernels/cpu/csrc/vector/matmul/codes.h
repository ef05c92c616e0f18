// Turns a quantised panel's codes into pairs of 16-bit integers, and its scales into floats.
#pragma once

#include "../grids.h"

namespace lockstep {
namespace {

using SignedShorts = VectorOf<int16_t, 2 * kLanes>::type;

// What a code of 1 stands for.
constexpr float unit_of_codes(Values values) { return values == Values::kFp4 ? 0x1p-9f : 1; }

// One kind of code. `Zeros` if each output has one to take away.
template <Values Kind, bool Zeros = false>
struct Decoder {
  static constexpr bool kZeros = Zeros;
  static constexpr int kPairs =
      Kind == Values::kInt4 || Kind == Values::kFp4 ? 4 : 2;  // In a word.

  // `at` is the first line of some pairs, moved on to the outputs that are wanted.
  static LOCKSTEP_INLINE Bits pair(const char* at, int nth, Bits zeros) {
    const Shorts words = load<Shorts>(at + nth / kPairs * kPanel * sizeof(uint32_t));
    const int place = nth % kPairs;
    if constexpr (Kind == Values::kFp4) {
      static constexpr uint8_t kHalves[] = {0, 1,   2,   3,   4,   6,   8,   12,
                                            0, 255, 254, 253, 252, 250, 248, 244};
      const Shorts two = (Shorts)look_up(kHalves, (Bytes)((words >> place % 2 * 4) & 0x0F0F));
      return (Bits)(place < 2 ? two << 8 : two & 0xFF00);
    } else if constexpr (Kind == Values::kFp8) {
      static constexpr uint8_t kPowers[16] = {1, 2, 4, 8, 16, 32, 64, 128};
      const Shorts powers = (Shorts)look_up(kPowers, (Bytes)(words & 0x0707));
      return (Bits)((Shorts)((SignedShorts)(words << (place ? 0 : 8)) >> 11) *
                    (place ? powers >> 8 : powers & 255));
    } else {
      constexpr int kBits = 16 / kPairs;
      const SignedShorts value =
          (SignedShorts)(words << (kPairs - 1 - place) * kBits) >> (16 - kBits);
      return (Bits)(Zeros ? value - (SignedShorts)zeros : value);
    }
  }
};

template <class Visit>
LOCKSTEP_INLINE void with_decoder(const Coding& coding, Visit visit) {
  if (coding.values == Values::kFp4) return visit(Decoder<Values::kFp4>());
  if (coding.values == Values::kFp8) return visit(Decoder<Values::kFp8>());
  if (coding.values == Values::kInt4)
    return coding.zeros ? visit(Decoder<Values::kInt4, true>()) : visit(Decoder<Values::kInt4>());
  coding.zeros ? visit(Decoder<Values::kInt8, true>()) : visit(Decoder<Values::kInt8>());
}

// These take where a panel's 16 start, and the first output that is wanted.
LOCKSTEP_INLINE Bits paired_zeros(const char* at, int output) {
  const Bits zeros = (Bits)load_signed_bytes(at + output);
  return (zeros & 0xFFFF) | zeros << 16;
}

LOCKSTEP_INLINE Floats scales_of(Scales kind, const char* panel, const char* at, int output) {
  if (kind == Scales::kBf16) return (Floats)((Bits)load_signed_halves(at + 2 * output) << 16);
  if (kind == Scales::kFloat32) return load<Floats>(at + 4 * output);
  // A short float's bits, moved to float32's places, differ from it only in the exponent's bias.
  if (kind == Scales::kFloat16) {
    const Bits bits = (Bits)load_signed_halves(at + 2 * output) << 13 & 0x8FFFE000;
    return (bits & 0x0F800000) == 0x0F800000 ? (Floats)(bits | 0x7F800000)
                                             : (Floats)bits * 0x1p+112f;
  }
  const Bits byte = (Bits)load_signed_bytes(at + output);
  if (kind == Scales::kE8m0)
    return (Floats)((byte & 255) << 23 | (byte + 1 <= 1 ? Bits{} + 0x400000 : Bits{}));
  const Floats scale = (Floats)(byte << 20 & 0x87F00000) * 0x1p+120f;
  return (byte & 127) == 127 ? splat(__builtin_nanf("")) : scale * load<Floats>(panel + 4 * output);
}

LOCKSTEP_INLINE Floats even_integers(Bits pairs) {
  return __builtin_convertvector((Ints)(pairs << 16) >> 16, Floats);
}
LOCKSTEP_INLINE Floats odd_integers(Bits pairs) {
  return __builtin_convertvector((Ints)pairs >> 16, Floats);
}

}  // namespace
}  // namespace lockstep
