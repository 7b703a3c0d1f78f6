// NCCL's API, for LD_PRELOAD. An init is the work of bootstrap.h. Splits, sums, sends and the wait
// in a destroy pass through files. Each rank logs its calls in $STANDIN_DIR/calls.$STANDIN_RANK, or
// else under its $RANK.
//
// As on a GPU, an operation is only enqueued. One that cannot finish reports nothing, leaves its
// output alone, and holds its stream until its communicator is aborted. A send waits for nobody.
//
// STANDIN_STALL="CALL NUMBER SECONDS" holds this process up in that call of ncclGetUniqueId ("id"),
// in that init before ("init") or after ("joined") it has met its peers, or in that abort after it
// has closed its connections ("abort"). Calls count from 1.
// STANDIN_NCCL_VERSION is the version code to report and to behave like.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <sstream>
#include <thread>
#include <utility>

#include "bootstrap.h"
#include "meeting.h"
#include "streams.h"

using std::to_string;

extern std::atomic<size_t> used_memory;

struct ncclComm {
  Seat seat;
  int device = -1;
  std::unique_ptr<Link> link = nullptr;
  std::atomic<ncclResult_t> state = ncclSuccess;
  // Before 2.27 a non-blocking call leaves a pointer into its thread's storage, which the next
  // call follows.
  std::optional<std::weak_ptr<bool>> starter = std::nullopt;
  bool is_suspended = false;
  std::atomic<int> pending_operations = 0;
  std::atomic<bool> is_aborted = false, is_freed = false, is_used = false;
};

namespace {

// The rest of an id is the bootstrap's own.
constexpr int kNameOffset = 96;

// Each connected communicator holds this much of the device's memory.
constexpr size_t kCommMemory = size_t{32} << 20;

// A group's operations on one stream run side by side, once the group has ended.
thread_local int group_depth = 0;
thread_local std::map<cudaStream_t, std::vector<Task>> grouped;

int version() {
  const char* asked = std::getenv("STANDIN_NCCL_VERSION");
  return asked ? std::atoi(asked) : NCCL_VERSION_CODE;
}

void stall(const std::string& call) {
  static std::map<std::string, int> counts{{"id", 0}, {"init", 0}, {"joined", 0}, {"abort", 0}};
  const char* asked = std::getenv("STANDIN_STALL");
  std::string name;
  int number = 0, seconds = 0;
  std::istringstream(asked ? asked : "") >> name >> number >> seconds;
  if (++counts.at(call) == number && name == call) {
    std::this_thread::sleep_for(std::chrono::seconds(seconds));
  }
}

ncclResult_t make_named_id(ncclUniqueId* id, Origin origin) {
  *id = {};
  const auto result = make_id(id, origin);
  const auto name = to_string(getpid()) + "-" + to_string(std::random_device()());
  name.copy(id->internal + kNameOffset, name.size());
  return result;
}

ncclResult_t join(ncclComm& comm, const ncclUniqueId& id, Origin origin) {
  stall("init");
  comm.seat.sit();
  if (const auto result = connect(comm.link, comm.seat, id, origin); result != ncclSuccess) {
    return result;
  }
  used_memory += kCommMemory;
  stall("joined");
  record("ready id=" + comm.seat.name);
  return ncclSuccess;
}

ncclResult_t open(ncclComm_t* out, const ncclUniqueId& id, int size, int rank, Origin origin,
                  bool blocking) {
  auto* comm = *out = new ncclComm{{id.internal + kNameOffset, size, rank}};
  cudaGetDevice(&comm->device);
  if (blocking) {
    return comm->state = join(*comm, id, origin);
  }
  if (version() < NCCL_VERSION(2, 27, 0)) {
    thread_local const auto storage = std::make_shared<bool>();
    comm->starter = storage;
  }
  comm->state = ncclInProgress;
  std::thread([=] {
    cudaSetDevice(comm->device);
    comm->state = join(*comm, id, origin);
  }).detach();
  return ncclInProgress;
}

bool is_ready(ncclComm& comm) {
  if (comm.starter && comm.starter->expired()) {
    std::fputs("NCCL has read the storage of a thread that has ended\n", stderr);
    std::abort();
  }
  if (comm.state != ncclSuccess || comm.is_suspended) {
    return false;
  }
  comm.starter.reset();
  return true;
}

// In NCCL this corrupts the heap.
void mark_freed(ncclComm& comm) {
  if (comm.is_freed.exchange(true)) {
    std::fputs("an NCCL communicator has been freed twice\n", stderr);
    std::abort();
  }
}

void await_operations(ncclComm& comm) {
  await_streams([&] { return comm.pending_operations == 0; });
}

ncclResult_t launch(ncclComm& comm, cudaStream_t stream, Task operation) {
  // From NCCL 2.22 its first operation allocates its buffers.
  if (!comm.is_used.exchange(true)) {
    record("used id=" + comm.seat.name);
  }
  ++comm.pending_operations;
  ncclGroupStart();
  grouped[stream].push_back([&comm, operation] {
    const bool has_ended = comm.is_aborted || operation();
    comm.pending_operations -= has_ended ? 1 : 0;
    return has_ended;
  });
  return ncclGroupEnd();
}

template <class Number>
Task sum(Seat& seat, const void* input, void* output, size_t count) {
  return [=, meeting = seat.next_meeting(), totals = std::vector<Number>(count)]() mutable {
    auto& [deliver, awaited] = meeting;
    if (deliver) {
      std::exchange(deliver, nullptr)({static_cast<const char*>(input), count * sizeof(Number)});
    }
    for (; !awaited.empty(); awaited.pop_back()) {
      const auto bytes = awaited.back()();
      if (!bytes) {
        return false;
      }
      const auto* numbers = reinterpret_cast<const Number*>(bytes->data());
      std::transform(totals.begin(), totals.end(), numbers, totals.begin(), std::plus());
    }
    std::ranges::copy(totals, static_cast<Number*>(output));
    return true;
  };
}

template <class Result>
ncclResult_t answer(Result* out, Result value) {
  *out = value;
  return ncclSuccess;
}

}  // namespace

