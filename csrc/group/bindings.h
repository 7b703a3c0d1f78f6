// What Python sees of a group, besides torch's own methods.
#pragma once

#include "group/group.h"

namespace rankgroups {

inline void bind_groups(py::module_& module) {
  using NoGil = py::call_guard<py::gil_scoped_release>;
  const auto read = []<class Owner, class Value>(std::atomic<Value> Owner::* field) {
    return [field](const Owner& owner) { return (owner.*field).load(); };
  };

  py::class_<Tally, std::shared_ptr<Tally>>(module, "Tally", py::module_local())
      .def_property_readonly("operations", read(&Tally::operations))
      .def_property_readonly("on_nccl", read(&Tally::on_nccl))
      .def_property_readonly("transfers", read(&Tally::transfers))
      .def_property_readonly("splits", read(&Tally::splits))
      .def_property_readonly("was_aborted", read(&Tally::was_aborted))
      .def_readonly("opened", &Tally::opened)
      .def_property_readonly("closed", read(&Tally::closed));

  py::class_<Order, std::shared_ptr<Order>>(module, "Order", py::module_local())
      .def(py::init())
      .def_property_readonly("groups", read(&Order::groups))
      .def_property_readonly("digest", read(&Order::digest))
      .def_property_readonly("has_overlapped", read(&Order::has_overlapped));

  py::class_<Communicator, CommunicatorPtr>(module, "Communicator", py::module_local())
      .def(py::init())
      .def("can_serve", &Communicator::can_serve)
      .def_property_readonly("is_whole", &Communicator::is_whole)
      .def_property_readonly("pair_count", &Communicator::pair_count)
      .def_property_readonly("groups", &Communicator::groups)
      .def_property_readonly("memory", &Communicator::memory)
      .def("connect", &Communicator::connect, NoGil());

  const auto ours = [](const GroupPtr& group) -> Group& { return dynamic_cast<Group&>(*group); };
  module.def("is_ours", [](const GroupPtr& group) { return !!dynamic_cast<Group*>(group.get()); });
  module.def("tally_of", [=](const GroupPtr& group) { return ours(group).tally(); });
  module.def("communicator_of", [=](const GroupPtr& group) { return ours(group).communicator(); });
  module.def("record_order", [=](const GroupPtr& group, std::shared_ptr<Order> order) {
    ours(group).record_order_in(std::move(order));
  });
  module.def("free_memory", &free_memory, NoGil());

  py::class_<Released, std::shared_ptr<Released>>(module, "Released", py::module_local());
  module.def("bar", [=](const GroupPtr& group, std::optional<std::string> reason) {
    ours(group).bar(std::move(reason));
  });
  module.def("was_refused", [=](const GroupPtr& group) { return ours(group).was_refused(); });
  module.def("is_called", [=](const GroupPtr& group) { return ours(group).is_called(); });
  module.def("is_idle", [=](const GroupPtr& group) { return ours(group).is_idle(); }, NoGil());
  module.def(
      "finish_transfers", [=](const GroupPtr& group) { ours(group).finish_transfers(); }, NoGil());
  module.def(
      "cut_gloo",
      [=](const GroupPtr& group, const std::string& reason) { ours(group).cut_gloo(reason); },
      NoGil());
  module.def("cut", [=](const std::vector<GroupPtr>& groups, const std::string& reason) {
    std::vector<std::function<void()>> jobs;
    for (const auto& group : groups) {
      std::ranges::move(ours(group).cuts(reason), std::back_inserter(jobs));
    }
    py::gil_scoped_release no_gil;
    side_by_side(std::exchange(jobs, {}));
  });
  module.def("release", [=](const GroupPtr& group) { return ours(group).release(); });
  module.def("close_all", &close_all, NoGil());
  module.def("take_over", [=](const GroupPtr& group, const GroupPtr& fresh, bool takes_store) {
    ours(group).take_over(ours(fresh), takes_store);
  });
  module.def(
      "warm_up", [=](const GroupPtr& group, at::Device device) { ours(group).warm_up(device); },
      NoGil());
}

}  // namespace rankgroups
