#include "comm/group.h"

#include <pybind11/chrono.h>

#include "autograd/collectives.h"
#include "bindings/bindings.h"
#include "comm/run.h"
#include "process_group/backend.h"

namespace anyshard::bindings {
namespace {

using shm::Segment;

// From the Rendezvous of anyshard/_ranks/rendezvous.py.
Group::Rendezvous rendezvous_from(py::object rendezvous) {
  const std::shared_ptr<py::object> held(new py::object(std::move(rendezvous)), [](auto* object) {
    const py::gil_scoped_acquire gil;
    delete object;
  });
  const auto links = [held](const char* method, Group& group, std::optional<int64_t> peer = {},
                            const std::function<void()>& pause = nullptr) {
    const py::gil_scoped_acquire gil;
    try {
      const py::object own = py::cast(group.shared_from_this());
      const py::tuple found =
          peer ? held->attr(method)(own, *peer, py::cpp_function(pause, WithoutGil()))
               : held->attr(method)(own);
      Links result{found[0].cast<std::vector<Sizes>>(), found[1].cast<std::shared_ptr<Segment>>()};
      if (!found[2].is_none()) result.gloo = found[2].cast<c10::intrusive_ptr<c10d::Backend>>();
      if (!found[3].is_none()) result.watch = found[3].cast<c10::intrusive_ptr<c10d::Backend>>();
      return result;
    } catch (...) {
      std::rethrow_exception(lasting_exception());
    }
  };
  const auto of_lane = [held](const BackendMail::BackendPtr& like, uint64_t name, bool sends,
                              const std::function<bool()>& gives_up) {
    const py::gil_scoped_acquire gil;
    try {
      const py::object made = held->attr("of_lane")(like, name, sends, py::cpp_function(gives_up));
      return made.is_none() ? nullptr : made.cast<BackendMail::BackendPtr>();
    } catch (const py::error_already_set& error) {
      throw std::runtime_error(error.what());
    }
  };
  return {std::bind_front(links, "of_all"), std::bind_front(links, "of_pair"),
          std::bind_front(links, "of_auditor"), of_lane};
}

std::vector<std::weak_ptr<Group>>& groups_of_backends() {
  static auto* const groups = new std::vector<std::weak_ptr<Group>>;
  return *groups;
}

// Python functions that find a group: one from what a user passes as `group`, and one from a
// process group's name.
PyObject* find_given = nullptr;
PyObject* find_named = nullptr;

// A cache from a process group's address to its Group. The GIL guards it.
auto& known_groups() {
  static auto* const groups = new std::unordered_map<PyObject*, GroupPtr>;
  return *groups;
}

// Where torch keeps the default process group: in `space[owner].name`.
struct {
  PyObject* space;
  PyObject* owner;
  PyObject* name;
} default_group_at{};

// The default process group, as a borrowed reference for comparing addresses, or null.
PyObject* default_group() {
  PyObject* owner = PyDict_GetItem(default_group_at.space, default_group_at.owner);
  PyObject* group = owner != nullptr ? PyObject_GetAttr(owner, default_group_at.name) : nullptr;
  if (group == nullptr) PyErr_Clear();
  Py_XDECREF(group);
  return group;
}

}  // namespace

GroupPtr group_from(py::handle group) {
  const auto known = known_groups().find(group.is_none() ? default_group() : group.ptr());
  if (known != known_groups().end()) return known->second;
  if (py::isinstance<Group>(group)) return group.cast<GroupPtr>();
  return dispatch::owned(PyObject_CallOneArg(find_given, group.ptr())).cast<GroupPtr>();
}

void bind_group(py::module_& module) {
  module.def("find_groups_with", [](py::object given, py::object named, const py::tuple& place) {
    const auto kept = [&](size_t i) { return py::object(place[i]).release().ptr(); };
    default_group_at = {kept(0), kept(1), kept(2)};
    find_given = given.release().ptr();
    find_named = named.release().ptr();
    group_named = [](const std::string& name) {
      const py::gil_scoped_acquire gil;
      try {
        return py::handle(find_named)(name).cast<GroupPtr>();
      } catch (...) {
        std::rethrow_exception(lasting_exception());
      }
    };
  });
  module.def("remember_group", [](py::handle given, GroupPtr group) {
    known_groups()[given.ptr()] = std::move(group);
  });
  module.def("forget_group", [](uintptr_t id) {
    std::erase_if(known_groups(), [&](const auto& entry) {
      return reinterpret_cast<uintptr_t>(entry.first) == id;
    });
  });
  module.def("known_groups", [] {
    std::map<uintptr_t, GroupPtr> by_id;
    for (const auto& [object, group] : known_groups())
      by_id[reinterpret_cast<uintptr_t>(object)] = group;
    return by_id;
  });
  module.def("group_of", group_from);
  module.def("wished_transport", wished_transport);
  py::class_<Segment, std::shared_ptr<Segment>>(module, "Segment")
      .def_static("create",
                  [](const std::string& label, int64_t ranks, bool with_channels) {
                    return Segment::create(label, board_bytes(ranks),
                                           with_channels ? channel_bytes(ranks) : 0);
                  })
      .def_static("open",
                  [](const std::string& label, int64_t ranks, bool with_channels, int pid, int fd) {
                    return Segment::open(label, board_bytes(ranks), pid, fd,
                                         with_channels ? channel_bytes(ranks) : 0);
                  })
      .def_property_readonly("fd", &Segment::fd)
      .def("claim", &Segment::claim);

  py::class_<Group, GroupPtr>(module, "Group")
      .def(py::init([] { return std::make_shared<Group>(nullptr, Group::Rendezvous()); }))
      .def(
          py::init([](c10::intrusive_ptr<c10d::ProcessGroup> process_group, py::object rendezvous) {
            return std::make_shared<Group>(std::move(process_group),
                                           rendezvous_from(std::move(rendezvous)));
          }))
      .def(py::init([](int64_t rank, int64_t size, std::chrono::milliseconds timeout,
                       py::object rendezvous) {
        return std::make_shared<Group>(rank, size, timeout, rendezvous_from(std::move(rendezvous)));
      }))
      .def("as_backend",
           [](const GroupPtr& group) {
             std::erase_if(groups_of_backends(), [](const auto& each) { return each.expired(); });
             groups_of_backends().push_back(group);
             return backend::make_backend(group);
           })
      .def_static(
          "of_backend",
          [](const c10::intrusive_ptr<c10d::Backend>& given) { return backend::group_of(*given); })
      .def("attach", &Group::attach)
      .def_static("stand_in",
                  [] {
                    auto group = std::make_shared<Group>(nullptr, Group::Rendezvous());
                    group->is_real = false;
                    group->name = "stand-in";
                    return group;
                  })
      .def_readwrite("name", &Group::name)
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def("close", &Group::close, WithoutGil())
      .def(
          "transport",
          [](Group& group) {
            return group.in_turn([&] {
              const char* name = group.transport().name();
              return group.backend_carries(at::kCPU) ? "backend" : name;
            });
          },
          WithoutGil())
      .def("await_deferred_checks", await_deferred_checks, WithoutGil())
      .def("own_device",
           [](const Group& group, at::Device like) { return group.own_device(like.type()); })
      .def("backend_carries", &Group::backend_carries)
      .def_property(
          "is_barred", [](const Group& group) { return group.is_barred.load(); },
          [](Group& group, bool is_barred) { group.is_barred = is_barred; })
      .def("check_not_barred", &Group::check_not_barred)
      .def("abandon_soon", &Group::abandon_soon, WithoutGil())
      // These are for the rendezvous.
      .def("timeout", &Group::timeout)
      .def("check_usable", &Group::check_usable)
      .def("abandon", &Group::abandon)
      .def("has_lost", &Group::has_lost, WithoutGil());

  backend::create_backend = [](const c10::intrusive_ptr<c10d::Store>& store, int64_t rank,
                               int64_t size, std::chrono::milliseconds timeout) {
    const py::gil_scoped_acquire gil;
    const py::object create = py::module_::import("anyshard._ranks.backend").attr("create");
    return create(store, rank, size, timeout).cast<c10::intrusive_ptr<c10d::Backend>>();
  };
  module.def("close_backends", [] {
    for (const auto& each : std::exchange(groups_of_backends(), {})) {
      const py::gil_scoped_release without_gil;
      if (const GroupPtr group = each.lock()) group->close();
    }
  });

  py::class_<Trace, std::shared_ptr<Trace>>(module, "Trace")
      .def(py::init<>())
      .def("start", &Trace::start)
      .def("stop", &Trace::stop)
      .def("entries", &Trace::entries);
}

}  // namespace anyshard::bindings
