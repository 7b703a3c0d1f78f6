// The part of NCCL that connects ranks. bootstrap.cpp imitates it, and ../real_nccl has NCCL's own.
#pragma once

#include <nccl.h>

#include <memory>

#include "meeting.h"

// A split is made as a further init. Unlike an init, it ignores NCCL_COMM_ID.
enum class Origin { kInit, kSplit };

// One rank's connections in one communicator.
struct Link {
  virtual ~Link() = default;
  virtual ncclResult_t finalize() = 0;
  virtual ncclResult_t destroy() = 0;
  virtual ncclResult_t abort() = 0;
};

ncclResult_t make_id(ncclUniqueId* id, Origin origin);
// On the thread's current device. Blocks until all ranks have come.
ncclResult_t connect(std::unique_ptr<Link>& link, Seat& seat, const ncclUniqueId& id,
                     Origin origin);
const char* last_error();
