// What Python sees of a group's use.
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
      .def_property_readonly("transfers", read(&Tally::transfers));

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
  module.def(
      "warm_up", [=](const GroupPtr& group, at::Device device) { ours(group).warm_up(device); },
      NoGil());
}

}  // namespace rankgroups
