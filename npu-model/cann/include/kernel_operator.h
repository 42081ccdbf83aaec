// The part of the Ascend C API that attnsmith emits, as the vendor documents it for the Atlas A2.
#pragma once
#include "npu_model.h"

#define __aicore__
#define __gm__
#define __global__
#define __vector__
// A launch tells the two kinds of kernel apart by their section.
#define __mix__(cubes, vectors) __attribute__((section("npu_mix_" #cubes "_" #vectors)))
#define ASCEND_IS_AIC (npu_model::is_cube())
#define ASCEND_IS_AIV (!npu_model::is_cube())

extern "C" __attribute__((weak, visibility("hidden"))) char __start_npu_mix_1_2[], __stop_npu_mix_1_2[];

#define MODEL_LINE int line = __builtin_LINE()
#define MODEL_CALL(...) (npu_model::enter(__func__, line), npu_model::__VA_ARGS__)

namespace npu_model {
constexpr Type type_of(uint8_t*) { return Type::U8; }
constexpr Type type_of(uint16_t*) { return Type::U16; }
constexpr Type type_of(int32_t*) { return Type::I32; }
constexpr Type type_of(uint32_t*) { return Type::U32; }
constexpr Type type_of(int64_t*) { return Type::I64; }
constexpr Type type_of(half*) { return Type::F16; }
constexpr Type type_of(bfloat16_t*) { return Type::BF16; }
constexpr Type type_of(float*) { return Type::F32; }
template <class T> constexpr Type TYPE = type_of((T*)nullptr);

template <class T> Bits bits_of(T value) {
  Bits bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  return bits;
}

// What `kernel<<<blocks, 0, stream>>>` becomes.
template <class... Arguments> auto launcher(void (*kernel)(Arguments...), uint32_t blocks, int, void* stream) {
  return [=](Arguments... arguments) {
    const auto call = [=] { kernel(arguments...); };
    const auto run = [](const void* copy) { (*(decltype(call)*)copy)(); };
    const bool mixed = (char*)kernel >= __start_npu_mix_1_2 && (char*)kernel < __stop_npu_mix_1_2;
    enqueue(mixed, blocks, stream, run, &call, sizeof(call));
  };
}
}  // namespace npu_model

