// Takes the place of standin/bootstrap.cpp, and passes its calls to the unmodified NCCL 2.14.3 at
// $RANKGROUPS_TEST_NCCL. The libraries that it needs in place of NVIDIA's lie beside this one.
#include "../standin/bootstrap.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

namespace {

// Each library binds to its own dependencies first, and so not to the functions preloaded here.
void* load(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
  if (library == nullptr) {
    std::fprintf(stderr, "%s\n", dlerror());
    std::abort();
  }
  return library;
}

void* nccl() {
  static void* const library = [] {
    Dl_info own{};
    dladdr(reinterpret_cast<void*>(&last_error), &own);
    const auto folder = std::filesystem::path(own.dli_fname).parent_path();
    load(folder / "libnvidia-ml.so.1");
    load(folder / "libcudart.so.11.0");
    return load(std::getenv("RANKGROUPS_TEST_NCCL"));
  }();
  return library;
}

#define REAL(function) reinterpret_cast<decltype(&function)>(dlsym(nccl(), #function))

void set_origin(Origin origin) {
  using Hide = void (*)(bool);
  reinterpret_cast<Hide>(dlsym(nccl(), "hide_comm_id"))(origin == Origin::kSplit);
}

struct RealLink : Link {
  ncclResult_t finalize() override { return REAL(ncclCommFinalize)(comm); }
  ncclResult_t destroy() override { return REAL(ncclCommDestroy)(comm); }
  ncclResult_t abort() override { return REAL(ncclCommAbort)(comm); }
  ncclComm_t comm = nullptr;
};

}  // namespace

ncclResult_t make_id(ncclUniqueId* id, Origin origin) {
  set_origin(origin);
  return REAL(ncclGetUniqueId)(id);
}

// This version's ncclCommInitRankConfig spins on a core, and turns every error into an internal
// one.
ncclResult_t connect(std::unique_ptr<Link>& link, Seat& seat, const ncclUniqueId& id,
                     Origin origin) {
  set_origin(origin);
  auto made = std::make_unique<RealLink>();
  const auto result = REAL(ncclCommInitRank)(&made->comm, seat.size, id, seat.rank);
  if (result == ncclSuccess) {
    link = std::move(made);
  }
  return result;
}

const char* last_error() { return REAL(ncclGetLastError)(nullptr); }
