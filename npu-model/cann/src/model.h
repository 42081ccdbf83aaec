// The state of a running block: one cube core and two vector cores.
//
// An instruction takes effect when it is issued. What makes the model strict is that each pipe has a vector clock,
// which only flags and barriers advance: two accesses to the same bytes that the clocks leave unordered are a fault,
// whichever order the chip would happen to run them in.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <deque>
#include <initializer_list>
#include <string>
#include <vector>

#include "npu_model.h"

namespace npu_model {
constexpr int PIPES = PIPE_ALL, CORES = 3, CUBE = 0;
constexpr int64_t BLOCK = 32, FRACTAL = 512;
// Every byte of memory that nothing has written. In each float type it makes a NaN.
constexpr uint8_t POISON = 0xff;

// For each pipe of each core, how many of its instructions are known to have finished.
using Clock = std::array<uint32_t, CORES * PIPES>;

enum class Space { UB, L1, L0A, L0B, L0C };
enum class Access { Read, ReadAnything, Write, Add };

// The last uses of 32 bytes of a core's memory. Instructions count from 1.
struct Uses {
  uint32_t written, writer, read[PIPES];
};

struct Memory {
  std::vector<uint8_t> bytes;
  std::vector<Uses> uses;
};

struct Flag {
  bool set;
  Clock clock;
};

struct Core {
  int index;
  std::array<Memory, 5> memories;
  std::array<Clock, PIPES> clocks;
  std::array<uint32_t, PIPES> issued;
  Flag flags[PIPES][PIPES][8];
  // What each other core has signalled to this one, by flag.
  std::deque<Clock> signals[CORES][16];
  // Lines of global memory that the scalar unit has written and not cleaned.
  std::vector<uint64_t> dirty;
  bool initialised, adds, saturates, finished;
  // The cross-core flag that it is blocked on, or -1.
  int awaited;
  pipe_t pipe;
  const char* call;
  int line;
  ucontext_t context;
  std::vector<char> stack;

  int agent(int of_pipe) const { return index * PIPES + of_pipe; }
};

extern Core* core;
extern int64_t block;

// Ends the launch with this message.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char* format, ...);
// Runs a kernel to its end, and gives its fault if it has one.
std::string run_kernel(bool mixed, uint32_t blocks, void (*run)(const void*), const void* arguments);

// Starts an instruction.
void issue(pipe_t pipe);
void require_pipe(pipe_t pipe);
// For an instruction on 16-bit floats.
void require_infinities();
const char* name_of(int pipe);
void require_range(const char* name, int64_t value, int64_t low, int64_t high);
void require_type(Type type, std::initializer_list<Type> legal);
void require_place(const Local& tensor, Space space, int64_t alignment);
int64_t size_of(Type type);

void reset_memories(Core& core);
void forget_global_uses();
Space space_of(const Local& tensor);
// The current instruction's use of some bytes, checked against bounds and against earlier uses.
uint8_t* touch(const Local& tensor, int64_t offset, int64_t bytes, Access access);
uint8_t* touch(uint64_t address, int64_t bytes, Access access);
bool is_allocated(uint64_t address, uint64_t bytes);
// A copy to global memory, which adds if atomics are on.
void store(uint64_t address, const void* from, int64_t bytes, Type type);

template <class To, class From> To reinterpret(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}
float widen(uint16_t bits, Type type);
uint16_t narrow(float value, Type type);
}  // namespace npu_model
