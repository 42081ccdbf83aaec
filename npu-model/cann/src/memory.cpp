// Capacities, alignment, poison, and the search for accesses that nothing orders.
#include <unordered_map>

#include "model.h"

namespace npu_model {
namespace {
// The API keeps the top 8 KiB of the 192 KiB of UB, and 128 bytes of L1.
constexpr int64_t CAPACITY[] = {184 << 10, (512 << 10) - 128, 64 << 10, 64 << 10, 128 << 10};
const char* const SPACE_NAMES[] = {"UB", "L1", "L0A", "L0B", "L0C"};
constexpr uint64_t LINE = 1024, CACHE_LINE = 64;

// A use of part of one line of global memory.
struct GlobalUse {
  uint16_t begin, end;
  Access access;
  int agent;
  uint32_t instruction;
  // -1 if it stands for uses by several blocks.
  int64_t block;
};
std::unordered_map<uint64_t, std::vector<GlobalUse>> global_uses;

bool has_space(const Core& core, Space space) { return (core.index == CUBE) != (space == Space::UB); }

// The scalar unit keeps its own order.
bool has_finished(int agent, uint32_t instruction) {
  return core->clocks[core->pipe][agent] >= instruction || (core->pipe == PIPE_S && agent == core->agent(PIPE_S));
}

const char* verb(Access access) { return access == Access::Write || access == Access::Add ? "writes" : "reads"; }

[[noreturn]] void hazard(Space space, int64_t address, Access access, int other, const char* doing) {
  fault("hazard: %s %s %s at %#lx, which %s may still be %s", name_of(core->pipe), verb(access),
        SPACE_NAMES[int(space)], address, name_of(other), doing);
}

void use_line(std::vector<GlobalUse>& uses, GlobalUse use) {
  for (size_t at = 0; at < uses.size();) {
    const GlobalUse& old = uses[at];
    const bool overlaps = old.begin < use.end && use.begin < old.end;
    const bool commutes = old.access == use.access && use.access != Access::Write;
    if (overlaps && !commutes && (old.block != block || !has_finished(old.agent, old.instruction)))
      fault("hazard: %s %s global memory that %s of %s %s, and nothing orders the two", name_of(core->pipe),
            verb(use.access), name_of(old.agent % PIPES),
            old.block != block                 ? "another block"
            : old.agent / PIPES == core->index ? "this core"
                                               : "another core",
            verb(old.access));
    const bool covered = use.begin <= old.begin && old.end <= use.end;
    const bool same =
        commutes && (old.block == block ? old.agent == use.agent : old.begin == use.begin && old.end == use.end);
    if (!covered || !(same || use.access == Access::Write)) {
      at++;
      continue;
    }
    if (old.block != block) use.block = -1;
    uses[at] = uses.back(), uses.pop_back();
  }
  uses.push_back(use);
}
}  // namespace

void reset_memories(Core& core) {
  for (int space = 0; space < 5; space++) {
    const int64_t bytes = has_space(core, Space(space)) ? CAPACITY[space] : 0;
    core.memories[space].bytes.assign(bytes, POISON);
    core.memories[space].uses.assign(bytes / BLOCK, {});
  }
}

void forget_global_uses() { global_uses = {}; }

int64_t size_of(Type type) {
  constexpr int64_t sizes[] = {1, 2, 4, 4, 8, 2, 2, 4};
  return sizes[int(type)];
}

void require_type(Type type, std::initializer_list<Type> legal) {
  const char* const names[] = {"uint8_t", "uint16_t", "int32_t", "uint32_t", "int64_t", "half", "bfloat16_t", "float"};
  if (std::find(legal.begin(), legal.end(), type) == legal.end()) fault("illegal type: %s", names[int(type)]);
}

Space space_of(const Local& tensor) {
  constexpr Space spaces[] = {Space::UB, Space::UB,  Space::UB,  Space::L1,
                              Space::L1, Space::L0A, Space::L0B, Space::L0C};
  return spaces[int(tensor.position)];
}

void require_place(const Local& tensor, Space space, int64_t alignment) {
  const char* const name = SPACE_NAMES[int(space)];
  if (space_of(tensor) != space)
    fault("wrong buffer: an operand is in %s, not in %s", SPACE_NAMES[int(space_of(tensor))], name);
  if (!has_space(*core, space)) fault("wrong core: it has no %s", name);
  if (tensor.address % alignment)
    fault("misaligned: %s address %#lx is not a multiple of %ld", name, tensor.address, alignment);
}

void declare(const Local& tensor) {
  const int space = int(space_of(tensor));
  require_place(tensor, Space(space), BLOCK);
  if (tensor.end > CAPACITY[space])
    fault("over capacity: a tensor ends at %ld, but %s has %ld bytes", tensor.end, SPACE_NAMES[space], CAPACITY[space]);
}

uint8_t* touch(const Local& tensor, int64_t offset, int64_t bytes, Access access) {
  const Space space = space_of(tensor);
  const int64_t begin = tensor.address + offset, end = begin + bytes;
  if (end > tensor.end)
    fault("out of bounds: it %s %ld bytes past a tensor in %s", verb(access), end - tensor.end,
          SPACE_NAMES[int(space)]);
  Memory& memory = core->memories[int(space)];
  const int pipe = core->pipe;
  const uint32_t now = core->issued[pipe];
  uint32_t finished[PIPES];
  std::copy_n(&core->clocks[pipe][core->agent(0)], PIPES, finished);
  if (pipe == PIPE_S) finished[pipe] = now;
  for (int64_t at = begin / BLOCK; bytes > 0 && at * BLOCK < end; at++) {
    Uses& uses = memory.uses[at];
    const bool is_own = uses.writer == uint32_t(pipe) && uses.written == now;
    if (uses.written > finished[uses.writer] && !(is_own && access == Access::Write))
      hazard(space, at * BLOCK, access, uses.writer, "writing");
    if (access != Access::Write) {
      if (!uses.written && access == Access::Read)
        fault("uninitialised: nothing has written %s at %#lx", SPACE_NAMES[int(space)], at * BLOCK);
      uses.read[pipe] = now;
      continue;
    }
    if (uses.read[pipe] == now) uses.read[pipe] = 0;
    bool is_read = false;
    for (int other = 0; other < PIPES; other++) is_read |= uses.read[other] > finished[other];
    for (int other = 0; is_read; other++)
      if (uses.read[other] > finished[other]) hazard(space, at * BLOCK, access, other, "reading");
    uses.written = now, uses.writer = pipe;
  }
  return memory.bytes.data() + begin;
}

uint8_t* touch(uint64_t address, int64_t bytes, Access access) {
  if (!is_allocated(address, bytes))
    fault("out of bounds: it %s %ld bytes of global memory outside every allocation", verb(access), bytes);
  for (uint64_t line = address / LINE * LINE; line < address + bytes; line += LINE) {
    const uint16_t begin = std::max(address, line) - line, end = std::min(address + bytes, line + LINE) - line;
    use_line(global_uses[line / LINE], {begin, end, access, core->agent(core->pipe), core->issued[core->pipe], block});
  }
  return (uint8_t*)address;
}

void scalar_local(const Local& at, void* value, bool write) {
  issue(PIPE_S), require_place(at, Space::UB, size_of(at.type));
  uint8_t* bytes = touch(at, 0, size_of(at.type), write ? Access::Write : Access::Read);
  std::memcpy(write ? bytes : value, write ? value : bytes, size_of(at.type));
}

// The data cache writes whole lines back, so a store claims all of its line.
void scalar_global(const Global& at, void* value, bool write) {
  const int64_t size = size_of(at.type);
  issue(PIPE_S);
  if (at.address % size) fault("misaligned: a scalar in global memory");
  if (!write) return void(std::memcpy(value, touch(at.address, size, Access::Read), size));
  core->dirty.push_back(at.address / CACHE_LINE);
  touch(at.address / CACHE_LINE * CACHE_LINE, CACHE_LINE, Access::Write);
  std::memcpy((void*)at.address, value, size);
}

void clean_cache(const Global& at, CacheLine extent) {
  auto& dirty = core->dirty;
  dirty.erase(extent == CacheLine::ENTIRE_DATA_CACHE ? dirty.begin()
                                                     : std::remove(dirty.begin(), dirty.end(), at.address / CACHE_LINE),
              dirty.end());
}
}  // namespace npu_model
