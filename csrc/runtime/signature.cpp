#include "runtime/signature.h"

#include <nanobind/ndarray.h>

#include <algorithm>

#include "ir/base.h"

namespace meshfuser {

// The start of DLPack's C exchange API, version 1, through which torch describes a tensor without Python.
struct ExchangeApi {
  uint32_t major, minor;
  void *previous, *allocate, *share, *adopt;
  int (*view)(void* object, nb::dlpack::dltensor* out);
};

namespace {

bool is_instance(nb::handle object, nb::handle type) {
  if (PyTuple_Check(type.ptr())) {
    for (nb::handle choice : nb::borrow<nb::tuple>(type)) {
      if (is_instance(object, choice)) return true;
    }
  }
  return PyType_Check(type.ptr()) &&
         PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

bool flag(nb::handle object, nb::handle attribute) { return nb::getattr(object, attribute).is(Py_True); }

}  // namespace

Signature::Signature() {
  words.reserve(80);
  sizes.reserve(48);
  objects.reserve(32);
  shards.reserve(16);
  addresses.reserve(16);
}

bool Signature::matches(const Signature& other) const {
  const auto same = [](const nb::object& a, const nb::object& b) { return a.is(b) || a.equal(b); };
  return words == other.words && sizes == other.sizes && std::ranges::equal(objects, other.objects, same);
}

nb::tuple Signature::hashable() const {
  nb::list parts = as_list(objects);
  parts.append(nb::bytes(words.data(), words.size() * sizeof(int64_t)));
  parts.append(nb::bytes(sizes.data(), sizes.size() * sizeof(int64_t)));
  return nb::tuple(parts);
}

Signer::Signer(nb::handle tensor_type, nb::handle wrapper_type, nb::str shard, nb::str description)
    : tensor_type_(nb::borrow(tensor_type)),
      wrapper_type_(nb::borrow(wrapper_type)),
      shard_(nb::steal(name(shard.c_str()))),
      description_(nb::steal(name(description.c_str()))) {
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* title = "dlpack_exchange_api";
  api_ = static_cast<ExchangeApi*>(
      PyCapsule_IsValid(capsule.ptr(), title) ? PyCapsule_GetPointer(capsule.ptr(), title) : nullptr);
  if (api_ && (api_->major != 1 || !api_->view)) api_ = nullptr;
}

void Signer::describe(nb::handle tensor, Signature& signature) const {
  auto& [words, objects, sizes, shards, addresses] = signature;
  static const nb::handle is_neg = name("is_neg"), is_conj = name("is_conj");
  static const nb::handle attributes[] = {name("dtype"), name("device"), name("ndim")}, shape = name("shape"),
                          stride = name("stride");
  objects.push_back(nb::borrow(tensor.type()));
  words.push_back(call_method(tensor, is_neg).is(Py_True));
  nb::dlpack::dltensor view;
  constexpr auto complex = uint8_t(nb::dlpack::dtype_code::Complex);
  if (api_ && api_->view(tensor.ptr(), &view) == 0 && view.dtype.code != complex &&
      (view.strides || !view.ndim)) {
    const int64_t address = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
    words.insert(words.end(), {view.ndim, view.dtype.code, view.dtype.bits, view.dtype.lanes,
                               view.device.device_type, view.device.device_id, address ? address % 16 : -1});
    sizes.insert(sizes.end(), view.shape, view.shape + view.ndim);
    sizes.insert(sizes.end(), view.strides, view.strides + view.ndim);
    addresses.push_back(address);
    return;
  }
  PyErr_Clear();  // DLPack has no word for some tensors, such as those on the meta device
  for (nb::handle attribute : attributes) objects.push_back(nb::getattr(tensor, attribute));
  objects.push_back(call_method(tensor, is_conj));
  for (const nb::object& numbers : {nb::getattr(tensor, shape), call_method(tensor, stride)}) {
    for (nb::handle number : numbers) sizes.push_back(nb::cast<int64_t>(number));
  }
  addresses.push_back(address_of(tensor));
  words.insert(words.end(), {-1, addresses.back() % 16});
}

nb::tuple Signer::sign(nb::list inputs, const std::vector<size_t>& by_value) const {
  static const nb::handle requires_grad = name("requires_grad");
  Signature signature;
  for (nb::handle input : inputs) {
    if (is_instance(input, tensor_type_)) {
      signature.words.push_back(flag(input, requires_grad));
      describe(input, signature);
    } else {
      signature.objects.push_back(nb::borrow(input.type()));
    }
  }
  for (size_t position : by_value) {
    require(position < inputs.size(), "there is no input ", position);
    int64_t size;
    if (PyLong_CheckExact(inputs[position].ptr()) && nb::try_cast(inputs[position], size)) {
      signature.sizes.push_back(size);
    } else {
      signature.objects.push_back(inputs[position]);
    }
  }
  return signature.hashable();
}

bool Signer::add(nb::handle inputs, Signature& signature) const {
  static const nb::handle requires_grad = name("requires_grad"), is_leaf = name("is_leaf"),
                          wait = name("wait");
  for (nb::handle input : inputs) {
    if (!is_instance(input, tensor_type_)) return false;
    signature.words.push_back(flag(input, requires_grad) ? 1 + flag(input, is_leaf) : 0);
    nb::object shard = nb::borrow(input);
    signature.objects.push_back(nb::borrow(input.type()));
    if (is_instance(input, wrapper_type_)) {
      signature.objects.push_back(nb::getattr(input, description_));
      shard = nb::getattr(input, shard_);
    }
    // The result of one of torch's own collectives has no memory until it is waited for.
    if (!shard.type().is(tensor_type_) && nb::hasattr(shard, wait)) shard = call_method(shard, wait);
    require(is_instance(shard, tensor_type_), "a shard must be a tensor");
    describe(shard, signature);
    signature.shards.push_back(std::move(shard));
  }
  return true;
}

nb::object Signer::unwrap(nb::handle inputs) const {
  Signature signature;
  if (!add(inputs, signature)) return nb::none();
  return nb::make_tuple(as_list(signature.shards), signature.hashable());
}

}  // namespace meshfuser
