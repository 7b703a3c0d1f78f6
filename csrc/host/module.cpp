// The module for gloo, the store and ProcessGroup. It needs nothing from a GPU build of torch.
#include "alias.h"
#include "batch.h"
#include "id_store.h"
#include "no_gil.h"
#include "on_demand.h"
#include "own_sockets.h"
#include "process_group.h"
#include "size_guard.h"
#include "store.h"

namespace rankgroups {

PYBIND11_MODULE(_host, module) {
  using c10d::ProcessGroupGloo;
  require_same_sizes<c10d::Store, c10d::TCPStore, c10d::Backend, c10d::ProcessGroup, c10d::Work,
                     ProcessGroupGloo, ProcessGroupGloo::Options>();
  present_as<ProcessGroupGloo, LeanGloo, OnDemandGloo>();
  close_ours_in_children();

  module.def("open_store", &open_store, NoGil());
  module.def("assemble", &assemble, NoGil());
  module.def("bind_unconnected", &bind_unconnected);
  module.def("gloo_without_exchange", &gloo_without_exchange, NoGil());
  module.def("set_store", [](const BackendPtr& backend, const StorePtr& store) {
    dynamic_cast<LeanGloo&>(*backend).set_store(store);
  });
  module.def("id_store", [](const StorePtr& home, int index, Millis patience, StorePtr ids) {
    return id_store(home, index, patience, [ids](const std::string&) { return ids; });
  });
  // `meet` is not owned, and must be a module's function: torch may drop a backend on any thread,
  // even after the interpreter has gone.
  module.def("lazy_id_store",
             [](const StorePtr& home, int index, Millis patience, py::handle meet, uint64_t token) {
               return id_store(home, index, patience, [meet, token](const std::string& pair) {
                 py::gil_scoped_acquire gil;
                 return meet(token, pair).cast<StorePtr>();
               });
             });

  py::class_<Served>(module, "Served", py::module_local())
      .def(py::init<decltype(Served::bindings)>());

  using Spec = std::tuple<std::string, std::vector<uint64_t>, int, bool, Millis>;
  py::class_<Batch>(module, "Batch", py::module_local())
      .def(py::init([](std::vector<Spec> tuples, std::vector<std::string> interfaces,
                       std::string address, bool share) {
        GilReleased no_gil;
        std::vector<GlooSpec> specs;
        for (auto& [name, ranks, index, on_demand, timeout] : tuples) {
          specs.push_back({std::move(name), std::move(ranks), index, on_demand, timeout});
        }
        return std::make_unique<Batch>(std::move(specs), Listen{interfaces, address}, share);
      }))
      .def("bundles",
           [](Batch& batch) {
             return std::pair(py::bytes(batch.bundle(false)), py::bytes(batch.bundle(true)));
           })
      .def(
          "connect",
          [](Batch& batch, const std::vector<std::string_view>& bundles, const StorePtr& store,
             const std::string& where, const std::string& later_prefix) {
            return batch.connect(bundles, {store, where, later_prefix});
          },
          NoGil())
      .def("cancel", &Batch::cancel, NoGil())
      .def("stray_keys", &Batch::stray_keys);
}

}  // namespace rankgroups
