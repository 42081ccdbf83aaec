// What a kernel calls in the model's library. It has no logic and no standard header, so kernels compile quickly.
#pragma once
#include <stdint.h>

enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_FIX, PIPE_ALL };
enum QuantMode_t { NoQuant, F322F16, F322BF16 };

// The scalar unit has no arithmetic on these.
struct half { uint16_t bits; };
struct bfloat16_t { uint16_t bits; };

namespace AscendC {
enum class TPosition { VECIN, VECOUT, VECCALC, A1, B1, A2, B2, CO1 };
enum class RoundMode { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_TRUNC };
enum class CMPMODE { LT, GT, EQ, LE, GE, NE };
enum class SELMODE { VSEL_TENSOR_SCALAR_MODE = 1, VSEL_TENSOR_TENSOR_MODE };
enum class ReduceType { SUM, MAX, MIN };
enum class ReduceOrder { ORDER_VALUE_INDEX, ORDER_ONLY_VALUE };
enum class SaturationMode { FLOAT };
enum class CacheLine { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };

// Fields are wider than the vendor's, so that a value which the chip would truncate is seen and reported.
struct DataCopyParams { int64_t blockCount, blockLen, srcGap, dstGap; };
struct DataCopyExtParams { int64_t blockCount, blockLen, srcStride, dstStride, rsv; };
struct Nd2NzParams {
  int64_t ndNum, nValue, dValue, srcNdMatrixStride, srcDValue, dstNzC0Stride, dstNzNStride, dstNzMatrixStride;
};
struct LoadData2DParams {
  int64_t startIndex, repeatTimes, srcStride, sid, dstGap;
  bool ifTranspose;
  int64_t addrMode;
};
struct MmadParams { int64_t m = 0, n = 0, k = 0; bool cmatrixInitVal = true; };
struct FixpipeParamsV220 {
  int64_t nSize = 0, mSize = 0, srcStride = 0, dstStride = 0;
  QuantMode_t quantPre = NoQuant;
};
struct BinaryRepeatParams {
  int64_t dstBlkStride, src0BlkStride, src1BlkStride, dstRepStride, src0RepStride, src1RepStride;
};
struct CopyRepeatParams { int64_t dstStride, srcStride, dstRepeatSize, srcRepeatSize; };
struct BrcbRepeatParams { int64_t dstBlkStride, dstRepStride; };
}  // namespace AscendC

namespace npu_model {
using namespace AscendC;

enum class Type { U8, U16, I32, U32, I64, F16, BF16, F32 };

// A tensor in a core's own memory. Addresses count bytes, and `end` is that of the tensor as it was declared.
struct Local { TPosition position; Type type; int64_t address, end; };
struct Global { Type type; uint64_t address; };
// The bits of a scalar operand.
using Bits = uint32_t;

enum class Op { Add, Sub, Mul, Div, Max, Min, And, Or, Not, Abs, Exp, Ln, Sqrt, ShiftRight, Copy, Duplicate };

// Which elements a vector instruction visits: `count` in a row, or `repeats` times those in `mask`.
struct Extent {
  int64_t count;
  bool repeated;
  uint64_t mask;
  int64_t repeats;
  BinaryRepeatParams strides;
};
Extent leading(int64_t mask, int64_t repeats, BinaryRepeatParams strides);

// Names the call that a fault is reported for.
void enter(const char* call, int line);
bool is_cube();
int64_t block_index();
int64_t block_count();
void init_state();
bool& saturation();

void set_flag(pipe_t from, pipe_t to, int id);
void wait_flag(pipe_t from, pipe_t to, int id);
void barrier(pipe_t pipe);
void signal_cores(int mode, pipe_t pipe, int id);
void await_cores(int id);

void declare(const Local& tensor);
void scalar_local(const Local& at, void* value, bool write);
void scalar_global(const Global& at, void* value, bool write);
void clean_cache(const Global& at, CacheLine extent);

void set_atomic_add(Type type);
void disable_atomics();
void copy_in(const Local& to, const Global& from, const DataCopyExtParams& params, bool pads);
void copy_out(const Global& to, const Local& from, const DataCopyExtParams& params);
void copy_blocks(const Local& to, const Global& from, const DataCopyParams& params);
void copy_to_fractals(const Local& to, const Global& from, const Nd2NzParams& params);
void fill(const Local& to, int64_t repeats, int64_t blocks, int64_t gap, Bits value);

void load_fractals(const Local& to, const Local& from, const LoadData2DParams& params);
void multiply(const Local& c, const Local& a, const Local& b, const MmadParams& params);
void fixpipe(const Global& to, const Local& from, const FixpipeParamsV220& params);

// A missing operand is `scalar`.
void elementwise(Op op, const Local& to, const Local* a, const Local* b, Bits scalar, const Extent& extent);
void cast(const Local& to, const Local& from, RoundMode mode, int64_t count);
void compare(const Local& to, const Local& a, const Local* b, Bits scalar, CMPMODE mode, int64_t count);
void select(const Local& to, const Local& bits, const Local& a, const Local* b, Bits scalar, SELMODE mode,
            int64_t count);
void gather(const Local& to, const Local& from, const Local& offsets, int64_t base, int64_t count);
void broadcast(const Local& to, const Local& from, int64_t repeats, const BrcbRepeatParams& params);
void reduce(ReduceType type, const Local& to, const Local& from, const Extent& extent, ReduceOrder order);

// Queues a kernel. `run` calls it with a copy of `arguments`.
void enqueue(bool mixed, uint32_t blocks, void* stream, void (*run)(const void*), const void* arguments,
             uint64_t bytes);
}  // namespace npu_model