namespace AscendC {
template <class T> struct LocalTensor : npu_model::Local {
  LocalTensor(const Local& same) : Local{same.position, npu_model::TYPE<T>, same.address, same.end} {}
  LocalTensor(TPosition position, uint32_t address, uint32_t count, MODEL_LINE)
      : Local{position, npu_model::TYPE<T>, address, address + count * int64_t(sizeof(T))} {
    MODEL_CALL(declare(*this));
  }
  template <class U> LocalTensor(const LocalTensor<U>&) = delete;
  LocalTensor operator[](uint32_t at) const { return Local{position, type, address + at * int64_t(sizeof(T)), end}; }
  template <class U> LocalTensor<U> ReinterpretCast() const { return (const Local&)*this; }
  void SetValue(uint32_t at, T value, MODEL_LINE) const { MODEL_CALL(scalar_local((*this)[at], &value, true)); }
  T GetValue(uint32_t at, MODEL_LINE) const {
    T value;
    return MODEL_CALL(scalar_local((*this)[at], &value, false)), value;
  }
};

template <class T> struct GlobalTensor : npu_model::Global {
  void SetGlobalBuffer(T* buffer) { type = npu_model::TYPE<T>, address = uint64_t(buffer); }
  void SetValue(uint64_t at, T value, MODEL_LINE) {
    MODEL_CALL(scalar_global({type, address + at * sizeof(T)}, &value, true));
  }
  T GetValue(uint64_t at, MODEL_LINE) const {
    T value;
    return MODEL_CALL(scalar_global({type, address + at * sizeof(T)}, &value, false)), value;
  }
};

inline int64_t GetBlockIdx() { return npu_model::block_index(); }
inline int64_t GetBlockNum() { return npu_model::block_count(); }
inline void InitSocState() { npu_model::init_state(); }
template <SaturationMode> bool GetSaturationFlag() { return npu_model::saturation(); }
template <SaturationMode> void SetSaturationFlag(bool on) { npu_model::saturation() = on; }

#define MODEL_EVENT(from, to) from##_##to = PIPE_##from * 8 + PIPE_##to
#define MODEL_EVENTS(one, other) MODEL_EVENT(one, other), MODEL_EVENT(other, one)
enum class HardEvent {
  MODEL_EVENTS(MTE2, MTE1), MODEL_EVENTS(MTE1, M), MODEL_EVENTS(M, FIX), MODEL_EVENTS(MTE2, V), MODEL_EVENTS(V, MTE3),
  MODEL_EVENTS(MTE2, MTE3), MODEL_EVENTS(S, V), MODEL_EVENTS(S, MTE2), MODEL_EVENTS(S, MTE3),
};
template <HardEvent E> void SetFlag(int32_t id, MODEL_LINE) {
  MODEL_CALL(set_flag(pipe_t(int(E) / 8), pipe_t(int(E) % 8), id));
}
template <HardEvent E> void WaitFlag(int32_t id, MODEL_LINE) {
  MODEL_CALL(wait_flag(pipe_t(int(E) / 8), pipe_t(int(E) % 8), id));
}
template <pipe_t PIPE> void PipeBarrier(MODEL_LINE) { MODEL_CALL(barrier(PIPE)); }
template <uint8_t MODE, pipe_t PIPE> void CrossCoreSetFlag(uint16_t id, MODEL_LINE) {
  MODEL_CALL(signal_cores(MODE, PIPE, id));
}
inline void CrossCoreWaitFlag(uint16_t id, MODEL_LINE) { MODEL_CALL(await_cores(id)); }
template <class T, CacheLine EXTENT> void DataCacheCleanAndInvalid(const GlobalTensor<T>& at, MODEL_LINE) {
  MODEL_CALL(clean_cache(at, EXTENT));
}

#define L(T) const LocalTensor<T>&
#define G(T) const GlobalTensor<T>&
template <class T> struct DataCopyPadExtParams { bool isPad; uint8_t leftPadding, rightPadding; T paddingValue; };
template <class T> struct InitConstValueParams { int64_t repeatTimes, blockNum, dstGap; T initValue; };

template <class T> void SetAtomicAdd(MODEL_LINE) { MODEL_CALL(set_atomic_add(npu_model::TYPE<T>)); }
inline void DisableDmaAtomic() { npu_model::disable_atomics(); }
template <class T>
void DataCopyPad(L(T) to, G(T) from, const DataCopyExtParams& p, const DataCopyPadExtParams<T>& pad, MODEL_LINE) {
  MODEL_CALL(copy_in(to, from, p, pad.isPad || pad.leftPadding || pad.rightPadding));
}
template <class T> void DataCopyPad(G(T) to, L(T) from, const DataCopyExtParams& p, MODEL_LINE) {
  MODEL_CALL(copy_out(to, from, p));
}
template <class T> void DataCopy(L(T) to, G(T) from, const DataCopyParams& p, MODEL_LINE) {
  MODEL_CALL(copy_blocks(to, from, p));
}
template <class T> void DataCopy(L(T) to, G(T) from, const Nd2NzParams& p, MODEL_LINE) {
  MODEL_CALL(copy_to_fractals(to, from, p));
}
template <class T> void Fill(L(T) to, const InitConstValueParams<T>& p, MODEL_LINE) {
  MODEL_CALL(fill(to, p.repeatTimes, p.blockNum, p.dstGap, npu_model::bits_of(p.initValue)));
}

template <class T> void LoadData(L(T) to, L(T) from, const LoadData2DParams& p, MODEL_LINE) {
  MODEL_CALL(load_fractals(to, from, p));
}
template <class T, class U, class S> void Mmad(L(T) c, L(U) a, L(S) b, const MmadParams& p, MODEL_LINE) {
  MODEL_CALL(multiply(c, a, b, p));
}
template <class T, class U> void Fixpipe(G(T) to, L(U) from, const FixpipeParamsV220& p, MODEL_LINE) {
  MODEL_CALL(fixpipe(to, from, p));
}

#define MODEL_VECTOR(op, ...) MODEL_CALL(elementwise(npu_model::Op::op, to, __VA_ARGS__))
#define MODEL_UNARY(op) \
  template <class T> void op(L(T) to, L(T) a, int32_t count, MODEL_LINE) { MODEL_VECTOR(op, &a, nullptr, 0, {count}); }
#define MODEL_BINARY(op) \
  template <class T> void op(L(T) to, L(T) a, L(T) b, int32_t count, MODEL_LINE) { \
    MODEL_VECTOR(op, &a, &b, 0, {count}); \
  } \
  template <class T> \
  void op(L(T) to, L(T) a, L(T) b, int64_t mask, int64_t repeats, const BinaryRepeatParams& p, MODEL_LINE) { \
    MODEL_VECTOR(op, &a, &b, 0, npu_model::leading(mask, repeats, p)); \
  }
#define MODEL_SCALAR(name, op) \
  template <class T> void name(L(T) to, L(T) a, const T& b, int32_t count, MODEL_LINE) { \
    MODEL_VECTOR(op, &a, nullptr, npu_model::bits_of(b), {count}); \
  }
MODEL_UNARY(Not) MODEL_UNARY(Abs) MODEL_UNARY(Exp) MODEL_UNARY(Ln) MODEL_UNARY(Sqrt)
MODEL_BINARY(Add) MODEL_BINARY(Sub) MODEL_BINARY(Mul) MODEL_BINARY(Div) MODEL_BINARY(Max) MODEL_BINARY(Min)
MODEL_BINARY(And) MODEL_BINARY(Or)
MODEL_SCALAR(Adds, Add) MODEL_SCALAR(Muls, Mul) MODEL_SCALAR(Maxs, Max) MODEL_SCALAR(Mins, Min)
MODEL_SCALAR(ShiftRight, ShiftRight)

template <class T> void Duplicate(L(T) to, const T& value, int32_t count, MODEL_LINE) {
  MODEL_VECTOR(Duplicate, nullptr, nullptr, npu_model::bits_of(value), {count});
}
template <class T>
void Duplicate(L(T) to, const T& value, uint64_t mask[], int64_t repeats, int64_t block, int64_t repeat, MODEL_LINE) {
  MODEL_VECTOR(Duplicate, nullptr, nullptr, npu_model::bits_of(value),
               {0, true, mask[1] ? 0 : mask[0], repeats, {block, 0, 0, repeat}});
}
template <class T> void Copy(L(T) to, L(T) a, int64_t mask, int64_t repeats, const CopyRepeatParams& p, MODEL_LINE) {
  MODEL_VECTOR(Copy, &a, nullptr, 0,
               npu_model::leading(mask, repeats, {p.dstStride, p.srcStride, 0, p.dstRepeatSize, p.srcRepeatSize}));
}
template <class T, class U> void Cast(L(T) to, L(U) from, RoundMode mode, uint32_t count, MODEL_LINE) {
  MODEL_CALL(cast(to, from, mode, count));
}
template <class T, class U> void Compare(L(U) to, L(T) a, L(T) b, CMPMODE mode, uint32_t count, MODEL_LINE) {
  MODEL_CALL(compare(to, a, &b, 0, mode, count));
}
template <class T, class U> void Compares(L(U) to, L(T) a, T b, CMPMODE mode, uint32_t count, MODEL_LINE) {
  MODEL_CALL(compare(to, a, nullptr, npu_model::bits_of(b), mode, count));
}
template <class T, class U> void Select(L(T) to, L(U) bits, L(T) a, L(T) b, SELMODE mode, uint32_t count, MODEL_LINE) {
  MODEL_CALL(select(to, bits, a, &b, 0, mode, count));
}
template <class T, class U> void Select(L(T) to, L(U) bits, L(T) a, T b, SELMODE mode, uint32_t count, MODEL_LINE) {
  MODEL_CALL(select(to, bits, a, nullptr, npu_model::bits_of(b), mode, count));
}
template <class T> void Gather(L(T) to, L(T) from, L(uint32_t) offsets, uint32_t base, uint32_t count, MODEL_LINE) {
  MODEL_CALL(gather(to, from, offsets, base, count));
}
template <class T> void Brcb(L(T) to, L(T) from, int64_t repeats, const BrcbRepeatParams& p, MODEL_LINE) {
  MODEL_CALL(broadcast(to, from, repeats, p));
}
template <ReduceType TYPE, class T>
void ReduceRepeat(L(T) to, L(T) from, int32_t mask, int32_t repeats, int32_t to_repeat, int32_t block, int32_t repeat,
                  ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX, MODEL_LINE) {
  MODEL_CALL(reduce(TYPE, to, from, npu_model::leading(mask, repeats, {0, block, 0, to_repeat, repeat}), order));
}
#undef L
#undef G
}  // namespace AscendC
