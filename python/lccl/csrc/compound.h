// The calls of torch's that one request cannot express.
#pragma once

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "errors.h"
#include "group.h"
#include "request.h"
#include "sparse.h"

namespace lccl {

// The memory that a tensor may use. Strided elements count as covering the gaps between them.
struct Extent {
  explicit Extent(const at::Tensor &tensor)
      : dtype(tensor.scalar_type()),
        start(reinterpret_cast<uintptr_t>(tensor.const_data_ptr())),
        end(start + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                     tensor.itemsize())) {}

  bool overlaps(const Extent &other) const {
    return std::max(start, other.start) < std::min(end, other.end);
  }

  at::ScalarType dtype;
  uintptr_t start, end;
};

// lccl sees the tensors of one dtype at a time, and so cannot tell that two dtypes share memory.
inline void requireApart(at::TensorList outputs, at::TensorList others) {
  std::vector<Extent> extents(others.begin(), others.end());
  for (const at::Tensor &tensor : outputs) {
    Extent output(tensor);
    for (const Extent &other : extents) {
      if (output.dtype != other.dtype && output.overlaps(other)) {
        fail<c10::ValueError>("a coalesced call's tensors of ", output.dtype, " and ", other.dtype,
                              " share memory");
      }
    }
  }
}

// As with Gloo, a rank may give a broadcast, an all_reduce or an all_gather several tensors in the
// place of one. They must be alike, and either apart or the same.
inline void requireInterchangeable(const char *operation, at::TensorList tensors) {
  for (const at::Tensor &tensor : tensors) {
    requirePlainMemory(tensor);
    requireSameDevice(tensors.front().device(), tensor.device());
    if (tensor.sizes() != tensors.front().sizes() || tensor.dtype() != tensors.front().dtype()) {
      fail<c10::ValueError>(operation, ": the tensors differ in shape or dtype");
    }
    for (const at::Tensor &other : tensors) {
      bool same =
          other.const_data_ptr() == tensor.const_data_ptr() && other.strides() == tensor.strides();
      if (!same && Extent(tensor).overlaps(Extent(other))) {
        fail<c10::ValueError>(operation, ": the tensors share some of their memory");
      }
    }
  }
}

inline Finisher copier(const at::Tensor &source, const std::vector<at::Tensor> &targets) {
  return [source, targets](lccl_work) {
    for (const at::Tensor &target : targets) {
      WritingResult writing(target);
      target.copy_(source);
    }
  };
}

using Combine = at::Tensor (*)(const at::Tensor &, const at::Tensor &);

inline Combine toCombine(const c10d::ReduceOp &op) {
  switch (op.op_) {
    case c10d::ReduceOp::SUM:
      return at::operator+;
    case c10d::ReduceOp::PRODUCT:
      return at::mul;
    case c10d::ReduceOp::MIN:
      return at::minimum;
    case c10d::ReduceOp::MAX:
      return at::maximum;
    case c10d::ReduceOp::BAND:
      return at::bitwise_and;
    case c10d::ReduceOp::BOR:
      return at::bitwise_or;
    case c10d::ReduceOp::BXOR:
      return at::bitwise_xor;
    default:
      fail<c10::ValueError>("all_reduce: AVG and PREMUL_SUM take one tensor from each rank");
  }
}

// Gives each of `tensors`, once they are reduced over the ranks, the combination of them all.
inline Finisher combiner(const std::vector<at::Tensor> &tensors, const c10d::ReduceOp &op) {
  return [tensors, combine = toCombine(op)](lccl_work work) {
    WritingResult writing(tensors.front());
    at::Tensor all = std::accumulate(tensors.begin() + 1, tensors.end(), tensors.front(), combine);
    copier(all, tensors)(work);
  };
}

// The dtypes of a coalesced call, in order of appearance; none if its pairs do not match up.
inline std::vector<at::ScalarType> dtypesOfPairs(at::TensorList inputs, at::TensorList outputs) {
  std::vector<at::ScalarType> dtypes;
  if (!inputs.empty() && inputs.size() != outputs.size()) {
    return {};
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    at::ScalarType dtype = outputs[i].scalar_type();
    if (!inputs.empty() && inputs[i].scalar_type() != dtype) {
      return {};
    }
    if (std::find(dtypes.begin(), dtypes.end(), dtype) == dtypes.end()) {
      dtypes.push_back(dtype);
    }
  }
  return dtypes;
}

inline std::vector<at::Tensor> having(at::ScalarType dtype, at::TensorList tensors) {
  std::vector<at::Tensor> chosen;
  std::copy_if(tensors.begin(), tensors.end(), std::back_inserter(chosen),
               [dtype](const at::Tensor &tensor) { return tensor.scalar_type() == dtype; });
  return chosen;
}

// A request has one dtype, so a coalesced call becomes a request for each. Pairs that do not
// match up go to lccl whole, for it to refuse.
inline c10::intrusive_ptr<c10d::Work> fuse(Group &group, const Operation &operation,
                                           at::TensorList inputs, at::TensorList outputs,
                                           const c10d::ReduceOp *op, milliseconds timeout,
                                           bool async) {
  Request whole(operation, inputs, outputs, timeout);
  auto dtypes = dtypesOfPairs(inputs, outputs);
  if (dtypes.size() <= 1) {
    return group.submit(op != nullptr ? whole.reducing(*op) : whole, async);
  }
  requireApart(outputs, inputs);
  requireApart(outputs, outputs);
  Works parts;
  for (at::ScalarType dtype : dtypes) {
    std::vector<at::Tensor> partInputs = having(dtype, inputs);
    std::vector<at::Tensor> partOutputs = having(dtype, outputs);
    Request part(operation, partInputs, partOutputs, timeout);
    parts.push_back(group.start(op != nullptr ? part.reducing(*op) : part, {}));
  }
  return Group::awaitUnless(async, group.makeBatch(std::move(parts), {outputs.vec()}));
}

}  // namespace lccl
