// The direct calls of lccl/_direct.py, which reach a backend without torch's dispatcher.
//
// They take only a call that torch would hand to lccl unchanged, and return False for any other.
// That one then goes through torch.distributed, so its checks and errors are torch's own.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <array>
#include <climits>
#include <optional>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <tuple>
#include <utility>
#include <vector>

#include "backend.h"

namespace lccl::direct {

namespace py = pybind11;

// Null unless `object` is a T. A subclass in Python does not count, as it may override T's methods.
// pybind11's own cast looks the type up each time, which would be a tenth of a small call.
template <typename T>
const T *exactly(py::handle object) {
  static const py::handle type = py::detail::get_type_handle(typeid(T), /*throw_if_missing=*/true);
  if (!py::type::handle_of(object).is(type)) {
    return nullptr;
  }
  auto *instance = reinterpret_cast<py::detail::instance *>(object.ptr());
  return instance->simple_layout ? static_cast<const T *>(instance->simple_value_holder[0])
                                 : object.cast<const T *>();
}

// What only a subclass may ask of a group.
struct Members : c10d::ProcessGroup {
  // The dispatcher is what fires them.
  static bool hasHooks([[maybe_unused]] const c10d::ProcessGroup &group) {
#ifdef C10D_BACKEND_HAS_HOOKS
    return !(group.*&Members::preHooks_).empty() || !(group.*&Members::postHooks_).empty();
#else
    return false;
#endif
  }

  static c10d::Backend *cpuBackend(const c10d::ProcessGroup &group) {
    const auto &backends = group.*&Members::deviceTypeToBackend_;
    auto found = backends.find(c10::kCPU);
    return found == backends.end() ? nullptr : found->second.get();
  }
};

// Whether the profiler, a mode, a tracer or a transform wants to see this thread's operations.
inline bool isObserved() {
  return at::hasCallbacks() || at::impl::torch_function_mode_enabled() ||
         !c10::default_included_set.isSupersetOf(
             c10::impl::tls_local_dispatch_key_set().included_) ||
         c10d::allow_inflight_collective_as_graph_input();
}

// A whole number from 0 to below `limit`.
inline std::optional<int> numberOf(py::handle object, int limit = INT_MAX) {
  int overflow = 0;
  long number =
      PyLong_CheckExact(object.ptr()) ? PyLong_AsLongAndOverflow(object.ptr(), &overflow) : -1;
  return number >= 0 && number < limit ? std::optional<int>(number) : std::nullopt;
}

// The globals of torch.distributed.distributed_c10d.
inline PyObject *distributed() {
  static PyObject *const globals =
      PyModule_GetDict(py::module_::import("torch.distributed.distributed_c10d").release().ptr());
  return globals;
}

// An attribute's name, which is made once and never freed.
inline py::handle intern(const char *name) { return PyUnicode_InternFromString(name); }

// A call's group, if lccl serves it on the CPU. torch keeps what it knows of groups in Python, in
// `_world`. Its tests put another class there, which lacks these attributes.
class Target {
 public:
  explicit Target(py::handle group) {
    static const py::handle worldName = intern("_world"), coalescing = intern("_pg_coalesce_state"),
                            defaultGroup = intern("_default_pg");
    py::handle world = PyDict_GetItem(distributed(), worldName.ptr());
    py::object blocks = py::getattr(world, coalescing, py::none());
    if (!PyDict_CheckExact(blocks.ptr()) || PyDict_GET_SIZE(blocks.ptr()) != 0 || isObserved()) {
      return;
    }
    isDefault_ = group.is_none();
    group_ =
        isDefault_ ? py::getattr(world, defaultGroup) : py::reinterpret_borrow<py::object>(group);
    if (const auto *found = exactly<c10d::ProcessGroup>(group_);
        found != nullptr && !Members::hasHooks(*found)) {
      backend = dynamic_cast<Backend *>(Members::cpuBackend(*found));
    }
  }

  // A member's number in the group, if exactly one of the two is given, and is right.
  std::optional<int> member(py::handle globalRank, py::handle groupRank) const {
    static const py::handle tables = intern("_pg_group_ranks");
    if (backend == nullptr || globalRank.is_none() == groupRank.is_none()) {
      return std::nullopt;
    }
    py::handle rank = globalRank.is_none() ? groupRank : globalRank;
    if (groupRank.is_none() && !isDefault_) {
      py::handle table = PyDict_GetItem(PyDict_GetItem(distributed(), tables.ptr()), group_.ptr());
      rank = table && PyLong_CheckExact(rank.ptr()) ? PyDict_GetItem(table.ptr(), rank.ptr())
                                                    : nullptr;
    }
    return rank ? numberOf(rank, backend->getSize()) : std::nullopt;
  }

  // Returns the work of an asynchronous call, and otherwise None.
  py::object submit(const Request &request, py::handle async) const {
    bool returnsWork = async.ptr() == Py_True;
    auto work = backend->group().submit(request, returnsWork);
    return returnsWork ? py::cast(std::move(work)) : py::none();
  }

  Backend *backend = nullptr;

