// Runs any operator's CPU kernel on device memory, under CUDA's rules, and counts what a GPU would pay for.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "memory.h"

namespace sim {

inline auto& generator = *new std::optional<at::Generator>;  // the device's random stream, apart from the host's

// The size of their result, or the result itself, has to reach the host.
inline const std::set<std::string> kSynchronizing = {
    "aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal", "aten::bincount",
    "aten::_unique", "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive"};
// They take their indices from either side.
inline const std::set<std::string> kIndexing = {"aten::index", "aten::_index_put_impl_"};

// Their last two tensors are the factors, whose float32 values TF32 cuts to 10 bits of mantissa.
inline const std::set<std::string> kProducts = {"aten::mm", "aten::bmm", "aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_"};

inline void use_tf32(const c10::FunctionSchema& schema, c10::IValue* arguments) {
  if (!kProducts.count(schema.name())) return;
  if (at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) != at::Float32Precision::TF32) return;
  const int first = schema.name().find("add") != std::string::npos;
  for (int i : {first, first + 1}) {
    const at::Tensor& x = arguments[i].toTensor();
    if (x.scalar_type() == at::kFloat) arguments[i] = x.view(at::kInt).add(0x1000).bitwise_and(~0x1fff).view(at::kFloat);
  }
}

// CUDA's index_add adds atomically, in an order that differs from one run to the next.
inline void add_atomically(const c10::FunctionSchema& schema, c10::IValue* arguments) {
  if (schema.name().rfind("aten::index_add", 0) || !arguments[2].toTensor().dim()) return;
  static thread_local std::mt19937 random{std::random_device{}()};
  const at::Tensor index = arguments[2].toTensor(), order = index.new_empty(index.sizes(), at::kLong);
  int64_t* places = order.data_ptr<int64_t>();
  std::iota(places, places + order.numel(), 0);
  std::shuffle(places, places + order.numel(), random);
  arguments[2] = index.index_select(0, order);
  arguments[3] = arguments[3].toTensor().index_select(arguments[1].toInt(), order);
}

class Call {
 public:
  explicit Call(const c10::FunctionSchema& schema) : name_(schema.name()) {}

  c10::IValue to_host(const c10::IValue& value, const c10::Argument& argument) {
    const bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    if (value.isTensor()) return to_host(value.toTensor(), writes, false);
    if (value.isTensorList()) {
      std::vector<at::Tensor> list;
      for (const at::Tensor& x : value.toTensorVector()) list.push_back(to_host(x, writes, false));
      return list;
    }
    if (value.isOptionalTensorList()) {
      c10::List<std::optional<at::Tensor>> list;
      for (const auto& x : value.toOptionalTensorVector()) {
        list.push_back(x ? std::optional(to_host(*x, false, kIndexing.count(name_))) : std::nullopt);
      }
      return list;
    }
    if (value.isDevice()) {
      device_ = value.toDevice().has_index() ? value.toDevice().index() : current_device;
      return c10::Device(c10::kCPU);
    }
    if (value.isNone() && argument.name() == "generator") return *generator;
    if (value.isNone() && name_ == "aten::repeat_interleave") synchronizes_ = true;  // no output_size
    return value;
  }

  // An `out=` argument may have been resized.
  void write_back() {
    for (auto& [real, alias] : written_) {
      if (alias.storage().data() != real.storage().data()) {
        resize_storage(real.storage(), alias.storage().nbytes());
        std::memcpy(real.storage().mutable_data(), alias.storage().data(), alias.storage().nbytes());
      }
      real.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
      touch(real, true, name_);
    }
    if (synchronizes_ || kSynchronizing.count(name_)) host_waits(state.streams[current_stream], name_);
  }

  c10::IValue to_device(const c10::IValue& value) {
    if (value.isTensor()) return to_device(value.toTensor());
    if (!value.isTensorList()) return value;
    std::vector<at::Tensor> list;
    for (const at::Tensor& x : value.toTensorVector()) list.push_back(to_device(x));
    return list;
  }

  // CUDA's batched operators take one launch for tensors that are dense, and otherwise one for each tensor.
  int64_t launches(c10::ArrayRef<c10::IValue> arguments) const {
    if (name_.rfind("aten::_foreach_", 0) && name_ != "aten::_chunk_cat" && name_ != "aten::split_with_sizes_copy") return 1;
    size_t most = 1;
    bool fused = true;
    for (const c10::IValue& value : arguments) {
      if (value.isTensor()) fused &= value.toTensor().is_contiguous();
      if (!value.isTensorList()) continue;
      const auto list = value.toTensorVector();
      most = std::max(most, list.size());
      for (const at::Tensor& x : list) fused &= x.is_contiguous() && x.dtype() == list[0].dtype();
    }
    return fused ? 1 : most;
  }

 private:
  at::Tensor to_host(const at::Tensor& x, bool writes, bool is_index) {
    if (!x.defined()) return x;
    synchronizes_ |= is_index && (x.is_cpu() || x.scalar_type() == at::kBool);
    if (x.is_cpu()) {
      TORCH_CHECK(
          is_index || (!x.dim() && !writes), "Expected all tensors to be on the same device, but ", name_,
          " got one on the device and one on the cpu");
      return x;
    }
    device_ = x.get_device();
    touch(x, writes, name_);
    held_.push_back(x);
    at::Tensor alias = on_host(x);
    if (writes) written_.emplace_back(x, alias);
    return alias;
  }

  at::Tensor to_device(const at::Tensor& x) {
    if (!x.defined()) return x;
    for (auto& [real, alias] : written_) {
      if (alias.is_same(x)) return real;
    }
    const size_t size = x.storage().nbytes();
    c10::Storage storage(c10::Storage::use_byte_size_t(), size, allocate_on(device_, size), &device_memory, true);
    if (size) std::memcpy(storage.mutable_data(), x.storage().data(), size);
    auto made = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), x.dtype());
    made.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
    touch(made, true, name_);
    return made;
  }

  const std::string name_;
  int device_ = current_device;
  bool synchronizes_ = false;
  std::vector<at::Tensor> held_;
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;
};

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t arguments = schema.arguments().size(), first = stack->size() - arguments;
  Call call(schema);
  launch();
  count("kernel " + schema.name(), call.launches(torch::jit::last(*stack, arguments)));
  for (size_t i = 0; i < arguments; ++i) (*stack)[first + i] = call.to_host((*stack)[first + i], schema.arguments()[i]);
  {
    const c10::impl::ExcludeDispatchKeyGuard unseen({c10::DispatchKeySet({c10::DispatchKey::Python, c10::DispatchKey::PythonTLSSnapshot})});
    use_tf32(schema, &(*stack)[first]);
    add_atomically(schema, &(*stack)[first]);
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  call.write_back();
  for (size_t i = first; i < stack->size(); ++i) (*stack)[i] = call.to_device((*stack)[i]);
}

}  // namespace sim