ncclResult_t ncclGetVersion(int* code) { return answer(code, version()); }
const char* ncclGetLastError(ncclComm_t) { return last_error(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  stall("id");
  return make_named_id(id, Origin::kInit);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  int device = -1;
  cudaGetDevice(&device);
  const char* collnet = std::getenv("NCCL_COLLNET_ENABLE");
  record(std::string("init id=") + (id.internal + kNameOffset) + " size=" + to_string(size) +
         " rank=" + to_string(rank) + " device=" + to_string(device) + " max_ctas=" +
         to_string(config ? config->maxCTAs : 0) + " collnet=" + (collnet ? collnet : "unset"));
  return open(out, id, size, rank, Origin::kInit, !config || config->blocking != 0);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* out, int size, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t* config) {
  return ncclCommInitRankConfig(out, size, ids[0], rank, config);
}

// Every rank of the parent takes part, even one that joins no child. The child is on its GPU.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* out, ncclConfig_t*) {
  record("split device=" + to_string(parent->device));
  *out = nullptr;
  if (!is_ready(*parent)) {
    return ncclInvalidArgument;
  }
  auto& seat = parent->seat;
  const auto colors = seat.meet(to_string(color));
  const auto keys = colors ? seat.meet(to_string(key)) : std::nullopt;
  if (!keys) {
    return ncclRemoteError;
  }
  std::map<std::pair<int, int>, int> members;
  for (int peer = 0; color != NCCL_SPLIT_NOCOLOR && peer < seat.size; ++peer) {
    if ((*colors)[peer] == to_string(color)) {
      members[{std::stoi((*keys)[peer]), peer}] = peer;
    }
  }
  ncclUniqueId id{};
  if (!members.empty() && members.begin()->second == seat.rank) {
    make_named_id(&id, Origin::kSplit);
  }
  const auto ids = seat.meet({id.internal, sizeof id});
  if (!ids || members.empty()) {
    return ids ? ncclSuccess : ncclRemoteError;
  }
  (*ids)[members.begin()->second].copy(id.internal, sizeof id);
  const int rank = std::distance(members.begin(), members.find({key, seat.rank}));
  int callers = -1;
  cudaGetDevice(&callers);
  cudaSetDevice(parent->device);
  const auto result = open(out, id, members.size(), rank, Origin::kSplit, true);
  cudaSetDevice(callers);
  return result;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (!is_ready(*comm) || op != ncclSum || (type != ncclFloat && type != ncclInt64)) {
    return ncclInvalidArgument;
  }
  const auto sum_of_type = type == ncclFloat ? sum<float> : sum<int64_t>;
  return launch(*comm, stream, sum_of_type(comm->seat, input, output, count));
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  await_operations(*comm);
  return !comm->is_freed && is_ready(*comm) && comm->link ? comm->link->finalize()
                                                          : ncclInvalidArgument;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  record("destroy id=" + comm->seat.name);
  mark_freed(*comm);
  await_operations(*comm);
  if (!is_ready(*comm) || !comm->link) {
    return ncclInvalidArgument;
  }
  used_memory -= kCommMemory;
  const bool all_came = comm->seat.part();
  const auto result = std::exchange(comm->link, nullptr)->destroy();
  return all_came ? result : ncclRemoteError;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) {
    return ncclSuccess;
  }
  record("abort id=" + comm->seat.name);
  mark_freed(*comm);
  comm->is_aborted = true;
  // As freeing its memory does, so another communicator's stuck operation holds it up.
  await_device();
  if (!is_ready(*comm) && comm->state == ncclInProgress) {
    return ncclSuccess;
  }
  // Until now, the peers of an init that has failed here have been waiting.
  comm->seat.leave();
  used_memory -= comm->link && !comm->is_suspended ? kCommMemory : 0;
  const auto result = comm->link ? std::exchange(comm->link, nullptr)->abort() : ncclSuccess;
  stall("abort");
  return result;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  return is_ready(*comm) ? answer(size, comm->seat.size) : ncclInvalidArgument;
}
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return is_ready(*comm) ? answer(rank, comm->seat.rank) : ncclInvalidArgument;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* out) {
  return answer(out, comm->state.load());
}
ncclResult_t ncclCommRegister(ncclComm_t, void* buffer, size_t, void** out) {
  return answer(out, buffer);
}
ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }

