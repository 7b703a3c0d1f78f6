// A gloo backend that connects to each peer at first use, and still behaves like an eager one.
#pragma once

#include <deque>
#include <future>

#include "lean_gloo.h"

namespace rankgroups {

// On a lazy device, gloo's first send or recv to a peer blocks until that peer turns to this rank
// too. An isend or irecv that blocks can deadlock a correct program, so until a pair is connected
// its operations are posted, in order, from a helper thread.
class OnDemandGloo : public LeanGloo {
 public:
  using LeanGloo::LeanGloo;

  WorkPtr send(std::vector<at::Tensor>& tensors, int peer, int tag) override;
  WorkPtr recv(std::vector<at::Tensor>& tensors, int peer, int tag) override;

 private:
  struct Pair {
    bool connected = false;
    // The first is being posted.
    std::deque<std::packaged_task<WorkPtr()>> backlog;
  };

  WorkPtr post(c10d::OpType op, std::vector<at::Tensor>& tensors, int peer, int tag);
  void drain(Pair& pair);

  std::mutex pairs_mutex_;
  std::unordered_map<int, Pair> pairs_;
};

}  // namespace rankgroups
