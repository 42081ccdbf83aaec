// The cube unit. A fractal is 16 by 16. L0A orders fractals and their elements by row, L0B its fractals by row and
// their elements by column, and L0C its fractals by column and their elements by row.
#include "model.h"

namespace npu_model {
namespace {
constexpr int64_t SIDE = 16, AREA = SIDE * SIDE;

int64_t fractals(int64_t length) { return (length + SIDE - 1) / SIDE; }

float operand(uint16_t bits, Type type, const char* name) {
  if (bits == (POISON << 8 | POISON)) fault("uninitialised: an element of the %s matrix", name);
  return widen(bits, type);
}

void add_multiple(float* __restrict sums, const float* __restrict row, float factor, int64_t count) {
  for (int64_t at = 0; at < count; at++) sums[at] += factor * row[at];
}
}  // namespace

void load_fractals(const Local& to, const Local& from, const LoadData2DParams& p) {
  issue(PIPE_MTE1), require_place(from, Space::L1, BLOCK), require_type(to.type, {Type::F16, Type::BF16});
  require_place(to, to.position == TPosition::B2 ? Space::L0B : Space::L0A, FRACTAL);
  require_range("startIndex", p.startIndex, 0, 65535), require_range("repeatTimes", p.repeatTimes, 0, 255);
  require_range("srcStride", p.srcStride, 0, 65535), require_range("dstGap", p.dstGap, 0, 65535);
  require_range("sid", p.sid, 0, 0), require_range("addrMode", p.addrMode, 0, 0);
  for (int64_t at = 0; at < p.repeatTimes; at++) {
    const auto* source =
        (const uint16_t*)touch(from, (p.startIndex + at * p.srcStride) * FRACTAL, FRACTAL, Access::ReadAnything);
    auto* target = (uint16_t*)touch(to, at * (1 + p.dstGap) * FRACTAL, FRACTAL, Access::Write);
    if (!p.ifTranspose) std::memcpy(target, source, FRACTAL);
    else for (int64_t place = 0; place < AREA; place++) target[place] = source[place % SIDE * SIDE + place / SIDE];
  }
}

void multiply(const Local& c, const Local& a, const Local& b, const MmadParams& p) {
  issue(PIPE_M), require_place(c, Space::L0C, 1024), require_place(a, Space::L0A, FRACTAL),
      require_place(b, Space::L0B, FRACTAL);
  require_type(c.type, {Type::F32}), require_type(a.type, {Type::F16, Type::BF16}), require_type(b.type, {a.type});
  require_range("m", p.m, 0, 4095), require_range("n", p.n, 0, 4095), require_range("k", p.k, 0, 4095);
  require_infinities();
  if (!p.m || !p.n || !p.k) return;
  const int64_t ms = fractals(p.m), ns = fractals(p.n), ks = fractals(p.k);
  // The chip itself orders a large product after the one that it adds to.
  if (!p.cmatrixInitVal && (p.m / SIDE) * (p.n / SIDE) >= 10)
    core->clocks[PIPE_M][core->agent(PIPE_M)] = core->issued[PIPE_M] - 1;
  const auto* left = (const uint16_t*)touch(a, 0, ms * ks * FRACTAL, Access::Read);
  const auto* right = (const uint16_t*)touch(b, 0, ks * ns * FRACTAL, Access::Read);
  if (!p.cmatrixInitVal) touch(c, 0, ms * ns * AREA * 4, Access::Read);
  float* result = (float*)touch(c, 0, ms * ns * AREA * 4, Access::Write);
  if (p.cmatrixInitVal) std::memset(result, POISON, ms * ns * AREA * 4);
  static std::vector<float> wide, sums;
  wide.resize(p.k * p.n), sums.resize(p.n);
  for (int64_t k = 0; k < p.k; k++)
    for (int64_t n = 0; n < p.n; n++)
      wide[k * p.n + n] =
          operand(right[(k / SIDE * ns + n / SIDE) * AREA + n % SIDE * SIDE + k % SIDE], b.type, "right");
  for (int64_t m = 0; m < p.m; m++) {
    std::fill(sums.begin(), sums.end(), 0.f);
    for (int64_t k = 0; k < p.k; k++) {
      // A single row is read as a plain vector.
      const int64_t place = p.m == 1 ? k : (m / SIDE * ks + k / SIDE) * AREA + m % SIDE * SIDE + k % SIDE;
      add_multiple(sums.data(), &wide[k * p.n], operand(left[place], a.type, "left"), p.n);
    }
    for (int64_t n = 0; n < p.n; n++) {
      float& sum = result[(n / SIDE * ms * SIDE + m) * SIDE + n % SIDE];
      sum = p.cmatrixInitVal ? sums[n] : sum + sums[n];
    }
  }
}

void fixpipe(const Global& to, const Local& from, const FixpipeParamsV220& p) {
  issue(PIPE_FIX), require_place(from, Space::L0C, 64), require_type(from.type, {Type::F32});
  require_type(to.type, {Type::F32}), require_range("quantPre", p.quantPre, NoQuant, NoQuant);
  require_range("nSize", p.nSize, 0, 4095), require_range("mSize", p.mSize, 0, 8192);
  require_range("srcStride", p.srcStride, 0, 65535), require_range("dstStride", p.dstStride, 1, UINT32_MAX);
  if (p.nSize % SIDE) fault("misaligned: nSize is %ld, not a multiple of 16", p.nSize);
  if (p.mSize > 1 && p.dstStride < p.nSize) fault("overlap: dstStride is less than nSize");
  const float* columns[256];
  for (int64_t at = 0; at < p.nSize / SIDE; at++)
    columns[at] = (const float*)touch(from, at * p.srcStride * SIDE * 4, p.mSize * SIDE * 4, Access::Read);
  float row[4096];
  for (int64_t m = 0; m < p.mSize && p.nSize; m++) {
    for (int64_t at = 0; at < p.nSize / SIDE; at++) std::copy_n(columns[at] + m * SIDE, SIDE, row + at * SIDE);
    store(to.address + m * p.dstStride * 4, row, p.nSize * 4, to.type);
  }
}
}  // namespace npu_model
