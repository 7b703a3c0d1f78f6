// torch's headers, and every difference between its versions that the C++ has to know.
#pragma once

#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#ifdef USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#endif

// The backend's method behind all_to_all_single.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14
#define RANKGROUPS_ALL_TO_ALL_SINGLE alltoall_base
#else
#define RANKGROUPS_ALL_TO_ALL_SINGLE all_to_all_single
#endif

// Whether a backend can be given new members in place.
#define RANKGROUPS_CAN_RECONFIGURE (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14)

// Whether a group calls hooks after each operation, and whether they get the child of a split.
#if __has_include(<torch/csrc/distributed/c10d/Hooks.hpp>)
#define RANKGROUPS_HAS_POST_HOOKS
#endif
#define RANKGROUPS_HOOKS_SEE_SPLITS (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16)

// Whether a work of nccl2's drops its callback for the profiler when it completes.
#define RANKGROUPS_NCCL2_DROPS_CALLBACK (TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 14)

// The methods of c10d::Work that not every supported version has, passed on to another work.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 16
#define RANKGROUPS_FORWARD_NEWER_WORK_METHODS(work)
#else
#define RANKGROUPS_FORWARD_NEWER_WORK_METHODS(work)                         \
  bool hasFutureResult() const override { return work->hasFutureResult(); } \
  std::chrono::milliseconds getTimeout() const override { return work->getTimeout(); }
#endif

// The build selects the class that torch's "nccl" stands for. The first is gone from 2.16, and
// the second appears in 2.14.
#if defined(USE_C10D_NCCL) && !defined(RANKGROUPS_NCCL2)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
namespace rankgroups {
using NcclBackend = c10d::ProcessGroupNCCL;
}
#elif defined(USE_C10D_NCCL)
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
namespace rankgroups {
using NcclBackend = c10d::nccl2::ProcessGroupNCCL;
}
#endif

namespace rankgroups {

namespace py = pybind11;

using Bytes = std::vector<uint8_t>;
using Millis = std::chrono::milliseconds;
// The timeout to construct gloo backends with. A pair whose connect timeout fires stays in its
// device's listener as a dangling pointer, which crashes the process when the peer does come. The
// odd seconds tell our sockets from others (gloo/own_sockets.h, and rust/driver/src/net.rs).
constexpr Millis kForever = std::chrono::hours{24 * 365} + std::chrono::seconds{17};

using StorePtr = c10::intrusive_ptr<c10d::Store>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

inline std::string without_backtrace(const std::exception& error) {
  const auto* torchs = dynamic_cast<const c10::Error*>(&error);
  return torchs ? torchs->msg() : error.what();
}

}  // namespace rankgroups
