// Runs a block's cores as coroutines, and keeps their flags and clocks.
#include <cstdarg>
#include <cstdio>

#include "model.h"

namespace npu_model {
Core* core;
int64_t block;

namespace {
constexpr size_t STACK_BYTES = 1 << 20;
// The vendor reserves the event ids 6 and 7.
constexpr int LAST_EVENT = 5, LAST_CROSS_FLAG = 15, MOST_SIGNALS = 15;

struct Launch {
  bool mixed;
  uint32_t blocks;
  void (*run)(const void*);
  const void* arguments;
  std::string fault;
} launch;
Core cores[CORES];
ucontext_t scheduler;

std::string describe(const Core& core) {
  const char* const names[] = {"cube core", "vector core 0", "vector core 1"};
  return std::string(names[core.index]) + ", " + core.call + " at line " + std::to_string(core.line);
}

void join(Clock& clock, const Clock& other) {
  for (size_t at = 0; at < clock.size(); at++) clock[at] = std::max(clock[at], other[at]);
}

// What has finished once the pipe's instructions so far have. No pipe gets ahead of the scalar unit's waits.
Clock after(int pipe) {
  Clock clock = core->clocks[pipe];
  join(clock, core->clocks[PIPE_S]);
  clock[core->agent(pipe)] = core->issued[pipe];
  return clock;
}

// The cores whose signals this one's wait needs.
std::vector<int> partners(const Core& core) { return core.index == CUBE ? std::vector{1, 2} : std::vector{CUBE}; }

bool can_run(const Core& core) {
  const std::vector<int> others = partners(core);
  const auto has_signalled = [&](int other) { return !core.signals[other][core.awaited].empty(); };
  return !core.finished && (core.awaited < 0 || std::all_of(others.begin(), others.end(), has_signalled));
}

Flag& flag_of(pipe_t from, pipe_t to, int id) {
  require_pipe(from), require_pipe(to), require_range("eventID", id, 0, LAST_EVENT);
  return core->flags[from][to][id];
}

void run_core() {
  launch.run(launch.arguments);
  core->call = "the kernel's end, after the call";
  for (int from = 0; from < PIPES; from++) {
    for (int to = 0; to < PIPES; to++)
      for (int id = 0; id <= LAST_EVENT; id++)
        if (core->flags[from][to][id].set)
          fault("unmatched flag: %s_%s %d is never waited for", name_of(from), name_of(to), id);
    if (from != PIPE_S && core->clocks[PIPE_S][core->agent(from)] < core->issued[from])
      fault("missing barrier: %s may still be running; end with PipeBarrier<PIPE_ALL>", name_of(from));
  }
  if (core->adds) fault("leaked state: atomic addition is left on");
  if (!core->saturates) fault("leaked state: saturation is left off");
  if (!core->dirty.empty()) fault("a scalar store to global memory is still in the data cache");
  core->finished = true;
}

void start(Core& core, int index) {
  core.index = index, core.clocks = {}, core.issued = {}, core.awaited = -1, core.call = "the start", core.line = 0;
  core.initialised = core.adds = core.finished = false, core.saturates = true;
  std::memset(core.flags, 0, sizeof(core.flags));
  for (auto& from : core.signals)
    for (auto& signals : from) signals.clear();
  core.dirty.clear();
  reset_memories(core);
  core.stack.resize(STACK_BYTES);
  getcontext(&core.context);
  core.context.uc_stack = {core.stack.data(), 0, STACK_BYTES};
  core.context.uc_link = &scheduler;
  makecontext(&core.context, run_core, 0);
}

// Each core runs as far as it can before the next, which is the order that fills counters soonest.
std::string run_block(Core* begin, Core* end) {
  for (Core* each = begin; each < end; each++) start(*each, each - cores);
  while ((core = std::find_if(begin, end, can_run)) != end) {
    swapcontext(&scheduler, &core->context);
    if (!launch.fault.empty()) return launch.fault;
  }
  std::string blocked;
  for (Core* each = begin; each < end; each++)
    if (!each->finished) blocked += "; " + describe(*each) + " waits for flag " + std::to_string(each->awaited);
  if (!blocked.empty()) return "deadlock" + blocked;
  for (Core* each = begin; each < end; each++)
    for (auto& from : each->signals)
      for (int id = 0; id <= LAST_CROSS_FLAG; id++)
        if (!from[id].empty()) return "unmatched flag: cross-core flag " + std::to_string(id) + " is never waited for";
  return "";
}
}  // namespace

std::string run_kernel(bool mixed, uint32_t blocks, void (*run)(const void*), const void* arguments) {
  launch = {mixed, blocks, run, arguments, ""};
  forget_global_uses();
  for (block = 0; block < blocks; block++) {
    const std::string fault = mixed ? run_block(cores, cores + CORES) : run_block(cores + 1, cores + 2);
    if (!fault.empty()) return fault + " (block " + std::to_string(block) + ")";
  }
  return "";
}

void fault(const char* format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof(text), format, arguments);
  va_end(arguments);
  launch.fault = std::string(text) + "; " + describe(*core);
  setcontext(&scheduler);
  __builtin_unreachable();
}

