#include "comm/group.h"

#include <pybind11/chrono.h>

#include "autograd/collectives.h"
#include "bindings/bindings.h"
#include "comm/c10d/gloo_transport.h"
#include "comm/run.h"
#include "comm/shm/segment.h"
#include "comm/shm/shm_transport.h"

namespace anyshard::bindings {
namespace {

using shm::Segment;
using shm::ShmTransport;

// `rendezvous(group)` gives a Segment that this rank has claimed, or a Gloo communicator.
Group::Connect connect_with(py::object rendezvous) {
  const std::shared_ptr<py::object> held(new py::object(std::move(rendezvous)), [](auto* object) {
    const py::gil_scoped_acquire gil;
    delete object;
  });
  return [held](Group& group) -> std::unique_ptr<Transport> {
    const py::gil_scoped_acquire gil;
    try {
      const py::object link = (*held)(group.shared_from_this());
      if (!py::isinstance<Segment>(link)) {
        return std::make_unique<GlooTransport>(link.cast<c10::intrusive_ptr<c10d::Backend>>(),
                                               group.patience());
      }
      const auto segment = link.cast<std::shared_ptr<Segment>>();
      return std::make_unique<ShmTransport>(
          segment->data(), group.rank(), group.size(),
          [segment](int64_t rank) { return segment->is_claimed(rank); }, group.patience());
    } catch (...) {
      std::rethrow_exception(lasting_exception());
    }
  };
}

// Python's look-ups: by what a user passes as `group`, and by a process group's name.
PyObject* find_given = nullptr;
PyObject* find_named = nullptr;

}  // namespace

GroupPtr group_from(py::handle group) {
  return dispatch::owned(PyObject_CallOneArg(find_given, group.ptr())).cast<GroupPtr>();
}

void bind_group(py::module_& module) {
  module.def("find_groups_with", [](py::object given, py::object named) {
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
  py::class_<Segment, std::shared_ptr<Segment>>(module, "Segment")
      .def_static("create",
                  [](const std::string& label, int64_t ranks) {
                    return Segment::create(label, ShmTransport::bytes_needed(ranks));
                  })
      .def_static("open",
                  [](const std::string& label, int64_t ranks, int pid, int fd) {
                    return Segment::open(label, ShmTransport::bytes_needed(ranks), pid, fd);
                  })
      .def_property_readonly("fd", &Segment::fd)
      .def("claim", &Segment::claim);

  py::class_<Group, GroupPtr>(module, "Group")
      .def(py::init([] { return std::make_shared<Group>(nullptr, nullptr); }))
      .def(
          py::init([](c10::intrusive_ptr<c10d::ProcessGroup> process_group, py::object rendezvous) {
            return std::make_shared<Group>(std::move(process_group),
                                           connect_with(std::move(rendezvous)));
          }))
      .def_static("stand_in",
                  [] {
                    auto group = std::make_shared<Group>(nullptr, nullptr);
                    group->is_real = false;
                    return group;
                  })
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
      .def("await_reviews", await_reviews, WithoutGil())
      .def("backend_carries", &Group::backend_carries)
      // These are for the rendezvous, which runs in a call's turn.
      .def("timeout", [](Group& group) { return group.patience().timeout(); })
      .def("check_usable", &Group::check_usable)
      .def("abandon", &Group::abandon)
      .def("has_lost", &Group::has_lost, WithoutGil());

  py::class_<Trace, std::shared_ptr<Trace>>(module, "Trace")
      .def(py::init<>())
      .def("start", &Trace::start)
      .def("stop", &Trace::stop)
      .def("entries", &Trace::entries);
}

}  // namespace anyshard::bindings