 private:
  py::object group_;
  bool isDefault_ = false;
};

// torch.distributed views complex numbers and floats of one byte as other types, which ranks that
// call it would then disagree with.
inline const at::Tensor *tensorOf(py::handle object) {
  if (!THPVariable_CheckExact(object.ptr())) {
    return nullptr;
  }
  const at::Tensor &tensor = THPVariable_Unpack(object.ptr());
  auto keys = tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView -
              c10::autocast_dispatch_keyset;
  bool plain = keys == c10::DispatchKeySet(c10::DispatchKey::CPU) && !tensor.is_complex() &&
               !(tensor.itemsize() == 1 && tensor.is_floating_point()) &&
               !(tensor.requires_grad() && c10::GradMode::is_enabled());
  return plain ? &tensor : nullptr;
}

inline std::optional<c10d::ReduceOp> opOf(py::handle object) {
  const auto *type = exactly<c10d::ReduceOp::RedOpType>(object);
  if (type != nullptr && *type != c10d::ReduceOp::PREMUL_SUM) {  // That would need a factor.
    return c10d::ReduceOp(*type);
  }
  const auto *op = exactly<c10d::ReduceOp>(object);
  return op != nullptr ? std::optional(*op) : std::nullopt;
}

inline bool readSplits(py::handle object, std::vector<int64_t> &splits) {
  if (!PyList_CheckExact(object.ptr())) {
    return object.is_none();
  }
  for (py::handle item : py::reinterpret_borrow<py::list>(object)) {
    splits.push_back(numberOf(item).value_or(-1));
  }
  return std::count(splits.begin(), splits.end(), -1) == 0;
}

inline py::object declined() { return py::bool_(false); }

inline py::object allReduce(py::handle group, py::handle tensor, py::handle op, py::handle async) {
  Target target(group);
  const auto *data = tensorOf(tensor);
  auto reduce = opOf(op);
  if (!target.backend || !data || !reduce || !PyBool_Check(async.ptr())) {
    return declined();
  }
  return target.submit(Request(kAllReduce, {}, *data).reducing(*reduce), async);
}

inline py::object allGather(py::handle group, py::handle output, py::handle input,
                            py::handle async) {
  Target target(group);
  const auto *out = tensorOf(output), *in = tensorOf(input);
  if (!target.backend || !out || !in || !PyBool_Check(async.ptr())) {
    return declined();
  }
  return target.submit(Request(kAllGather, *in, *out), async);
}

inline py::object reduceScatter(py::handle group, py::handle output, py::handle input,
                                py::handle op, py::handle async) {
  Target target(group);
  const auto *out = tensorOf(output), *in = tensorOf(input);
  auto reduce = opOf(op);
  if (!target.backend || !out || !in || !reduce || !PyBool_Check(async.ptr())) {
    return declined();
  }
  return target.submit(Request(kReduceScatter, *in, *out).reducing(*reduce), async);
}

inline py::object broadcast(py::handle group, py::handle tensor, py::handle globalRank,
                            py::handle groupRank, py::handle async) {
  Target target(group);
  const auto *data = tensorOf(tensor);
  auto root = target.member(globalRank, groupRank);
  if (!root || !data || !PyBool_Check(async.ptr())) {
    return declined();
  }
  return target.submit(Request(kBroadcast, {}, *data).peer(*root), async);
}

inline py::object allToAll(py::handle group, py::handle output, py::handle input,
                           py::handle outputSplits, py::handle inputSplits, py::handle async) {
  Target target(group);
  const auto *out = tensorOf(output), *in = tensorOf(input);
  std::vector<int64_t> outSplits, inSplits;
  if (!target.backend || !out || !in || out->dtype() != in->dtype() ||
      !readSplits(outputSplits, outSplits) || !readSplits(inputSplits, inSplits) ||
      !PyBool_Check(async.ptr())) {
    return declined();
  }
  auto inCounts = toCounts(*in, inSplits, target.backend->getSize());
  auto outCounts = toCounts(*out, outSplits, target.backend->getSize());
  return target.submit(Request(kAllToAll, *in, *out).counts(inCounts, outCounts), async);
}

// torch's own blocking send and receive each make a Work.
template <bool sends>
py::object message(py::handle group, py::handle tensor, py::handle globalRank, py::handle groupRank,
                   py::handle tag) {
  Target target(group);
  const auto *data = tensorOf(tensor);
  auto peer = target.member(globalRank, groupRank);
  auto number = numberOf(tag);
  if (!peer || *peer == target.backend->getRank() || !data || !number) {
    return declined();
  }
  Request request = sends ? Request(kSend, *data, {}) : Request(kRecv, {}, *data);
  return target.submit(request.peer(*peer, *number), Py_False);
}

template <typename... Handles>
py::object apply(py::object (*function)(Handles...), PyObject *const *arguments, Py_ssize_t count) {
  std::array<py::handle, sizeof...(Handles)> handles;
  if (count != sizeof...(Handles)) {
    throw py::type_error("wrong number of arguments");
  }
  std::copy_n(arguments, handles.size(), handles.begin());
  return std::apply(function, handles);
}

// pybind11's own dispatch of a function's arguments would be a sixth of a small call.
template <auto function>
PyObject *enter(PyObject *, PyObject *const *arguments, Py_ssize_t count) {
  try {
    return apply(function, arguments, count).release().ptr();
  } catch (py::error_already_set &error) {
    error.restore();
  } catch (const py::builtin_exception &error) {
    error.set_error();
  } catch (const std::exception &) {
    torch::translate_exception_to_python(std::current_exception());
  }
  return nullptr;
}

template <auto function>
PyMethodDef method(const char *name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&enter<function>)),
          METH_FASTCALL, nullptr};
}

inline void bind(py::module_ &m) {
  distributed();  // Importing may let go of the GIL, and a second caller would wait while holding
                  // it.
  static PyMethodDef methods[] = {
      method<allReduce>("all_reduce"),         method<allGather>("all_gather"),
      method<reduceScatter>("reduce_scatter"), method<broadcast>("broadcast"),
      method<allToAll>("all_to_all"),          method<message<true>>("send"),
      method<message<false>>("recv"),          {},
  };
  if (PyModule_AddFunctions(m.ptr(), methods) != 0) {
    throw py::error_already_set();
  }
}

}  // namespace lccl::direct
