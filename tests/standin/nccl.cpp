// NCCL's API, for LD_PRELOAD. An init is the work of bootstrap.h. Splits, sums, sends and the wait
// in a destroy pass through files. Each rank logs its calls in $STANDIN_DIR/calls.$STANDIN_RANK, or
// else under its $RANK.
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
};

namespace {

// The rest of an id is the bootstrap's own.
constexpr int kNameOffset = 96;

// Each connected communicator holds this much of the device's memory.
constexpr size_t kCommMemory = size_t{32} << 20;

// A group's receives wait for its end, so that its sends go first.
thread_local int group_depth = 0;
thread_local std::vector<std::function<bool()>> receives;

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

template <class Number>
ncclResult_t sum(ncclComm& comm, const void* input, void* output, size_t count) {
  const auto all = comm.seat.meet({static_cast<const char*>(input), count * sizeof(Number)});
  if (!all) {
    return ncclRemoteError;
  }
  for (size_t i = 0; i < count; ++i) {
    Number total = 0;
    for (const auto& bytes : *all) {
      total += reinterpret_cast<const Number*>(bytes.data())[i];
    }
    static_cast<Number*>(output)[i] = total;
  }
  return ncclSuccess;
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
  record(std::string("init id=") + (id.internal + kNameOffset) + " size=" + to_string(size) +
         " rank=" + to_string(rank) + " device=" + to_string(device) +
         " max_ctas=" + to_string(config ? config->maxCTAs : 0));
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
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  if (!is_ready(*comm) || op != ncclSum || (type != ncclFloat && type != ncclInt64)) {
    return ncclInvalidArgument;
  }
  return (type == ncclFloat ? sum<float> : sum<int64_t>)(*comm, input, output, count);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return is_ready(*comm) && comm->link ? comm->link->finalize() : ncclInvalidArgument;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  record("destroy id=" + comm->seat.name);
  if (!is_ready(*comm) || !comm->link) {
    return ncclInvalidArgument;
  }
  used_memory -= kCommMemory;
  const bool all_came = comm->seat.part();
  const auto result = std::exchange(comm->link, nullptr)->destroy();
  return all_came ? result : ncclRemoteError;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  record("abort id=" + comm->seat.name);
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

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t) {
  if (!is_ready(*comm) || (type != ncclFloat && type != ncclInt64)) {
    return ncclInvalidArgument;
  }
  comm->seat.send(peer, {static_cast<const char*>(input), count * (type == ncclFloat ? 4 : 8)});
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* output, size_t, ncclDataType_t, int peer, ncclComm_t comm,
                      cudaStream_t) {
  if (!is_ready(*comm)) {
    return ncclInvalidArgument;
  }
  ncclGroupStart();
  receives.push_back([=] {
    const auto bytes = comm->seat.receive(peer);
    return bytes && (bytes->copy(static_cast<char*>(output), bytes->size()), true);
  });
  return ncclGroupEnd();
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 7)
// Each contains a barrier.
ncclResult_t ncclCommSuspend(ncclComm_t comm, int) {
  record("suspend id=" + comm->seat.name);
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
  const auto due = std::exchange(receives, {});
  return std::ranges::all_of(due, [](auto& each) { return each(); }) ? ncclSuccess
                                                                     : ncclRemoteError;
}
