// CUDA's streams and events, and the copies that run on them. All of a process's devices count as
// one, and no stream waits for another unless it is told to.
#include "streams.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

constexpr std::chrono::milliseconds kPoll{1};

// Whether a stream has come to a certain point.
using Mark = std::shared_ptr<bool>;

struct Device {
  std::mutex mutex;
  // Only those that have work.
  std::map<cudaStream_t, std::deque<Task>> streams;
  std::map<cudaEvent_t, Mark> events;
  bool has_thread = false;

  void advance() {
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      for (auto& [stream, tasks] : streams) {
        for (; !tasks.empty() && tasks.front()(); tasks.pop_front()) {
          has_moved = true;
        }
      }
    }
    std::erase_if(streams, [](const auto& entry) { return entry.second.empty(); });
  }

  Mark mark(cudaStream_t stream) {
    const auto reached = std::make_shared<bool>(!streams.contains(stream));
    if (!*reached) {
      streams[stream].push_back([reached] { return *reached = true; });
    }
    return reached;
  }

  Mark mark_of(cudaEvent_t event) {
    return events.contains(event) ? events[event] : std::make_shared<bool>(true);
  }
};

// torch uses it until the process has ended.
Device& device() {
  static auto* const own = new Device;
  return *own;
}

auto locked(const auto& function) {
  std::lock_guard lock(device().mutex);
  return function(device());
}

cudaError_t await(const Mark& reached) {
  await_streams([&] { return *reached; });
  return cudaSuccess;
}

cudaError_t readiness(bool is_ready) { return is_ready ? cudaSuccess : cudaErrorNotReady; }

}  // namespace

void enqueue(cudaStream_t stream, Task task) {
  locked([&](Device& own) {
    own.streams[stream].push_back(std::move(task));
    own.advance();
    if (!own.streams.empty() && !std::exchange(own.has_thread, true)) {
      const auto is_idle = [&own] { return !(own.has_thread = !own.streams.empty()); };
      std::thread(await_streams, is_idle).detach();
    }
  });
}

void await_streams(const std::function<bool()>& condition) {
  while (!locked([&](Device& own) { return own.advance(), condition(); })) {
    std::this_thread::sleep_for(kPoll);
  }
}

void await_device() {
  std::vector<Mark> ends;
  locked([&](Device& own) {
    for (const auto& [stream, tasks] : own.streams) {
      ends.push_back(own.mark(stream));
    }
  });
  std::ranges::for_each(ends, await);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return readiness(locked([&](Device& own) { return !own.streams.contains(stream); }));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return await(locked([&](Device& own) { return own.mark(stream); }));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const auto reached = locked([&](Device& own) { return own.mark_of(event); });
  enqueue(stream, [reached] { return *reached; });
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  locked([&](Device& own) { own.events[event] = own.mark(stream); });
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return readiness(locked([&](Device& own) { return *own.mark_of(event); }));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return await(locked([&](Device& own) { return own.mark_of(event); }));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  locked([&](Device& own) { own.events.erase(event); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind == cudaMemcpyHostToDevice) {
    // The caller may reuse its memory at once.
    const std::string staged(static_cast<const char*>(from), bytes);
    enqueue(stream, [=] { return staged.copy(static_cast<char*>(to), bytes), true; });
  } else {
    enqueue(stream, [=] { return std::memmove(to, from, bytes), true; });
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr), cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr), cudaStreamSynchronize(nullptr);
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  attributes->type = cudaMemoryTypeDevice;
  return cudaGetDevice(&attributes->device);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  enqueue(stream, [=] { return std::memset(to, value, bytes), true; });
  return cudaSuccess;
}
