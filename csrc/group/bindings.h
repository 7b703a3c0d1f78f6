// What Python sees of a group, besides torch's own methods.
#pragma once

#include "group/group.h"

namespace rankgroups {

inline Group& ours(const GroupPtr& group) { return dynamic_cast<Group&>(*group); }

// Makes a function that takes torch's class of one of our methods.
template <class Result, class... Arguments>
auto on_group(Result (Group::*method)(Arguments...)) {
  return [method](const GroupPtr& group, Arguments... given) {
    return (ours(group).*method)(given...);
  };
}

template <class Result>
auto on_group(Result (Group::*method)() const) {
  return [method](const GroupPtr& group) { return (ours(group).*method)(); };
}

// A variable need not be valid text.
inline py::object as_bytes(const std::optional<Environment>& environment) {
  py::dict variables;
  for (const auto& [name, value] : environment.value_or(Environment())) {
    variables[py::bytes(name)] = py::bytes(value);
  }
  return environment ? py::object(variables) : py::none();
}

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

  py::class_<Job>(module, "Job", py::module_local()).def("wait", &Job::wait, NoGil());

  py::class_<Communicator, CommunicatorPtr>(module, "Communicator", py::module_local())
      .def(py::init<std::optional<Environment>>())
      .def("can_serve", &Communicator::can_serve)
      .def_property_readonly("is_whole", &Communicator::is_whole)
      .def_property_readonly("is_paused", &Communicator::is_paused)
      .def_property_readonly("has_failed", &Communicator::has_failed)
      .def_property_readonly("is_coalescing", [](Communicator& own) { return !!own.coalescing; })
      .def_property_readonly("pair_count", &Communicator::pair_count)
      .def_property_readonly("groups", &Communicator::groups)
      .def_property_readonly("device", &Communicator::device)
      .def_property_readonly("environment",
                             [](Communicator& own) { return as_bytes(own.environment()); })
      .def_property_readonly("memory", &Communicator::memory)
      .def(
          "delete_keys", [](Communicator& own) { own.keys->delete_all(); }, NoGil())
      .def("set_paused", [](CommunicatorPtr own, bool is_paused) {
        return Job([=] { own->set_paused(is_paused); });
      });

  module.def("nccl_environment", [] { return as_bytes(nccl_environment()); });
  module.def("is_starting_an_operation", [] { return Group::calls_on_this_thread > 0; });
  module.def("free_memory", &free_memory, NoGil());
  module.def("await_device", [](at::Device device) { return Job([=] { await_device(device); }); });
  module.def("abort_foreign", &abort_foreign);
  module.def("abandon_batches", &Coalescing::abandon_ended, NoGil());

  module.def("is_ours", [](const GroupPtr& group) { return !!dynamic_cast<Group*>(group.get()); });
  module.def("state", [](const GroupPtr& group) {
    return std::array{"live", "paused", "ended", "released"}[static_cast<int>(ours(group).state())];
  });
  module.def("tally_of", on_group(&Group::tally));
  module.def("communicator_of", on_group(&Group::communicator));
  module.def("record_order", on_group(&Group::record_order_in));
  module.def("set_store", on_group(&Group::set_store));
  module.def("connect", on_group(&Group::connect), NoGil());
  module.def("warm_up", on_group(&Group::warm_up), NoGil());
  module.def("pause", on_group(&Group::pause));
  module.def("wake", on_group(&Group::wake));
  module.def("release", on_group(&Group::release));
  module.def("has_failed", on_group(&Group::has_failed));
  module.def("is_called", on_group(&Group::is_called));
  module.def("has_backends", on_group(&Group::has_backends));
  module.def("finish_on_gloo", on_group(&Group::finish_on_gloo), NoGil());
  module.def("cut_gloo", on_group(&Group::cut_gloo), NoGil());
  module.def("end_communicator", on_group(&Group::end_communicator), NoGil());
  module.def("end_backends", on_group(&Group::end_backends));
  module.def("drop_backends", on_group(&Group::drop_backends));
  module.def("take_over", [](const GroupPtr& group, const GroupPtr& fresh) {
    ours(group).take_over(ours(fresh));
  });
}

}  // namespace rankgroups
