// The module for gloo, the store and ProcessGroup. It needs nothing from a GPU build of torch.
#include "alias.h"
#include "gloo/on_demand/backend.h"
#include "gloo/own_sockets.h"
#include "group/bindings.h"
#include "host/builder.h"
#include "host/functions.h"
#include "size_guard.h"

namespace rankgroups {
namespace {

using NoGil = py::call_guard<py::gil_scoped_release>;

// For where the NCCL module cannot be had.
struct PythonMaker : NcclMaker {
  explicit PythonMaker(const py::object& maker)
      : creates(maker.attr("create")),
        connects(maker.attr("connect")),
        awaits(maker.attr("await_init")) {}

  BackendPtr create(const StorePtr& ids, int index, int size) override {
    return creates.call<BackendPtr>(ids, index, size);
  }
  void connect(const BackendPtr& backend, at::Device device) override {
    connects.call<void>(backend, device);
  }
  bool await_init(const BackendPtr& backend) override { return awaits.call<bool>(backend); }

  const Callback creates, connects, awaits;
};

NcclSpec nccl_spec(const py::object& maker, Millis peer_timeout, bool is_lazy,
                   const py::object& first_use, std::optional<at::Device> reconnects_on,
                   bool hides_device, CommunicatorPtr communicator, bool is_shared,
                   bool is_deferred, std::string agreement) {
  const bool is_native = PyCapsule_IsValid(maker.ptr(), NcclMaker::kCapsule);
  return {is_native ? *py::capsule(maker).get_pointer<NcclMakerPtr>()
                    : std::make_shared<PythonMaker>(maker),
          peer_timeout,
          is_lazy,
          first_use.is_none() ? nullptr : roll_call_of(first_use),
          reconnects_on,
          hides_device,
          std::move(communicator),
          is_shared,
          is_deferred,
          std::move(agreement)};
}

using NcclFields = std::tuple<py::object, Millis, bool, py::object, std::optional<at::Device>, bool,
                              CommunicatorPtr, bool, bool, std::string>;
using GroupFields =
    std::tuple<std::string, std::string, std::vector<uint64_t>, int, Millis, bool, Served,
               std::optional<at::Device>, std::optional<NcclFields>, std::optional<py::function>>;

GroupSpec group_spec(GroupFields fields) {
  auto& [name, description, ranks, index, timeout, on_demand, served, device, nccl, wrap] = fields;
  return {{std::move(name), std::move(ranks), index, on_demand, timeout},
          std::move(description),
          std::move(served),
          device,
          nccl ? std::optional(std::apply(nccl_spec, *nccl)) : std::nullopt,
          wrap ? std::optional(Callback(*wrap)) : std::nullopt};
}

}  // namespace

PYBIND11_MODULE(_host, module) {
  using c10d::ProcessGroupGloo;
  require_same_sizes<c10d::Store, c10d::TCPStore, c10d::FileStore, c10d::Backend,
                     c10d::ProcessGroup, c10d::Work, ProcessGroupGloo, ProcessGroupGloo::Options>();
  present_as<ProcessGroupGloo, LeanGloo, OnDemandGloo>();
  present_as<c10d::ProcessGroup, OurGroup>();
  close_ours_in_children();
  bind_groups(module);

  module.attr("functions") = py::capsule(&driver_functions(), "rankgroups.Functions");

  py::class_<Served>(module, "Served", py::module_local())
      .def(py::init<decltype(Served::bindings)>());

  py::class_<Builder, std::shared_ptr<Builder>>(module, "Builder", py::module_local())
      .def(py::init([](std::vector<GroupFields> groups, std::vector<std::string> interfaces,
                       bool shares_device, bool is_known, std::optional<at::Device> current) {
        std::vector<GroupSpec> specs;
        for (auto& fields : groups) {
          specs.push_back(group_spec(std::move(fields)));
        }
        GlooSettings gloo{std::move(interfaces), shares_device, is_known};
        return std::make_shared<Builder>(std::move(specs), std::move(gloo), current);
      }))
      .def("take_groups", &Builder::take_groups)
      .def("cancel", &Builder::cancel, NoGil());

  module.def("build_released", [](GroupFields fields, const StorePtr& store, std::string reason,
                                  std::optional<py::function> before_use) {
    std::function<void()> call;
    if (before_use) {
      call = [own = Callback(*before_use)] { own.call<void>(); };
    }
    return assemble_released(group_spec(std::move(fields)), store, std::move(reason), call);
  });

  module.def(
      "build_unchecked", [](GroupFields fields, const StorePtr& store,
                            const std::vector<std::string>& interfaces, Millis peer_timeout) {
        const auto spec = group_spec(std::move(fields));
        py::gil_scoped_release no_gil;
        std::atomic<bool> needs_its_thread = false;
        auto group = build_unchecked(spec, store, interfaces, peer_timeout, needs_its_thread);
        return std::pair(std::move(group), needs_its_thread.load());
      });
}

}  // namespace rankgroups
