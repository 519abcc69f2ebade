// Windows as lccl/_window.py calls them.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <optional>
#include <vector>

#include "backend.h"
#include "window.h"

namespace lccl {

inline void bindWindows(pybind11::module_ &module) {
  namespace py = pybind11;
  py::class_<Window>(module, "Window")
      .def(py::init([](Backend &backend, const std::vector<int64_t> &shape, const at::Tensor &like,
                       size_t signals) {
        return std::make_unique<Window>(backend.sharedGroup(), shape, like, signals);
      }))
      .def(py::init([](Backend &backend, const at::Tensor &tensor, size_t signals) {
        return std::make_unique<Window>(backend.sharedGroup(), tensor, signals);
      }))
      .def("tensor", &Window::tensor)
      .def("view", &Window::view)
      .def("put",
           [](Window &window, const at::Tensor &tensor, int peer, size_t offset, size_t signal,
              uint64_t value, int update) {
             window.put(tensor, peer, offset, {signal, value, static_cast<lccl_update>(update)});
           })
      .def("get", &Window::get)
      .def("signal",
           [](Window &window, int peer, size_t signal, uint64_t value, int update) {
             window.signal(peer, {signal, value, static_cast<lccl_update>(update)});
           })
      .def("wait_signal",
           [](Window &window, size_t signal, uint64_t value, std::optional<int> peer, int64_t ms) {
             window.waitSignal({signal, value}, peer.value_or(LCCL_ANY_SOURCE), milliseconds(ms));
           })
      .def("fence", &Window::fence)
      .def("quiet", &Window::quiet)
      .def("barrier", &Window::barrier)
      .def("free", &Window::free);

  module.def("permute", [](Backend &backend, const at::Tensor &output, const at::Tensor &input,
                           std::optional<int> source, const std::vector<int> &targets, bool async) {
    return permute(backend.group(), output, input, source, targets, async);
  });
}

}  // namespace lccl
