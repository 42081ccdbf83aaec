// The ACL calls that attnsmith makes. A stream does nothing until it is synchronised, so a missing wait shows.
#include <sys/mman.h>

#include <cstdlib>
#include <functional>
#include <map>
#include <mutex>
#include <utility>

#include "model.h"

namespace npu_model {
namespace {
enum : int {
  SUCCESS = 0,
  INVALID = 100000,
  REPEATED = 100002,
  NO_CONTEXT = 107002,
  NO_MEMORY = 207001,
  KERNEL_FAULT = 507015
};
enum : int { CAPTURING = 107030, NOT_CAPTURING = 107036 };
enum : int { TO_DEVICE = 1, TO_HOST = 2, WITHIN_DEVICE = 3 };
constexpr int CUBE_CORES_ATTRIBUTE = 102;
// Larger allocations are not poisoned, so that tests of far offsets cost only address space.
constexpr uint64_t MOST_POISONED = 1 << 28;
// After each allocation, so that an overrun doesn't land in the next.
constexpr uint64_t GAP = 1 << 24;

// Each piece of work gives its fault, if it has one.
using Stream = std::vector<std::function<std::string()>>;

std::mutex mutex;
bool initialised;
std::map<uint64_t, uint64_t> allocations;
std::map<void*, Stream> streams;
// The graphs that streams are recording to.
std::map<void*, Stream*> captures;
uintptr_t last_stream;
thread_local bool has_device;
thread_local std::string message;
thread_local int last_error;

int refuse(int code, const std::string& text) { return message = text, last_error = code; }

// Few, so that even a small test gives a block several pieces of work.
int64_t cube_cores() {
  const char* count = std::getenv("ATTN_NPU_MODEL_CORES");
  return count && std::atoi(count) > 0 ? std::atoi(count) : 4;
}

std::string copy(void* to, size_t room, const void* from, size_t bytes, int kind) {
  if (bytes > room) return "a copy is larger than its destination";
  if (kind < TO_DEVICE || kind > WITHIN_DEVICE) return "an unknown kind of copy";
  if (is_allocated(uint64_t(to), bytes) != (kind != TO_HOST) ||
      is_allocated(uint64_t(from), bytes) != (kind != TO_DEVICE))
    return "a copy's memory is not where its kind says";
  return std::memcpy(to, from, bytes), "";
}

std::string set(void* to, size_t room, int value, size_t bytes) {
  if (bytes > room || !is_allocated(uint64_t(to), bytes)) return "a fill is outside every allocation";
  return std::memset(to, value, bytes), "";
}

int now(const std::string& fault) { return fault.empty() ? SUCCESS : refuse(INVALID, fault); }

int later(void* stream, std::function<std::string()> work) {
  if (!streams.count(stream)) return refuse(INVALID, "there is no such stream");
  return (captures.count(stream) ? *captures[stream] : streams[stream]).push_back(std::move(work)), SUCCESS;
}

int finish(Stream& stream) {
  std::string fault;
  for (auto& work : std::exchange(stream, {}))
    if (fault.empty()) fault = work();
  return fault.empty() ? SUCCESS : refuse(KERNEL_FAULT, fault);
}
}  // namespace

bool is_allocated(uint64_t address, uint64_t bytes) {
  auto next = allocations.upper_bound(address);
  return next != allocations.begin() &&
         (--next, address - next->first <= next->second && bytes <= next->first + next->second - address);
}

void enqueue(bool mixed, uint32_t blocks, void* stream, void (*run)(const void*), const void* arguments,
             uint64_t bytes) {
  const std::lock_guard lock(mutex);
  const std::vector<char> saved((const char*)arguments, (const char*)arguments + bytes);
  if (!has_device) refuse(NO_CONTEXT, "a launch from a thread without a device");
  else if (blocks < 1 || blocks > (mixed ? 1 : 2) * cube_cores())
    refuse(INVALID, "a launch of no blocks, or of more than there are cores");
  else later(stream, [=] { return run_kernel(mixed, blocks, run, saved.data()); });
}

#define ON_DEVICE \
  const std::lock_guard lock(mutex); \
  if (!has_device) return refuse(NO_CONTEXT, "this thread has not called aclrtSetDevice")

// A graph can't hold a wait, an allocation or a copy that the host waits for.
#define OUTSIDE_CAPTURE \
  ON_DEVICE; \
  if (!captures.empty()) return refuse(CAPTURING, std::string(__func__) + " during a capture")

extern "C" {
int aclrtGetLastError(int) { return std::exchange(last_error, SUCCESS); }
const char* aclGetRecentErrMsg() { return message.empty() ? nullptr : message.c_str(); }
const char* aclrtGetSocName() { return "CPU model of Ascend910B4"; }

int aclInit(const char*) {
  const std::lock_guard lock(mutex);
  return std::exchange(initialised, true) ? refuse(REPEATED, "aclInit was called before") : SUCCESS;
}

int aclrtSetDevice(int32_t device) {
  const std::lock_guard lock(mutex);
  if (!initialised || device != 0)
    return refuse(INVALID, initialised ? "the model has only device 0" : "aclInit has not been called");
  return has_device = true, SUCCESS;
}

int aclrtGetDeviceInfo(uint32_t device, int attribute, int64_t* value) {
  return device == 0 && attribute == CUBE_CORES_ATTRIBUTE ? (*value = cube_cores(), SUCCESS)
                                                          : refuse(INVALID, "no such attribute");
}

int aclrtCreateStream(void** stream) {
  ON_DEVICE;
  return streams[*stream = (void*)++last_stream], SUCCESS;
}

int aclrtSynchronizeStream(void* stream) {
  OUTSIDE_CAPTURE;
  return streams.count(stream) ? finish(streams[stream]) : refuse(INVALID, "there is no such stream");
}

int aclrtSynchronizeDevice() {
  OUTSIDE_CAPTURE;
  for (auto& stream : streams)
    if (const int code = finish(stream.second)) return code;
  return SUCCESS;
}

int aclrtMalloc(void** address, size_t bytes, int) {
  OUTSIDE_CAPTURE;
  if (!bytes) return refuse(INVALID, "an allocation of no bytes");
  *address = mmap(nullptr, bytes + GAP, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return refuse(NO_MEMORY, "out of memory");
  if (bytes <= MOST_POISONED) std::memset(*address, POISON, bytes);
  return allocations[uint64_t(*address)] = bytes, SUCCESS;
}

int aclrtFree(void* address) {
  OUTSIDE_CAPTURE;
  const auto allocation = allocations.extract(uint64_t(address));
  return allocation ? (munmap(address, allocation.mapped() + GAP), SUCCESS)
                    : refuse(INVALID, "there is no such allocation");
}

int aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, int kind) {
  OUTSIDE_CAPTURE;
  return now(copy(to, room, from, bytes, kind));
}

int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes, int kind, void* stream) {
  ON_DEVICE;
  return later(stream, [=] { return copy(to, room, from, bytes, kind); });
}

int aclrtMemset(void* to, size_t room, int32_t value, size_t bytes) {
  OUTSIDE_CAPTURE;
  // Fresh pages are zero, and giving them back is cheaper than writing them.
  const auto whole = allocations.find(uint64_t(to));
  if (whole != allocations.end() && whole->second == bytes && bytes > MOST_POISONED && bytes <= room && !value)
    return madvise(to, bytes, MADV_DONTNEED), SUCCESS;
  return now(set(to, room, value, bytes));
}

int aclrtMemsetAsync(void* to, size_t room, int32_t value, size_t bytes, void* stream) {
  ON_DEVICE;
  return later(stream, [=] { return set(to, room, value, bytes); });
}

int aclmdlRICaptureBegin(void* stream, int) {
  OUTSIDE_CAPTURE;
  return streams.count(stream) ? (captures[stream] = new Stream, SUCCESS) : refuse(INVALID, "there is no such stream");
}

int aclmdlRICaptureEnd(void* stream, void** graph) {
  ON_DEVICE;
  const auto capture = captures.extract(stream);
  return capture ? (*graph = capture.mapped(), SUCCESS) : refuse(NOT_CAPTURING, "the stream is not being captured");
}

int aclmdlRIExecuteAsync(void* graph, void* stream) {
  ON_DEVICE;
  for (const auto& work : *(Stream*)graph)
    if (const int code = later(stream, work)) return code;
  return SUCCESS;
}

int aclmdlRIDestroy(void* graph) { return delete (Stream*)graph, SUCCESS; }
}
}  // namespace npu_model