const char* name_of(int pipe) {
  const char* const names[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX", "ALL"};
  return names[pipe];
}

void require_range(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) fault("out of range: %s is %ld, but must be %ld to %ld", name, value, low, high);
}

static bool has_pipe(int pipe) {
  const bool of_cube = pipe == PIPE_M || pipe == PIPE_MTE1 || pipe == PIPE_FIX;
  return is_cube() ? pipe != PIPE_V : !of_cube;
}

void require_pipe(pipe_t pipe) {
  if (!has_pipe(pipe)) fault("wrong core: it has no pipe %s", name_of(pipe));
}

void require_infinities() {
  if (core->saturates) fault("saturation is on, so an infinity or a NaN would become a number");
}

void issue(pipe_t pipe) {
  require_pipe(pipe);
  if (!core->initialised) fault("InitSocState has not been called");
  core->pipe = pipe, core->issued[pipe]++;
  join(core->clocks[pipe], core->clocks[PIPE_S]);
}

void enter(const char* call, int line) { core->call = call, core->line = line; }
bool is_cube() { return core->index == CUBE; }
int64_t block_index() { return launch.mixed && !is_cube() ? 2 * block + core->index - 1 : block; }
int64_t block_count() { return launch.blocks; }
void init_state() { core->initialised = true; }
bool& saturation() { return core->saturates; }

void set_flag(pipe_t from, pipe_t to, int id) {
  Flag& flag = flag_of(from, to, id);
  if (flag.set) fault("unmatched flag: %s_%s %d is set twice", name_of(from), name_of(to), id);
  flag = {true, after(from)};
}

void wait_flag(pipe_t from, pipe_t to, int id) {
  Flag& flag = flag_of(from, to, id);
  if (!flag.set) fault("missing flag: %s_%s %d is waited for, but not set", name_of(from), name_of(to), id);
  flag.set = false;
  join(core->clocks[to], flag.clock);
}

void barrier(pipe_t pipe) {
  if (pipe == PIPE_S) fault("out of range: there is no barrier for PIPE_S");
  if (pipe != PIPE_ALL) return require_pipe(pipe), void(core->clocks[pipe] = after(pipe));
  for (int each = 0; each < PIPES; each++) join(core->clocks[PIPE_S], after(each));
}

void signal_cores(int mode, pipe_t pipe, int id) {
  if (!launch.mixed) fault("wrong core: cross-core flags need a __mix__ kernel");
  require_range("modeId", mode, 2, 2), require_range("flagId", id, 0, LAST_CROSS_FLAG);
  require_range("pipe", pipe, PIPE_V, PIPE_FIX), require_pipe(pipe);
  for (int other : partners(*core)) {
    auto& signals = cores[other].signals[core->index][id];
    if (signals.size() == MOST_SIGNALS) fault("out of range: the counter of cross-core flag %d passes 15", id);
    signals.push_back(after(pipe));
  }
}

void await_cores(int id) {
  require_range("flagId", id, 0, LAST_CROSS_FLAG);
  core->awaited = id;
  if (!can_run(*core)) swapcontext(&core->context, &scheduler);
  core->awaited = -1;
  for (int other : partners(*core)) {
    join(core->clocks[PIPE_S], core->signals[other][id].front());
    core->signals[other][id].pop_front();
  }
}
}  // namespace npu_model
