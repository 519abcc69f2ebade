// The extension module. It is the only translation unit, because it is compiled on users' machines
// and each one would parse torch's headers again.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <functional>
#include <string>
#include <vector>

#include "alarm.h"
#include "backend.h"
#include "compression.h"
#include "core_store.h"
#include "create.h"
#include "direct.h"
#include "interpreter.h"
#include "lccl.h"
#include "place.h"
#include "split.h"
#include "window_bindings.h"

namespace lccl {
namespace {

// With `later`, the ranks meet only when they reconfigure. `world` is the default group's backend,
// if that is lccl, and `others` are those of torch's other groups, oldest first.
// `waiting` is called now and then until all have come, and may raise to give up.
c10::intrusive_ptr<Backend> createBackend(const Backend::StorePtr &store, int rank, int size,
                                          milliseconds timeout, std::string name,
                                          std::vector<int> globalRanks, const Backend *world,
                                          const std::vector<const Backend *> &others, bool later,
                                          const std::function<void()> &waiting,
                                          std::map<std::string, std::string> nccl) {
  GroupSpec spec{std::move(name), timeout, std::move(globalRanks), std::move(nccl)};
  Job job{world == nullptr ? 0 : world->handle(), {}};
  for (const Backend *other : others) {
    if (other->ranksAreTheJobs) {
      job.others.push_back(other->handle());
    }
  }
  lccl_group group = later ? 0 : createInJob(store, rank, size, spec, job, waiting);
  auto backend = c10::make_intrusive<Backend>(group, rank, size, spec, store);
  backend->ranksAreTheJobs = !spec.globalRanks.empty();
  return backend;
}

Source sourceOf(const c10::intrusive_ptr<c10d::Work> &work) {
  Source source;
  if (const auto *part = dynamic_cast<const Part *>(work.get())) {
    part->addTo(source);
  } else if (const auto *batch = dynamic_cast<const Batch *>(work.get())) {
    batch->addTo(source);
  }
  return source;
}

}  // namespace
}  // namespace lccl

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  namespace py = pybind11;
  py::module_::import("torch.distributed");  // Registers the base classes.
  lccl::attachToInterpreter();
  lccl::bindAlarm(m);

  py::class_<lccl::CopyableOptions, c10d::Backend::Options,
             c10::intrusive_ptr<lccl::CopyableOptions>>(m, "Options")
      .def("__deepcopy__",
           [](const lccl::CopyableOptions &options, const py::dict & /*memo*/) {
             return c10::make_intrusive<lccl::CopyableOptions>(options);
           })
      // Code that was written for Gloo reads these. lccl chooses its interfaces and threads itself.
      .def_property_readonly("_devices", [](const lccl::CopyableOptions &) { return py::list(); })
      .def_property_readonly("_threads", [](const lccl::CopyableOptions &) { return 1; });

  py::class_<lccl::Backend, c10d::Backend, c10::intrusive_ptr<lccl::Backend>>(m, "Backend")
      // Older releases of torch bind these three only for their own backends.
      .def("get_error", &lccl::Backend::getError)
      .def_property_readonly("options", &lccl::Backend::getBackendOptions)
      .def("_set_default_timeout", &lccl::Backend::setTimeout)
      .def("_abort_because", &lccl::Backend::abortBecause)
      .def("_describe_device", &lccl::Backend::describeDevice)
      .def("_global_ranks", &lccl::Backend::globalRanks)
      .def("_stand_in_for_gloo", &lccl::Backend::standInForGloo)
      .def("_survivors", &lccl::Backend::survivors)
      // If a backend can split, torch calls this on the ranks that new_group leaves out. The
      // members do not need them.
      .def("perform_nocolor_split", [](const lccl::Backend &, const py::object & /*device*/) {});

  py::class_<lccl::CoreStore, c10d::Store, c10::intrusive_ptr<lccl::CoreStore>>(m, "Store")
      .def(py::init<const std::string &, lccl::milliseconds>());
  m.def("meet", &lccl::meetForName);

  lccl::bindWindows(m);
  lccl::direct::bind(m);
  m.def("all_reduce_int8", &lccl::allReduceInt8);
  m.def("average_bucket_int8", &lccl::averageBucketInt8);

  py::class_<lccl::Source>(m, "Source")
      .def(py::init(&lccl::sourceOf))
      .def(py::init<const std::vector<const lccl::Source *> &>())
      .def_property_readonly("ordered", &lccl::Source::ordered)
      .def("wait", &lccl::Source::wait);

  py::class_<lccl::Place>(m, "Place")
      .def(py::init<const lccl::Source &>())
      .def("run", &lccl::Place::run);

  m.def("create_backend", &lccl::createBackend, py::arg("store"), py::arg("rank"), py::arg("size"),
        py::arg("timeout"), py::arg("name"), py::arg("global_ranks"), py::arg("world") = nullptr,
        py::arg("others") = py::list(), py::arg("later") = false, py::arg("waiting") = py::none(),
        py::arg("nccl") = py::dict());
}
