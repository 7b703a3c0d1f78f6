// Passes each collective of a ProcessGroup through one method.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>

#include "torch_compat.h"

namespace rankgroups {

inline bool is_on_gpu(const at::Tensor& tensor) { return tensor.is_cuda(); }

template <class Item>
bool is_on_gpu(const std::vector<Item>& items) {
  return !items.empty() && is_on_gpu(items.front());
}

// torch adds and renames collectives. In a template, a method that overrides nothing in this torch
// is never compiled, so these say no `override`.
template <class Base>
class Watched : public Base {
 public:
  using Base::Base;
  using Tensor = at::Tensor;
  using Tensors = std::vector<Tensor>;
  using Lists = std::vector<Tensors>;
  using Sizes = std::vector<int64_t>;

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#define IN_PLACE(method, Options)                                                    \
  WorkPtr method(Tensors& tensors, const c10d::Options& options) {                   \
    return once(is_on_gpu(tensors), [&] { return Base::method(tensors, options); }); \
  }
#define WITH_OUTPUT(method, Out, In, Options)                                                     \
  WorkPtr method(Out& out, In& in, const c10d::Options& options) {                                \
    return once(is_on_gpu(out) || is_on_gpu(in), [&] { return Base::method(out, in, options); }); \
  }
#define WITH_SIZES(method)                                                            \
  WorkPtr method(Tensor& out, Tensor& in, Sizes& out_sizes, Sizes& in_sizes,          \
                 const c10d::AllToAllOptions& options) {                              \
    return once(is_on_gpu(in),                                                        \
                [&] { return Base::method(out, in, out_sizes, in_sizes, options); }); \
  }

  IN_PLACE(allreduce, AllreduceOptions)
  IN_PLACE(allreduce_coalesced, AllreduceCoalescedOptions)
  IN_PLACE(broadcast, BroadcastOptions)
  IN_PLACE(reduce, ReduceOptions)
  WITH_OUTPUT(_allgather_base, Tensor, Tensor, AllgatherOptions)
  WITH_OUTPUT(_reduce_scatter_base, Tensor, Tensor, ReduceScatterOptions)
  WITH_OUTPUT(all_gather_single, Tensor, Tensor, AllgatherOptions)
  WITH_OUTPUT(all_gather_single_coalesced, Tensors, Tensors, AllgatherOptions)
  WITH_OUTPUT(allgather, Lists, Tensors, AllgatherOptions)
  WITH_OUTPUT(allgather_coalesced, Lists, Tensors, AllgatherOptions)
  WITH_OUTPUT(allgather_into_tensor_coalesced, Tensors, Tensors, AllgatherOptions)
  WITH_OUTPUT(alltoall, Tensors, Tensors, AllToAllOptions)
  WITH_OUTPUT(gather, Lists, Tensors, GatherOptions)
  WITH_OUTPUT(gather_into_tensor, Tensor, Tensor, GatherOptions)
  WITH_OUTPUT(gather_single, Tensor, Tensor, GatherOptions)
  WITH_OUTPUT(reduce_scatter, Tensors, Lists, ReduceScatterOptions)
  WITH_OUTPUT(reduce_scatter_single, Tensor, Tensor, ReduceScatterOptions)
  WITH_OUTPUT(reduce_scatter_single_coalesced, Tensors, Tensors, ReduceScatterOptions)
  WITH_OUTPUT(reduce_scatter_tensor_coalesced, Tensors, Tensors, ReduceScatterOptions)
  WITH_OUTPUT(scatter, Tensors, Lists, ScatterOptions)
  WITH_SIZES(all_to_all_single)
  WITH_SIZES(alltoall_base)

#undef IN_PLACE
#undef WITH_OUTPUT
#undef WITH_SIZES
#pragma GCC diagnostic pop

  WorkPtr barrier(const c10d::BarrierOptions& options) {
    const bool on_gpu =
        options.device ? options.device->is_cuda() : this->backendType_ == Base::NCCL;
    return once(on_gpu, [&] { return Base::barrier(options); });
  }

  void monitoredBarrier(const c10d::BarrierOptions& options, bool waits_for_all) {
    once(false, [&] { return Base::monitoredBarrier(options, waits_for_all), WorkPtr(); });
  }

 protected:
  virtual WorkPtr run_collective(bool on_gpu, c10::function_ref<WorkPtr()> start) = 0;

 private:
  // An old name calls the new one.
  WorkPtr once(bool on_gpu, c10::function_ref<WorkPtr()> start) {
    static thread_local const Watched* running = nullptr;
    if (running == this) {
      return start();
    }
    const auto leave =
        c10::make_scope_exit([outer = std::exchange(running, this)] { running = outer; });
    return run_collective(on_gpu, start);
  }
};

}  // namespace rankgroups
