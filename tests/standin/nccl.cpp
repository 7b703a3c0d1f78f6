// A stand-in for NCCL, for LD_PRELOAD. Like NCCL it blocks in an init, a split, an all-reduce or a
// destroy until every rank of the communicator has joined; and a non-blocking init returns at once
// with a communicator that is not usable yet. Ranks meet through files in $STANDIN_DIR, and each
// logs its calls there, in calls.$RANK.
//
// STANDIN_STALL="CALL NUMBER SECONDS" holds this process up in that call of ncclGetUniqueId ("id"),
// or in that init before ("init") or after ("joined") it has met its peers. Calls count from 1.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <optional>
#include <random>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

using std::to_string;

struct ncclComm {
  std::string id;
  int size, rank;
  // How many meetings it has had, which names the next.
  int meetings = 0;
  std::atomic<ncclResult_t> state = ncclSuccess;
};

namespace {

constexpr std::chrono::seconds kPatience{30};

std::string path_of(const std::string& name) { return std::getenv("STANDIN_DIR") + ("/" + name); }

void record(const std::string& call) {
  std::ofstream(path_of("calls.") + std::getenv("RANK"), std::ios::app) << call << '\n';
}

void stall(const std::string& call) {
  static std::map<std::string, int> counts{{"id", 0}, {"init", 0}, {"joined", 0}};
  const char* asked = std::getenv("STANDIN_STALL");
  std::string name;
  int number = 0, seconds = 0;
  std::istringstream(asked ? asked : "") >> name >> number >> seconds;
  if (++counts.at(call) == number && name == call) {
    std::this_thread::sleep_for(std::chrono::seconds(seconds));
  }
}

// Every rank's contribution, or nothing where NCCL would hang.
std::optional<std::vector<std::string>> meet(ncclComm& comm, const std::string& own) {
  const auto stem = path_of(comm.id + "." + to_string(comm.meetings++) + ".");
  const auto own_path = stem + to_string(comm.rank);
  std::ofstream(own_path + "~", std::ios::binary) << own;
  std::filesystem::rename(own_path + "~", own_path);

  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  std::vector<std::string> all;
  while (std::ssize(all) < comm.size) {
    if (std::ifstream file{stem + to_string(all.size()), std::ios::binary}) {
      all.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    } else if (std::chrono::steady_clock::now() > deadline) {
      record("hang");
      return std::nullopt;
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
  return all;
}

ncclResult_t join(ncclComm& comm) {
  stall("init");
  const auto sizes = meet(comm, to_string(comm.size));
  if (!sizes) {
    return ncclRemoteError;
  }
  stall("joined");
  record("ready id=" + comm.id);
  return std::ranges::count(*sizes, to_string(comm.size)) == comm.size ? ncclSuccess
                                                                       : ncclInvalidUsage;
}

ncclResult_t open(ncclComm_t* out, const std::string& id, int size, int rank,
                  bool blocking = true) {
  auto* comm = *out = new ncclComm{id, size, rank};
  if (blocking) {
    return join(*comm);
  }
  comm->state = ncclInProgress;
  std::thread([comm] { comm->state = join(*comm); }).detach();
  return ncclInProgress;
}

template <class Number>
ncclResult_t sum(ncclComm& comm, const void* input, void* output, size_t count) {
  if (comm.state != ncclSuccess) {
    return ncclInvalidArgument;
  }
  const auto all = meet(comm, {static_cast<const char*>(input), count * sizeof(Number)});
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

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  stall("id");
  *id = {};
  (to_string(getpid()) + "-" + to_string(std::random_device()())).copy(id->internal, 64);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  int device = -1;
  cudaGetDevice(&device);
  record(std::string("init id=") + id.internal + " size=" + to_string(size) +
         " rank=" + to_string(rank) + " device=" + to_string(device) +
         " max_ctas=" + to_string(config->maxCTAs));
  return open(out, id.internal, size, rank, config->blocking != 0);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* out, int size, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t* config) {
  return ncclCommInitRankConfig(out, size, ids[0], rank, config);
}

// Every rank of the parent takes part, even one that joins no child.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* out, ncclConfig_t*) {
  record("split");
  const auto colors = meet(*parent, to_string(color));
  const auto keys = meet(*parent, to_string(key));
  *out = nullptr;
  if (!colors || !keys) {
    return ncclRemoteError;
  }
  if (color == NCCL_SPLIT_NOCOLOR) {
    return ncclSuccess;
  }
  int size = 0, rank = 0;
  for (int peer = 0; peer < parent->size; ++peer) {
    if ((*colors)[peer] == to_string(color)) {
      ++size;
      rank += std::pair(std::stoi((*keys)[peer]), peer) < std::pair(key, parent->rank);
    }
  }
  return open(out, parent->id + "-" + to_string(parent->meetings) + "-" + to_string(color), size,
              rank);
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  if (op != ncclSum || (type != ncclFloat && type != ncclInt64)) {
    return ncclInvalidArgument;
  }
  return (type == ncclFloat ? sum<float> : sum<int64_t>)(*comm, input, output, count);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  record("destroy id=" + comm->id);
  // Apart from the other meetings: a peer that is in a collective does not release it.
  ncclComm last{comm->id + "-end", comm->size, comm->rank};
  return meet(last, "") ? ncclSuccess : ncclRemoteError;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  record("abort id=" + comm->id);
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return answer(size, comm->size); }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return answer(rank, comm->rank); }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* out) {
  return answer(out, comm->state.load());
}
ncclResult_t ncclCommRegister(ncclComm_t, void* buffer, size_t, void** out) {
  return answer(out, buffer);
}
ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }
