#include "host/functions.h"

#include <torch/csrc/Exceptions.h>

#include <span>

#include "host/builder.h"
#include "store/entries.h"
#include "store/open.h"

namespace rankgroups {
namespace {

template <class Value>
struct Holding : Handle {
  explicit Holding(Value held) : value(std::move(held)) {}
  const Value value;
};

using BuilderPtr = std::shared_ptr<Builder>;

template <class Value>
const Value& held_by(Handle* handle) {
  return static_cast<Holding<Value>*>(handle)->value;
}

const char* class_of(const std::exception& error) {
  return dynamic_cast<const c10::DistBackendError*>(&error)   ? "DistBackendError"
         : dynamic_cast<const c10::DistNetworkError*>(&error) ? "DistNetworkError"
         : dynamic_cast<const c10::DistStoreError*>(&error)   ? "DistStoreError"
         : dynamic_cast<const c10::DistError*>(&error)        ? "DistError"
                                                              : "RuntimeError";
}

// `work` pushes no value before the last point at which it can throw.
bool catching(Output* output, const auto& work) {
  sleep_if_python_has_ended();
  try {
    work();
    return true;
  } catch (const py::error_already_set& error) {
    py::gil_scoped_acquire gil;
    output->values.push(error.type().attr("__name__").cast<std::string>());
    const auto message = py::str(error.value()).attr("encode")("utf-8", "backslashreplace");
    output->values.push(message.cast<std::string>());
    output->number = !error.matches(PyExc_RuntimeError) && !error.matches(PyExc_OSError);
    output->handle = new Holding(std::current_exception());
  } catch (const std::exception& error) {
    output->values.push(std::string_view(class_of(error)));
    output->values.push(without_backtrace(error));
    output->handle = new Holding(std::current_exception());
  }
  return false;
}

void answer(c10d::Store& store, Query query, std::span<const Slice> arguments, int64_t number,
            Output& output) {
  const auto keys = [&] {
    std::vector<std::string> texts;
    std::ranges::transform(arguments, std::back_inserter(texts), &Slice::text);
    return texts;
  };
  switch (query) {
    case Query::Set:
      return store.set(arguments[0].text(), arguments[1].bytes());
    case Query::Append:
      return store.append(arguments[0].text(), arguments[1].bytes());
    case Query::CompareSet:
      return output.values.push(
          store.compareSet(arguments[0].text(), arguments[1].bytes(), arguments[2].bytes()));
    case Query::Add:
      output.number = store.add(arguments[0].text(), number);
      return;
    case Query::Delete:
      output.number = store.deleteKey(arguments[0].text());
      return;
    case Query::Check:
      output.number = store.check(keys());
      return;
    case Query::Wait:
      return store.wait(keys(), Millis{number});
    case Query::MultiGet:
      for (const auto& value : store.multiGet(keys())) {
        output.values.push(value);
      }
      return;
    case Query::Timeout:
      output.number = store.getTimeout().count();
      return;
    case Query::SetTimeout:
      return store.setTimeout(Millis{number});
    case Query::Reconnect:
      output.handle = new Holding(store.clone());
  }
}

Rendezvous rendezvous_at(const Meeting& meeting) {
  Rendezvous rendezvous{
      {held_by<StorePtr>(meeting.store), meeting.store_name.text(), meeting.later_prefix.text()},
      held_by<StorePtr>(meeting.home),
      meeting.prefix.text(),
      {},
      {}};
  for (auto* store : std::span(meeting.ids, meeting.id_count)) {
    rendezvous.ids.push_back(held_by<StorePtr>(store));
  }
  for (const auto& address : std::span(meeting.addresses, meeting.address_count)) {
    rendezvous.addresses.push_back(address.view());
  }
  return rendezvous;
}

auto raising(const auto& work) -> decltype(work()) {
  try {
    return work();
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    return nullptr;
  }
}

constexpr Functions kFunctions{
    .open =
        [](const Opening* opening, Output* output) {
          return catching(output, [&] { output->handle = new Holding(open_store(*opening)); });
        },
    .ask =
        [](Handle* store, Query query, const Slice* arguments, size_t count, int64_t number,
           Output* output) {
          return catching(output, [&] {
            answer(*held_by<StorePtr>(store), query, {arguments, count}, number, *output);
          });
        },
    .prepare =
        [](Handle* builder, Slice address, Output* output) {
          return catching(output, [&] {
            for (const auto& addresses : held_by<BuilderPtr>(builder)->prepare(address.text())) {
              output->values.push(addresses);
            }
          });
        },
    .connect =
        [](Handle* builder, const Meeting* meeting, Output* output) {
          return catching(output, [&] {
            auto& own = *held_by<BuilderPtr>(builder);
            for (const auto& key : own.connect(rendezvous_at(*meeting), *meeting->progress)) {
              output->values.push(key);
            }
          });
        },
    .release = [](Handle* handle) { delete handle; },
    .set_callbacks = [](const Callbacks* given) { callbacks = given; },
    .from_python =
        [](PyObject* object) {
          return raising([object = py::handle(object)]() -> Handle* {
            if (py::isinstance<Builder>(object)) {
              return new Holding(object.cast<BuilderPtr>());
            }
            return new Holding(object.cast<StorePtr>());
          });
        },
    .to_python =
        [](Handle* handle) {
          return raising([&] {
            if (const auto* error = dynamic_cast<Holding<std::exception_ptr>*>(handle)) {
              std::rethrow_exception(error->value);
            }
            return py::cast(held_by<StorePtr>(handle)).release().ptr();
          });
        },
};

}  // namespace

const Functions& driver_functions() { return kFunctions; }

CallTheRoll roll_call_of(py::handle first_use) {
  const std::shared_ptr<const void> held(callbacks->hold_first_use(first_use.ptr()),
                                         callbacks->release_first_use);
  return [held](const auto& prefix, const auto& pair, Millis timeout, const auto& is_aborted) {
    StorePtr store;
    const auto take = [](void* out, Handle* met_in) {
      *static_cast<StorePtr*>(out) = held_by<StorePtr>(met_in);
    };
    const RollCall asked{Slice::of(prefix),
                         Slice::of(pair),
                         static_cast<uint64_t>(timeout.count()),
                         &is_aborted,
                         take,
                         &store};
    if (auto* error = callbacks->call_the_roll(held.get(), &asked)) {
      py::gil_scoped_acquire gil;
      const auto own = py::reinterpret_steal<py::object>(error);
      py::set_error(py::type::handle_of(own), own);
      throw py::error_already_set();
    }
    return store;
  };
}

}  // namespace rankgroups
