/* The float formats: as_T reads a register's bits as a T, and of_T rounds a value to a T's bits.
   Every NaN becomes the one that a card produces. */
#pragma once
#include <math.h>

#include "warp.h"

#define BIT_CAST(From, To, value) ((union { From from; To to; }){.from = (value)}.to)

INLINE double as_f64(u64 bits) { return BIT_CAST(u64, double, bits); }
INLINE float as_f32(u64 bits) { return BIT_CAST(u32, float, bits); }
INLINE float as_tf32(u64 bits) { return as_f32(bits & 0xFFFFE000); }
INLINE float as_bf16(u64 bits) { return as_f32((u32)bits << 16); }
INLINE float as_f16(u64 bits) { return BIT_CAST(u16, _Float16, bits); }
INLINE float as_e5m2(u64 bits) { return as_f16(bits << 8); }

/* In a half's fields, its value is too small by the difference of the two biases. */
INLINE float as_e4m3(u64 bits) {
  u32 sign = bits & 0x80;
  u32 magnitude = bits & 0x7F;
  return magnitude == 0x7F ? NAN : as_f16(sign << 8 | magnitude << 7) * 256;
}

/* Drops the low bits of a float, rounding to the nearest and ties to even. */
INLINE u32 rounded_top_bits(float value, int dropped) {
  u32 bits = BIT_CAST(float, u32, value);
  u32 under_half = (1u << (dropped - 1)) - 1;
  return (bits + under_half + (bits >> dropped & 1)) >> dropped;
}

INLINE u64 of_f64(double value) { return BIT_CAST(double, u64, value); }
INLINE u32 of_f32(float value) { return isnan(value) ? 0x7FFFFFFF : BIT_CAST(float, u32, value); }
INLINE u16 of_bf16(float value) { return isnan(value) ? 0x7FFF : rounded_top_bits(value, 16); }
INLINE u16 of_f16(float value) { return isnan(value) ? 0x7FFF : BIT_CAST(_Float16, u16, value); }

/* Saturates, as `.satfinite` does. */
INLINE u8 of_e4m3(float value) {
  enum { BIAS_DIFFERENCE = 127 - 7 };
  float size = fminf(fabsf(value), 448);
  u32 subnormal = rintf(size * 512);
  u32 normal = rounded_top_bits(size, 20) - (BIAS_DIFFERENCE << 3);
  u32 sign = BIT_CAST(float, u32, value) >> 24 & 0x80;
  return isnan(value) ? 0x7F : sign | (size < 0x1p-6f ? subnormal : normal);
}

/* `.ftz`: a subnormal becomes zero. */
INLINE float flushed(float value) { return fabsf(value) < 0x1p-126f ? copysignf(0, value) : value; }
