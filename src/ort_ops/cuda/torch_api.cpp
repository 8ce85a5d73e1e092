// The declarations are those of torch/csrc/stable/c/shim.h at release 2.10.
#include "ort_ops/cuda/torch_api.h"

#include <map>
#include <vector>

#include "kernels/core/operator.h"
#include "ort_ops/cuda/shared_library.h"

namespace ortbridge::cuda::torch {
namespace {

constexpr uint64_t kRelease = uint64_t{2} << 56 | uint64_t{10} << 48;

struct Api {
  SharedLibrary library;
  using Sizes = const int64_t*;
  int (*release)(void*) = library["aoti_torch_delete_tensor_object"];
  int (*empty)(int64_t, Sizes, Sizes, int, int, int, void**) = library["aoti_torch_empty_strided"];
  int (*alias)(void*, int64_t, Sizes, Sizes, int64_t,
               void**) = library["aoti_torch__reinterpret_tensor"];
  int (*borrow)(void*, int64_t, Sizes, Sizes, int64_t, int, int, int,
                void**) = library["aoti_torch_create_tensor_from_blob"];
  int (*share)(void*, void**) = library["aoti_torch_new_tensor_handle"];
  int (*undefined)(void**) = library["aoti_torch_new_uninitialized_tensor"];
  int (*copy)(void*, void*, int) = library["aoti_torch_copy_"];
  int (*data)(void*, void**) = library["aoti_torch_get_data_ptr"];
  int (*rank)(void*, int64_t*) = library["aoti_torch_get_dim"];
  int (*sizes)(void*, Sizes*) = library["aoti_torch_get_sizes"];
  int (*strides)(void*, Sizes*) = library["aoti_torch_get_strides"];
  int (*dtype)(void*, int*) = library["aoti_torch_get_dtype"];
  int (*device_type)(void*, int*) = library["aoti_torch_get_device_type"];
  int (*offset)(void*, int64_t*) = library["aoti_torch_get_storage_offset"];
  int (*new_list)(size_t, void**) = library["torch_new_list_reserve_size"];
  int (*append)(void*, Boxed) = library["torch_list_push_back"];
  int (*new_text)(const char*, size_t, void**) = library["torch_new_string_handle"];
  int (*call)(const char*, const char*, Boxed*, uint64_t) = library["torch_call_dispatcher"];
  // Before 2.13, PyTorch prints an error's text, and frees an optional with `delete`.
  const char* (*last_error)() = library.find("torch_exception_get_what_without_backtrace");
  int (*new_optional)(Boxed**) = library.find("torch_new_stable_ivalue");
  int (*delete_optional)(Boxed*) = library.find("torch_delete_stable_ivalue");
  // From c_shim_cuda.h, and so only in a CUDA build. Each has nine results.
  using Out = Boxed*;
  int (*flash_attention)(Boxed, Boxed, Boxed, double, int, int, Boxed, Out, Out, Out, Out, Out, Out,
                         Out, Out,
                         Out) = library.find("aoti_torch_cuda__scaled_dot_product_flash_attention");
  int (*cudnn_attention)(Boxed, Boxed, Boxed, Boxed, int, double, int, int, Boxed, Out, Out, Out,
                         Out, Out, Out, Out, Out,
                         Out) = library.find("aoti_torch_cuda__scaled_dot_product_cudnn_attention");

