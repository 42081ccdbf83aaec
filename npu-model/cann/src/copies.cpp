// Copies between global memory and a core.
#include "model.h"

namespace npu_model {
namespace {
int64_t whole_blocks(int64_t bytes) { return (bytes + BLOCK - 1) / BLOCK * BLOCK; }

void require_rows(const Local& local, const DataCopyExtParams& p) {
  require_place(local, Space::UB, BLOCK);
  require_range("blockCount", p.blockCount, 0, 4095), require_range("blockLen", p.blockLen, 0, 2097151);
  require_range("srcStride", p.srcStride, 0, UINT32_MAX), require_range("dstStride", p.dstStride, 0, UINT32_MAX);
  if (p.blockLen % size_of(local.type)) fault("misaligned: blockLen is not a whole number of elements");
}
}  // namespace

void set_atomic_add(Type type) { require_type(type, {Type::F32}), core->adds = true; }
void disable_atomics() { core->adds = false; }

void store(uint64_t address, const void* from, int64_t bytes, Type type) {
  if (!core->adds) return void(std::memcpy(touch(address, bytes, Access::Write), from, bytes));
  require_type(type, {Type::F32});
  float* sums = (float*)touch(address, bytes, Access::Add);
  for (int64_t at = 0; at < bytes / 4; at++) sums[at] += ((const float*)from)[at];
}

void copy_in(const Local& to, const Global& from, const DataCopyExtParams& p, bool pads) {
  issue(PIPE_MTE2), require_rows(to, p);
  if (pads) fault("the model has no padding");
  const int64_t landed = whole_blocks(p.blockLen);
  for (int64_t row = 0; row < p.blockCount && p.blockLen; row++) {
    uint8_t* bytes = touch(to, row * (landed + p.dstStride * BLOCK), landed, Access::Write);
    std::memset(bytes + p.blockLen, POISON, landed - p.blockLen);
    std::memcpy(bytes, touch(from.address + row * (p.blockLen + p.srcStride), p.blockLen, Access::Read), p.blockLen);
  }
}

void copy_out(const Global& to, const Local& from, const DataCopyExtParams& p) {
  issue(PIPE_MTE3), require_rows(from, p);
  for (int64_t row = 0; row < p.blockCount && p.blockLen; row++) {
    const uint8_t* bytes =
        touch(from, row * (whole_blocks(p.blockLen) + p.srcStride * BLOCK), p.blockLen, Access::Read);
    store(to.address + row * (p.blockLen + p.dstStride), bytes, p.blockLen, to.type);
  }
}

void copy_blocks(const Local& to, const Global& from, const DataCopyParams& p) {
  issue(PIPE_MTE2), require_place(to, is_cube() ? Space::L1 : Space::UB, BLOCK);
  require_range("blockCount", p.blockCount, 1, 4095), require_range("blockLen", p.blockLen, 1, 65535);
  require_range("srcGap", p.srcGap, 0, 65535), require_range("dstGap", p.dstGap, 0, 65535);
  const int64_t bytes = p.blockLen * BLOCK;
  for (int64_t run = 0; run < p.blockCount; run++) {
    const uint8_t* source = touch(from.address + run * (bytes + p.srcGap * BLOCK), bytes, Access::Read);
    std::memcpy(touch(to, run * (bytes + p.dstGap * BLOCK), bytes, Access::Write), source, bytes);
  }
}

void copy_to_fractals(const Local& to, const Global& from, const Nd2NzParams& p) {
  issue(PIPE_MTE2), require_place(to, Space::L1, BLOCK), require_type(to.type, {Type::F16, Type::BF16});
  require_range("ndNum", p.ndNum, 1, 1), require_range("nValue", p.nValue, 0, 16384);
  require_range("dValue", p.dValue, 0, 65535), require_range("srcDValue", p.srcDValue, 1, 65535);
  require_range("dstNzC0Stride", p.dstNzC0Stride, 1, 16384), require_range("dstNzNStride", p.dstNzNStride, 1, 16384);
  const int64_t bytes = 2 * p.dValue;
  if (bytes > BLOCK && p.nValue > p.dstNzC0Stride) fault("overlap: rows land on those of the next 16 columns");
  for (int64_t row = 0; row < p.nValue && bytes; row++) {
    const uint8_t* source = touch(from.address + 2 * row * p.srcDValue, bytes, Access::Read);
    for (int64_t done = 0; done < bytes; done += BLOCK) {
      uint8_t* target = touch(to, done * p.dstNzC0Stride + row * p.dstNzNStride * BLOCK, BLOCK, Access::Write);
      std::memset(target, 0, BLOCK);
      std::memcpy(target, source + done, std::min(BLOCK, bytes - done));
    }
  }
}

void fill(const Local& to, int64_t repeats, int64_t blocks, int64_t gap, Bits value) {
  issue(PIPE_MTE2), require_place(to, Space::L1, BLOCK), require_type(to.type, {Type::U16, Type::F16, Type::BF16});
  require_range("repeatTimes", repeats, 0, 32767), require_range("blockNum", blocks, 0, 32767),
      require_range("dstGap", gap, 0, 32767);
  for (int64_t run = 0; run < repeats; run++)
    std::fill_n((uint16_t*)touch(to, run * (blocks + gap) * BLOCK, blocks * BLOCK, Access::Write), blocks * BLOCK / 2,
                value);
}
}  // namespace npu_model
