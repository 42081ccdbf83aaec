// The vector unit. Of the types that the chip has for each instruction, it has those that attnsmith uses.
#include "model.h"

namespace npu_model {
namespace {
// A repeat is eight blocks.
constexpr int64_t LANES = 64, BLOCK_LANES = 8;

void start(std::initializer_list<const Local*> operands) {
  issue(PIPE_V);
  for (const Local* operand : operands)
    if (operand) require_place(*operand, Space::UB, BLOCK);
}

// A source may be the destination itself, or apart from it.
const uint8_t* source(const Local& from, int64_t offset, int64_t bytes, const Local& to, int64_t to_offset,
                      int64_t to_bytes) {
  const int64_t begin = from.address + offset, to_begin = to.address + to_offset;
  if (begin < to_begin + to_bytes && to_begin < begin + bytes && (begin != to_begin || bytes != to_bytes))
    fault("overlap: a source and the destination overlap in part");
  return touch(from, offset, bytes, Access::Read);
}

template <class T> const T* whole(const Local* from, int64_t count, const Local& to, int64_t to_bytes) {
  return from ? (const T*)source(*from, 0, count * size_of(from->type), to, 0, to_bytes) : nullptr;
}

void require_apart(const Local& to, const Local& from) {
  if (to.address == from.address) fault("overlap: the source is the destination");
}

void require_repeats(const Extent& extent, int64_t widest_stride) {
  const BinaryRepeatParams& s = extent.strides;
  require_range("repeatTime", extent.repeats, 0, 255);
  if (!extent.mask) fault("out of range: the mask must have 1 to 64 lanes");
  for (int64_t stride :
       {s.dstBlkStride, s.src0BlkStride, s.src1BlkStride, s.dstRepStride, s.src0RepStride, s.src1RepStride})
    require_range("a stride", stride, 0, widest_stride);
}

template <class T, class F> void each(void* to, const void* a, const void* b, Bits scalar, int64_t count, F function) {
  const T *x = (const T*)a, *y = (const T*)b, constant = reinterpret<T>(scalar);
  if (b) for (int64_t at = 0; at < count; at++) ((T*)to)[at] = function(x[at], y[at]);
  else for (int64_t at = 0; at < count; at++) ((T*)to)[at] = function(x[at], constant);
}

// NaN wins, so that poison can't hide behind a maximum.
float greater(float x, float y) { return x > y || x != x ? x : y; }
float lesser(float x, float y) { return x < y || x != x ? x : y; }

void apply(Op op, Type type, void* to, const void* a, const void* b, Bits scalar, int64_t count) {
#define CASE(name, T, value) case Op::name: return each<T>(to, a, b, scalar, count, [](T x, T y) -> T { return value; })
  if (op == Op::Copy) return void(std::memmove(to, a, count * size_of(type)));
  if (op == Op::Duplicate) return void(std::fill_n((uint32_t*)to, count, scalar));
  if (type == Type::F32) {
    switch (op) {
      CASE(Add, float, x + y); CASE(Sub, float, x - y); CASE(Mul, float, x * y); CASE(Div, float, x / y);
      CASE(Max, float, greater(x, y)); CASE(Min, float, lesser(x, y));
      CASE(Abs, float, std::fabs(x));
      CASE(Exp, float, x < -104 ? 0 : std::exp(x));
      CASE(Ln, float, std::log(x));
      CASE(Sqrt, float, std::sqrt(x));
      default: break;
    }
  } else if (type == Type::I32) {
    switch (op) {
      CASE(Add, uint32_t, x + y); CASE(Sub, uint32_t, x - y); CASE(Mul, uint32_t, x * y);
      CASE(Max, int32_t, std::max(x, y)); CASE(Min, int32_t, std::min(x, y));
      default: break;
    }
  } else if (type == Type::U16) {
    switch (op) {
      CASE(And, uint16_t, x & y); CASE(Or, uint16_t, x | y); CASE(Not, uint16_t, ~x);
      default: break;
    }
  } else if (type == Type::U32 && op == Op::ShiftRight) {
    require_range("scalarValue", scalar, 0, 32);
    return each<uint32_t>(to, a, b, scalar, count, [](uint64_t x, uint32_t y) { return x >> y; });
  }
  require_type(type, {});
#undef CASE
}

// Reads come before writes within a repeat, so a read of what an earlier repeat wrote is a hazard.
void repeat(Op op, const Local& to, const Local* a, const Local* b, Bits scalar, const Extent& extent, int64_t index) {
  const BinaryRepeatParams& s = extent.strides;
  for (int64_t at = 0; at < 8; at++) {
    const uint8_t lanes = extent.mask >> at * BLOCK_LANES;
    if (!lanes) continue;
    const int64_t place = (index * s.dstRepStride + at * s.dstBlkStride) * BLOCK;
    const auto* x =
        a ? touch(*a, (index * s.src0RepStride + at * s.src0BlkStride) * BLOCK, BLOCK, Access::Read) : nullptr;
    const auto* y =
        b ? touch(*b, (index * s.src1RepStride + at * s.src1BlkStride) * BLOCK, BLOCK, Access::Read) : nullptr;
    uint32_t result[BLOCK_LANES], *target = (uint32_t*)touch(to, place, BLOCK, Access::Write);
    apply(op, to.type, result, x, y, scalar, BLOCK_LANES);
    for (int lane = 0; lane < BLOCK_LANES; lane++)
      if (lanes >> lane & 1) target[lane] = result[lane];
  }
}

float rounded(float value, RoundMode mode) {
  return mode == RoundMode::CAST_FLOOR   ? std::floor(value)
         : mode == RoundMode::CAST_TRUNC ? std::trunc(value)
                                         : std::nearbyint(value);
}

int32_t saturated(float value) {
  return value != value ? 0 : value >= 0x1p31f ? INT32_MAX : int32_t(std::max(value, -0x1p31f));
}

template <class T> bool holds(CMPMODE mode, T x, T y) {
  const bool outcomes[] = {x < y, x > y, x == y, x <= y, x >= y, x != y};
  return outcomes[int(mode)];
}
}  // namespace

Extent leading(int64_t mask, int64_t repeats, BinaryRepeatParams strides) {
  return {0, true, mask < 1 || mask > LANES ? 0 : UINT64_MAX >> (LANES - mask), repeats, strides};
}

void elementwise(Op op, const Local& to, const Local* a, const Local* b, Bits scalar, const Extent& extent) {
  start({&to, a, b});
  if (extent.repeated || op == Op::Duplicate) require_type(to.type, {Type::F32, Type::I32, Type::U32});
  if (extent.repeated) {
    require_repeats(extent, op == Op::Copy ? 4095 : 255);
    for (int64_t index = 0; index < extent.repeats; index++) repeat(op, to, a, b, scalar, extent, index);
    return;
  }
  require_range("count", extent.count, 0, INT32_MAX);
  const int64_t bytes = extent.count * size_of(to.type);
  const void *x = whole<void>(a, extent.count, to, bytes), *y = whole<void>(b, extent.count, to, bytes);
  apply(op, to.type, touch(to, 0, bytes, Access::Write), x, y, scalar, extent.count);
}

void cast(const Local& to, const Local& from, RoundMode mode, int64_t count) {
  start({&to, &from});
  if (size_of(to.type) == 2 || size_of(from.type) == 2) require_infinities();
  const void* in = whole<void>(&from, count, to, count * size_of(to.type));
  void* out = touch(to, 0, count * size_of(to.type), Access::Write);
  const bool plain = mode == RoundMode::CAST_NONE, nearest = mode == RoundMode::CAST_RINT;
  const auto is = [&](Type source, Type target) { return from.type == source && to.type == target; };
#define CONVERT(From, To, value) \
  for (int64_t at = 0; at < count; at++) { \
    const From x = ((const From*)in)[at]; \
    ((To*)out)[at] = value; \
  }
  if (is(Type::U8, Type::F16) && plain) CONVERT(uint8_t, uint16_t, narrow(x, Type::F16))
  else if ((is(Type::F16, Type::F32) || is(Type::BF16, Type::F32)) && plain)
    CONVERT(uint16_t, float, widen(x, from.type))
  else if ((is(Type::F32, Type::F16) && plain) || ((is(Type::F32, Type::F16) || is(Type::F32, Type::BF16)) && nearest))
    CONVERT(float, uint16_t, narrow(x, to.type))
  else if (is(Type::I32, Type::F32) && (plain || nearest)) CONVERT(int32_t, float, float(x))
  else if (is(Type::F32, Type::I32) && !plain) CONVERT(float, int32_t, saturated(rounded(x, mode)))
  else if (is(Type::F32, Type::F32) && !plain) CONVERT(float, float, rounded(x, mode))
  else fault("illegal type: there is no such conversion with this rounding mode");
#undef CONVERT
}

void compare(const Local& to, const Local& a, const Local* b, Bits scalar, CMPMODE mode, int64_t count) {
  start({&to, &a, b}), require_type(to.type, {Type::U8});
  require_type(a.type, {Type::F32, mode == CMPMODE::EQ ? Type::I32 : Type::F32});
  if (count % LANES) fault("misaligned: a count of %ld is not a multiple of 256 bytes", count);
  const auto *x = whole<Bits>(&a, count, to, count / 8), *y = whole<Bits>(b, count, to, count / 8);
  uint8_t* bits = touch(to, 0, count / 8, Access::Write);
  std::memset(bits, 0, count / 8);
  for (int64_t at = 0; at < count; at++) {
    const Bits other = b ? y[at] : scalar;
    bits[at / 8] |=
        (a.type == Type::I32 ? x[at] == other : holds(mode, reinterpret<float>(x[at]), reinterpret<float>(other)))
        << at % 8;
  }
}

void select(const Local& to, const Local& mask, const Local& a, const Local* b, Bits scalar, SELMODE mode,
            int64_t count) {
  start({&to, &mask, &a, b}), require_type(to.type, {Type::F32}),
      require_type(mask.type, {Type::U8, Type::U16, Type::U32});
  require_range("selMode", int(mode), b ? 2 : 1, b ? 2 : 1);
  const uint8_t* bits = source(mask, 0, (count + 7) / 8, to, 0, 4 * count);
  const auto *x = whole<Bits>(&a, count, to, 4 * count), *y = whole<Bits>(b, count, to, 4 * count);
  Bits* out = (Bits*)touch(to, 0, 4 * count, Access::Write);
  for (int64_t at = 0; at < count; at++) out[at] = bits[at / 8] >> at % 8 & 1 ? x[at] : b ? y[at] : scalar;
}

void gather(const Local& to, const Local& from, const Local& offsets, int64_t base, int64_t count) {
  start({&to, &from, &offsets}), require_type(to.type, {Type::F32, Type::I32, Type::U32});
  require_apart(to, from), require_apart(to, offsets);
  const auto* places = whole<uint32_t>(&offsets, count, to, 4 * count);
  uint8_t* out = touch(to, 0, 4 * count, Access::Write);
  for (int64_t at = 0; at < count; at++) {
    if ((base + places[at]) % 4) fault("misaligned: an offset of %u bytes", places[at]);
    std::memcpy(out + 4 * at, touch(from, base + places[at], 4, Access::Read), 4);
  }
}

void broadcast(const Local& to, const Local& from, int64_t repeats, const BrcbRepeatParams& p) {
  start({&to, &from}), require_type(to.type, {Type::F32, Type::I32, Type::U32}), require_apart(to, from);
  require_range("repeatTime", repeats, 0, 255), require_range("dstBlkStride", p.dstBlkStride, 1, 65535);
  const auto* values = (const Bits*)touch(from, 0, repeats * BLOCK, Access::Read);
  for (int64_t at = 0; at < 8 * repeats; at++)
    std::fill_n((Bits*)touch(to, (at / 8 * p.dstRepStride + at % 8 * p.dstBlkStride) * BLOCK, BLOCK, Access::Write),
                BLOCK_LANES, values[at]);
}

void reduce(ReduceType type, const Local& to, const Local& from, const Extent& extent, ReduceOrder order) {
  start({&from}), require_place(to, Space::UB, 4), require_type(to.type, {Type::F32}), require_repeats(extent, 65535);
  if (type != ReduceType::SUM && order != ReduceOrder::ORDER_ONLY_VALUE) fault("the model writes no indices");
  const BinaryRepeatParams& s = extent.strides;
  for (int64_t index = 0; index < extent.repeats; index++) {
    float lanes[LANES];
    int64_t count = __builtin_popcountll(extent.mask);
    for (int64_t at = 0; at * BLOCK_LANES < count; at++)
      std::memcpy(lanes + at * BLOCK_LANES,
                  touch(from, (index * s.src0RepStride + at * s.src0BlkStride) * BLOCK, BLOCK, Access::Read), BLOCK);
    // Neighbours first, as a binary tree.
    for (int64_t step = 1; step < count; step *= 2)
      for (int64_t at = 0; at + step < count; at += 2 * step) {
        const float x = lanes[at], y = lanes[at + step];
        lanes[at] = type == ReduceType::SUM ? x + y : type == ReduceType::MAX ? greater(x, y) : lesser(x, y);
      }
    std::memcpy(touch(to, index * s.dstRepStride * 4, 4, Access::Write), lanes, 4);
  }
}
}  // namespace npu_model
