// Refuses and waits for what NCCL's bootstrap does. test_standin.py holds both to one contract.
#include "bootstrap.h"

#include <net/if.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <sstream>
#include <utility>

namespace {

using std::to_string;

char last[1024];

ncclResult_t fail(ncclResult_t result, const std::string& why) {
  std::snprintf(last, sizeof last, "%s", why.c_str());
  return result;
}

// NCCL_SOCKET_IFNAME lists prefixes: to use, or after "^" to avoid; after "=" they are whole names.
ncclResult_t find_interface() {
  const char* given = std::getenv("NCCL_SOCKET_IFNAME");
  std::string listed = given ? given : "";
  if (listed.empty() || listed[0] == '^') {
    return ncclSuccess;
  }
  const bool whole = listed[0] == '=';
  std::istringstream names(listed.substr(whole));
  const std::unique_ptr<struct if_nameindex, void (*)(struct if_nameindex*)> present(
      if_nameindex(), if_freenameindex);
  for (std::string name; std::getline(names, name, ',');) {
    for (auto* each = present.get(); each->if_name; ++each) {
      if (whole ? name == each->if_name : std::string(each->if_name).starts_with(name)) {
        return ncclSuccess;
      }
    }
  }
  return fail(ncclInternalError, "Bootstrap : no socket interface found");
}

std::string own_gpu() {
  int device = -1;
  char bus[32] = {}, host[256] = {};
  cudaGetDevice(&device);
  cudaDeviceGetPCIBusId(bus, sizeof bus, device);
  gethostname(host, sizeof host - 1);
  const char* pretended = std::getenv("NCCL_HOSTID");
  return std::string(bus) + " of " + (pretended ? pretended : host);
}

ncclResult_t lost_peer() { return fail(ncclRemoteError, "Net : Connection closed by remote peer"); }

struct PretendLink : Link {
  ncclResult_t finalize() override {
    return std::exchange(is_final, true) ? ncclInvalidArgument : ncclSuccess;
  }
  ncclResult_t destroy() override { return ncclSuccess; }
  ncclResult_t abort() override { return ncclSuccess; }
  bool is_final = false;
};

}  // namespace

ncclResult_t make_id(ncclUniqueId*, Origin) { return find_interface(); }

ncclResult_t connect(std::unique_ptr<Link>& link, Seat& seat, const ncclUniqueId&, Origin) {
  if (const auto result = find_interface(); result != ncclSuccess) {
    return result;
  }
  // It makes sure that there is a context.
  cudaFree(nullptr);
  if (seat.rank < 0 || seat.rank >= seat.size) {
    return fail(ncclInvalidArgument,
                "Invalid rank requested : " + to_string(seat.rank) + "/" + to_string(seat.size));
  }
  // The listener that an id names closes after one init.
  if (seat.was_taken()) {
    return fail(ncclRemoteError, "Net : Connect failed : Connection refused");
  }
  // Where ranks disagree on the size, it closes without answering any of them.
  Seat agreed = seat;
  agreed.name += "-of-" + to_string(seat.size);
  if (!agreed.meet("")) {
    return lost_peer();
  }
  const auto gpus = seat.meet(own_gpu());
  for (int peer = 0; gpus && peer < seat.size; ++peer) {
    if (peer != seat.rank && (*gpus)[peer] == (*gpus)[seat.rank]) {
      return fail(ncclInvalidUsage, "Duplicate GPU detected : rank " + to_string(seat.rank) +
                                        " and rank " + to_string(peer) + " both on CUDA device " +
                                        (*gpus)[peer]);
    }
  }
  if (!gpus || !seat.meet("")) {
    return lost_peer();
  }
  link = std::make_unique<PretendLink>();
  return ncclSuccess;
}

const char* last_error() { return last; }
