// The 16-bit floats.
#include "model.h"

namespace npu_model {
float widen(uint16_t bits, Type type) {
  if (type == Type::BF16) return reinterpret<float>(uint32_t(bits) << 16);
  const uint32_t sign = uint32_t(bits & 0x8000) << 16, size = bits & 0x7fff;
  if (size >= 0x7c00) return reinterpret<float>(sign | 0x7f800000 | size << 13);
  return reinterpret<float>(
      sign | reinterpret<uint32_t>(size < 0x400 ? size * 0x1p-24f : reinterpret<float>((size << 13) + (112 << 23))));
}

// To nearest, ties to even. Poison stays poison.
uint16_t narrow(float value, Type type) {
  const uint32_t bits = reinterpret<uint32_t>(value), size = bits & 0x7fffffff, sign = bits >> 16 & 0x8000;
  if (size > 0x7f800000) return bits == UINT32_MAX ? UINT16_MAX : 0x7fff;
  if (type == Type::BF16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (size < 113 << 23) return sign | (reinterpret<uint32_t>(std::fabs(value) + 0.5f) & 0x7ff);
  return sign | std::min<uint32_t>((size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00);
}
}  // namespace npu_model
