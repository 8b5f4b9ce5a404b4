// The Python module. `forward` and `backward` are those of `Kernel`, which is documented in
// src/linstack/_backends/layer_plan.py, and `chain_forward` and `chain_backward` are documented in
// cpu_chain.py beside it, `draw_mask` and `drop` in masks.py, and `update` in updates.py. Each
// takes the index of an instruction set in front.
#include <Python.h>

#include "chain.h"
#include "isa.h"
#include "masks.h"
#include "module_key.h"
#include "passes.h"
#include "threads.h"
#include "updates.h"
#include "watch.h"

namespace linstack {
namespace {

const std::vector<const Kernels*> kUsable = usable_kernels();

const Kernels& kernels_for(PyObject* index, bool may_round) {
  const Kernels& kernels = *kUsable.at(to_index(index));
  return may_round ? for_bfloat16(kernels) : kernels;
}

class WithoutGil {
 public:
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

void call_forward(PyObject* const* args) {
  const Call call(args[1], args[2]);
  const Tensor y("the result", args[3]);
  const Kernels& kernels = kernels_for(args[0], call.may_round);
  const WithoutGil released;
  forward(kernels, call, y);
}

void call_backward(PyObject* const* args) {
  const Call call(args[1], args[2]);
  const Tensor y("the result", args[3]), dy("the output's gradient", args[4]);
  const Gradients into(args[5]);
  const Kernels& kernels = kernels_for(args[0], call.may_round);
  const WithoutGil released;
  backward(kernels, call, y, dy, into);
}

void call_chain_forward(PyObject* const* args) {
  const Tensor y = Tensor("the result", args[6]).grouped();
  ChainCall call(args[1], args[2], args[3], y);
  call.keep(args[4], Tensor("what is kept", args[5]));
  const Kernels& kernels = kernels_for(args[0], call.may_round);
  const WithoutGil released;
  forward(kernels, call, y);
}

void call_chain_backward(PyObject* const* args) {
  const Tensor dy = Tensor("the output's gradient", args[6]).grouped();
  const Tensor dx = Tensor("the gradient of x", args[7]).grouped();
  ChainCall call(args[1], args[2], args[3], dy);
  call.keep(args[4], Tensor("what is kept", args[5]));
  call.want(args[8]);
  const Kernels& kernels = kernels_for(args[0], call.may_round);
  const WithoutGil released;
  backward(kernels, call, dy, dx);
}

double to_rate(PyObject* number) {
  const double p = PyFloat_AsDouble(number);
  if (PyErr_Occurred()) throw PythonError{};
  expect_rate(p);
  return p;
}

TorchGenerator& generator_at(PyObject* address) {
  void* const found = PyLong_AsVoidPtr(address);
  if (PyErr_Occurred()) throw PythonError{};
  if (!found) throw std::runtime_error("its generator does not tell its address");
  return *static_cast<TorchGenerator*>(found);
}

// Takes the address of a generator, and the seed that it has just been given.
void check_generator(PyObject* const* args) {
  if (!generator_at(args[0]).is_fresh(to_index(args[1])))
    throw std::runtime_error("its generator lies in memory in another way");
}

void call_draw_mask(PyObject* const* args) {
  const Kernels& kernels = kernels_for(args[0], false);
  TorchGenerator& generator = generator_at(args[1]);
  const double p = to_rate(args[2]);
  const Index values = to_index(args[3]);
  std::uint8_t* bits = bits_of(args[4], values);
  const WithoutGil released;
  draw_mask(kernels, generator, p, values, bits);
}

void call_drop(PyObject* const* args) {
  const Kernels& kernels = kernels_for(args[0], false);
  const Tensor x("x", args[1]), y("the result", args[4]);
  const double p = to_rate(args[2]);
  const std::uint8_t* bits = bits_of(args[3], x.count());
  const WithoutGil released;
  drop(kernels, x, p, bits, y);
}

void call_update(PyObject* const* args) {
  const Kernels& kernels = kernels_for(args[0], false);
  const UpdateCall call(args[1], args[2], args[3], args[4]);
  const WithoutGil released;
  call.run(kernels);
}

// Takes the addresses of torch's two functions for threads, and its DLPack capsule.
void attach_torch(PyObject* const* args) {
  const ThreadPool pool{
      reinterpret_cast<decltype(ThreadPool::parallel_for)>(PyLong_AsVoidPtr(args[0])),
      reinterpret_cast<decltype(ThreadPool::thread_count)>(PyLong_AsVoidPtr(args[1]))};
  if (PyErr_Occurred()) throw PythonError{};
  auto* exchange =
      static_cast<const dlpack::Exchange*>(PyCapsule_GetPointer(args[2], dlpack::kCapsuleName));
  if (!exchange) throw PythonError{};
  while (exchange && exchange->major_version != 1) exchange = exchange->older;
  if (!exchange || !exchange->view) {
    PyErr_SetString(PyExc_ImportError, "torch does not describe its tensors in DLPack 1");
    throw PythonError{};
  }
  attach(pool);
  torch_tensors = exchange;
}

void expect_torch() {
  if (!torch_tensors) throw std::runtime_error("attach_torch() has not been called");
}

// No C++ exception may reach the interpreter.
template <auto Function, Py_ssize_t Arity>
PyObject* guarded(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != Arity)
    return PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", Arity, count);
  try {
    if constexpr (std::is_void_v<decltype(Function(args))>) {
      if (Function != attach_torch) expect_torch();
      Function(args);
      return none();
    } else {
      expect_torch();
      return Function(args);
    }
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, "linstack's kernel could not allocate its working memory");
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <auto Function, Py_ssize_t Arity>
PyMethodDef method(const char* name) {
  const auto untyped = reinterpret_cast<void (*)()>(guarded<Function, Arity>);
  return {name, reinterpret_cast<PyCFunction>(untyped), METH_FASTCALL, nullptr};
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyTuple_New(static_cast<Py_ssize_t>(kUsable.size()));
  for (std::size_t at = 0; names && at < kUsable.size(); ++at) {
    PyObject* name = PyUnicode_FromString(kUsable[at]->name);
    if (!name || PyTuple_SetItem(names, static_cast<Py_ssize_t>(at), name) != 0) Py_CLEAR(names);
  }
  return names;
}

PyObject* sparse_blocks(PyObject*, PyObject*) {
  const long long by_lists = blocks_by_lists, by_tables = blocks_by_tables;
  return Py_BuildValue("{sLsL}", "lists", by_lists, "tables", by_tables);
}

PyMethodDef methods[] = {
    method<attach_torch, 3>("attach_torch"),
    method<call_forward, 4>("forward"),
    method<call_backward, 6>("backward"),
    method<call_chain_forward, 7>("chain_forward"),
    method<call_chain_backward, 9>("chain_backward"),
    method<check_generator, 2>("check_generator"),
    method<call_draw_mask, 5>("draw_mask"),
    method<call_drop, 5>("drop"),
    method<call_update, 5>("update"),
    method<module_key, 4>("module_key"),
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"sparse_blocks", sparse_blocks, METH_NOARGS, nullptr},
    {"still_holds", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(still_holds)),
     METH_FASTCALL, nullptr},
    {}};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace linstack

#pragma GCC visibility push(default)
PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&linstack::definition); }
#pragma GCC visibility pop