ncclResult_t ncclMemAlloc(void** out, size_t bytes) { return answer(out, std::calloc(bytes, 1)); }
ncclResult_t ncclMemFree(void* memory) { return std::free(memory), ncclSuccess; }

// Symmetric memory gets this far, and no further.
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void*, size_t, ncclWindow_t*, int) {
  record("window id=" + (comm && !comm->is_freed ? comm->seat.name : "none"));
  return ncclInternalError;
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  if (!is_ready(*comm) || (type != ncclFloat && type != ncclInt64)) {
    return ncclInvalidArgument;
  }
  return launch(*comm, stream, [=, deliver = comm->seat.next_send(peer)] {
    deliver({static_cast<const char*>(input), count * (type == ncclFloat ? 4 : 8)});
    return true;
  });
}

ncclResult_t ncclRecv(void* output, size_t, ncclDataType_t, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  if (!is_ready(*comm)) {
    return ncclInvalidArgument;
  }
  return launch(*comm, stream, [=, receive = comm->seat.next_receive(peer)] {
    const auto bytes = receive();
    return bytes && (bytes->copy(static_cast<char*>(output), bytes->size()), true);
  });
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 7)
// Each contains a barrier, and the first also waits for the device.
ncclResult_t ncclCommSuspend(ncclComm_t comm, int) {
  record("suspend id=" + comm->seat.name);
  await_device();
  if (!is_ready(*comm) || !comm->seat.meet("")) {
    return ncclInvalidUsage;
  }
  comm->is_suspended = true;
  used_memory -= kCommMemory;
  return ncclSuccess;
}

ncclResult_t ncclCommResume(ncclComm_t comm) {
  record("resume id=" + comm->seat.name);
  if (!std::exchange(comm->is_suspended, false) || !comm->seat.meet("")) {
    return ncclInvalidUsage;
  }
  used_memory += kCommMemory;
  return ncclSuccess;
}
#endif

ncclResult_t ncclGroupStart() { return ++group_depth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (--group_depth > 0) {
    return ncclSuccess;
  }
  for (auto& [stream, tasks] : std::exchange(grouped, {})) {
    enqueue(stream, [pending = std::move(tasks)]() mutable {
      std::erase_if(pending, [](const Task& task) { return task(); });
      return pending.empty();
    });
  }
  return ncclSuccess;
}