  int number(const std::string& name) const {
    int (*get)() = library["aoti_torch_" + name];
    return get();
  }
  int host = number("device_type_cpu"), cuda = number("device_type_cuda");
  std::map<DType, int> dtypes = [this] {
    std::map<DType, int> numbers;
    for (const DType one : kDTypes) numbers[one] = number("dtype_" + std::string(name_of(one)));
    return numbers;
  }();
  int type_of(int device) const { return device == kHost ? host : cuda; }
};

const Api* api = nullptr;

std::string last_error() {
  return api->last_error != nullptr ? api->last_error() : "it has printed the cause";
}

void check(int status) {
  if (status != 0) kernels::fail("PyTorch failed: ", last_error());
}

// Calls a function whose last parameter takes its result.
template <class T, class Function, class... Arguments>
T get(Function function, Arguments... arguments) {
  T result{};
  check(function(arguments..., &result));
  return result;
}

// Gives the value, or 0 for None.
Boxed take_optional(Boxed optional) {
  if (optional == 0) return 0;
  auto* place = std::bit_cast<Boxed*>(optional);
  const Boxed value = *place;
  api->delete_optional != nullptr ? check(api->delete_optional(place)) : delete place;
  return value;
}

// The dispatcher's C interface reads the types of results in reverse, and so fails on these two,
// which give tensors and numbers. Their own C functions take an optional in the same form, but only
// borrow their arguments.
int call_attention(bool is_flash, Boxed* s) {
  kernels::require(api->flash_attention != nullptr && api->cudnn_attention != nullptr,
                   "this PyTorch has no attention for CUDA");
  const std::vector<Boxed> a(s, s + (is_flash ? 7 : 9));
  const auto real = [&](int i) { return std::bit_cast<double>(a[i]); };
  const int status =
      is_flash ? api->flash_attention(a[0], a[1], a[2], real(3), a[4], a[5], a[6], s, s + 1, s + 2,
                                      s + 3, s + 4, s + 5, s + 6, s + 7, s + 8)
               : api->cudnn_attention(a[0], a[1], a[2], a[3], a[4], real(5), a[6], a[7], a[8], s,
                                      s + 1, s + 2, s + 3, s + 4, s + 5, s + 6, s + 7, s + 8);
  for (const Boxed tensor : {a[0], a[1], a[2], is_flash ? 0 : take_optional(a[3])}) unbox(tensor);
  take_optional(a.back());
  return status;
}

}  // namespace

void load(const std::string& path) {
  if (api == nullptr) api = new Api{SharedLibrary(path)};
}

void Release::operator()(void* handle) const { api->release(handle); }

Handle empty(Extents sizes, Extents strides, DType dtype, int device) {
  void* tensor = nullptr;
  if (api->empty(sizes.size(), sizes.data(), strides.data(), api->dtypes.at(dtype),
                 api->type_of(device), device, &tensor) != 0) {
    throw OutOfMemory("CUDA out of memory, for " + std::string(name_of(dtype)) +
                      to_string(kernels::Dims(sizes)) + ". PyTorch says: " + last_error());
  }
  return Handle(tensor);
}

Handle alias(void* tensor, Extents sizes, Extents strides) {
  return Handle(get<void*>(api->alias, tensor, sizes.size(), sizes.data(), strides.data(), 0));
}

Handle borrow(const kernels::Tensor& tensor, int device) {
  if (tensor.numel() == 0) return empty(tensor.shape, tensor.strides, tensor.dtype, device);
  return Handle(get<void*>(api->borrow, tensor.data, tensor.rank(), tensor.shape.begin(),
                           tensor.strides.begin(), 0, api->dtypes.at(tensor.dtype),
                           api->type_of(device), device));
}

Handle share(void* tensor) { return Handle(get<void*>(api->share, tensor)); }

Handle undefined() { return Handle(get<void*>(api->undefined)); }

kernels::Tensor describe(void* tensor) {
  const auto rank = static_cast<size_t>(get<int64_t>(api->rank, tensor));
  kernels::Tensor result{get<void*>(api->data, tensor), DType::unsupported,
                         kernels::Dims(Extents(get<Api::Sizes>(api->sizes, tensor), rank)),
                         kernels::Dims(Extents(get<Api::Sizes>(api->strides, tensor), rank))};
  const int number = get<int>(api->dtype, tensor);
  for (const auto& [dtype, known] : api->dtypes) {
    if (known == number) result.dtype = dtype;
  }
  return result;
}

bool starts_storage(void* tensor, int device) {
  return get<int>(api->device_type, tensor) == api->type_of(device) &&
         get<int64_t>(api->offset, tensor) == 0;
}

void copy(void* to, void* from) { check(api->copy(to, from, 0)); }

Boxed box(Handle tensor) { return std::bit_cast<Boxed>(tensor.release()); }

Boxed box(DType dtype) { return api->dtypes.at(dtype); }

Boxed box(std::string_view text) {
  return std::bit_cast<Boxed>(get<void*>(api->new_text, text.data(), text.size()));
}

Boxed box(std::span<const Boxed> items) {
  void* list = get<void*>(api->new_list, items.size());
  for (const Boxed item : items) check(api->append(list, item));
  return std::bit_cast<Boxed>(list);
}

Boxed some(Boxed value) {
  Boxed* place = api->new_optional != nullptr ? get<Boxed*>(api->new_optional) : new Boxed;
  *place = value;
  return std::bit_cast<Boxed>(place);
}

void call(const std::string& name, const std::string& overload, Boxed* stack) {
  const bool is_flash = name == "aten::_scaled_dot_product_flash_attention";
  const int status = is_flash || name == "aten::_scaled_dot_product_cudnn_attention"
                         ? call_attention(is_flash, stack)
                         : api->call(name.c_str(), overload.c_str(), stack, kRelease);
  if (status == 0) return;
  const std::string message = "PyTorch's " + name + " failed: " + last_error();
  // The interface gives no type of error. This is how the caching allocator's message starts.
  if (message.find("CUDA out of memory") != std::string::npos) throw OutOfMemory(message);
  kernels::fail(message);
}

}  // namespace ortbridge::cuda::torch
