// The calls of torch's that one request cannot express.
#pragma once

#include <ATen/EmptyTensor.h>

#include <algorithm>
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

// For a broadcast to several tensors of one rank.
inline Finisher copier(const at::Tensor &source, const std::vector<at::Tensor> &targets) {
  for (const at::Tensor &target : targets) {
    requirePlainMemory(target);
    requireSameDevice(source.device(), target.device());
    if (target.sizes() != source.sizes() || target.dtype() != source.dtype()) {
      fail<c10::ValueError>("broadcast: the tensors differ in shape or dtype");
    }
    for (const at::Tensor &other : targets) {
      bool same =
          other.const_data_ptr() == target.const_data_ptr() && other.strides() == target.strides();
      if (!same && Extent(target).overlaps(Extent(other))) {
        fail<c10::ValueError>("broadcast: the tensors share some of their memory");
      }
    }
  }
  return [source, targets](lccl_work) {
    for (const at::Tensor &target : targets) {
      WritingResult writing(target);
      target.copy_(source);
    }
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
