// The Python module: turns tensors into jobs. src/linstack/_backends/kernel.py documents them.
#include <Python.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "call.h"
#include "isa.h"
#include "schedule.h"
#include "tensor.h"
#include "threads.h"

namespace linstack {
namespace {

const std::vector<const Kernels*> kUsable = usable_kernels();
const Kernels* chosen_kernels = nullptr;

// Page faults can take a third of the time that it takes to fill a large fresh tensor.
void ask_for_huge_pages([[maybe_unused]] const Tensor& result) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(result.data);
  const std::uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t last = (start + result.count() * sizeof(float)) / kHugePage * kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

template <class Job>
void run_without_gil(const Job& job) {
  const Kernels& kernels = *chosen_kernels;
  const std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)> released(
      PyEval_SaveThread(), PyEval_RestoreThread);
  run(kernels, job);
}

void expect_sense(bool makes_sense) {
  if (!makes_sense) throw std::runtime_error("the kernel does not compute this set of operands");
}

void product(PyObject* const* args) {
  Call call(args);
  const Tensor weight("weight", args[2]), input_scale("the input scale", args[4]),
      output_scale("the output scale", args[5]), bias("bias", args[6]), y("the result", args[7]),
      against("the folding factor", args[8]), folded("the folded result", args[9]);
  Product job{};
  job.grouping = call.grouping;
  job.weights = call.weights_of(weight, job.outputs, job.inputs);
  if (args[3] == Py_True) {
    std::swap(job.outputs, job.inputs);
    std::swap(job.weights.output_stride, job.weights.input_stride);
  }
  const Index groups = job.grouping.groups;
  job.x = call.rows_of(call.x, job.inputs);
  job.y = call.rows_of(y, job.outputs);
  job.against = call.rows_of(against, job.outputs);
  job.input_scale = call.vectors_of(input_scale, job.inputs);
  job.output_scale = call.vectors_of(output_scale, job.outputs);
  job.bias = call.vectors_of(bias, job.outputs);
  job.folded = folded.dense({groups, job.outputs});
  job.summed = y.rank == 3 && y.sizes[1] < groups;
  expect_sense((y || folded) && !folded == !against && !(folded && job.inputs == 0) &&
               !(job.summed && bias));
  if (y.count() > 0 && job.y.column_stride != 1) y.fail("have contiguous rows");
  ask_for_huge_pages(y);
  run_without_gil(job);
}

void outer_product(PyObject* const* args) {
  Call call(args);
  const Tensor dy("the output's gradient", args[2]), weight("weight", args[3]), r("r", args[4]),
      s("s", args[5]), weight_grad("the gradient of weight", args[6]),
      r_grad("the gradient of r", args[7]), s_grad("the gradient of s", args[8]),
      bias_grad("the gradient of bias", args[9]);
  OuterProduct job{};
  job.grouping = call.grouping;
  job.weights = call.weights_of(weight, job.outputs, job.inputs);
  const Index groups = job.grouping.groups;
  job.x = call.rows_of(call.x, job.inputs);
  job.dy = call.rows_of(dy, job.outputs);
  job.r = call.vectors_of(r, job.inputs);
  job.s = call.vectors_of(s, job.outputs);
  job.weight_grad = call.weight_grad_of(weight_grad, job.weights, job.outputs, job.inputs);
  job.r_grad = r_grad.dense({groups, job.inputs});
  job.s_grad = s_grad.dense({groups, job.outputs});
  job.bias_grad = bias_grad.dense({groups, job.outputs});
  expect_sense(dy && !r == !s && (r ? job.weights.shared : !r_grad && !s_grad));
  ask_for_huge_pages(weight_grad);
  run_without_gil(job);
}

// The arguments that a reduction and its backward pass have in common.
Reduction reduction_of(Call& call, PyObject* const* args) {
  const Tensor weight("weight", args[2]), bias("bias", args[3]), y("the result", args[5]);
  Reduction job{};
  job.grouping = call.grouping;
  job.weights = call.weights_of(weight, job.outputs, job.inputs);
  job.x = call.rows_of(call.x, job.inputs);
  job.bias = call.vectors_of(bias, job.outputs);
  job.logsumexp = args[4] == Py_True;
  const Index rows = job.grouping.total, results = y.sizes[0];
  job.y = y.dense({results, job.outputs});
  expect_sense(y.count() > 0 && call.x.count() > 0 && rows % results == 0 &&
               (call.x.rank == 3 ? results == call.x.sizes[0] : job.grouping.starts != nullptr));
  job.terms = rows / results;
  return job;
}

void reduce(PyObject* const* args) {
  Call call(args);
  run_without_gil(reduction_of(call, args));
}

void reduce_backward(PyObject* const* args) {
  Call call(args);
  Reduction job = reduction_of(call, args);
  const Tensor dy("the output's gradient", args[6]), x_grad("the gradient of x", args[7]),
      weight_grad("the gradient of weight", args[8]), bias_grad("the gradient of bias", args[9]);
  const Index rows = job.grouping.total, groups = job.grouping.groups;
  dy.expect_shape({rows / job.terms, job.outputs});
  job.dy = {static_cast<float*>(dy.data), 0, dy.strides[0], dy.strides[1]};
  job.x_grad = call.x.rank == 3 ? x_grad.dense({rows / groups, groups, job.inputs})
                                : x_grad.dense({rows, job.inputs});
  job.weight_grad = call.weight_grad_of(weight_grad, job.weights, job.outputs, job.inputs);
  job.bias_grad = bias_grad.dense({groups, job.outputs});
  ask_for_huge_pages(weight_grad);
  run_without_gil(job);
}

void attach_torch(PyObject* const* args) {
  const auto name = [](const char* text) {
    return owned(PyUnicode_InternFromString(text)).release();
  };
  const ThreadPool pool{
      reinterpret_cast<decltype(ThreadPool::parallel_for)>(PyLong_AsVoidPtr(args[0])),
      reinterpret_cast<decltype(ThreadPool::thread_count)>(PyLong_AsVoidPtr(args[1]))};
  if (PyErr_Occurred()) throw PythonError{};
  chosen_kernels = kUsable.at(to_index(args[4]));
  attach(pool);
  Py_INCREF(args[2]);
  Py_INCREF(args[3]);
  torch_names = {name("dtype"),    name("is_cpu"),         name("shape"), name("stride"),
                 name("data_ptr"), name("storage_offset"), args[2],       args[3]};
}

// No C++ exception may reach the interpreter.
template <void (*Function)(PyObject* const*), Py_ssize_t Arity>
PyObject* guarded(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != Arity)
    return PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", Arity, count);
  try {
    if (Function != attach_torch && !torch_names.dtype)
      throw std::runtime_error("attach_torch() has not been called");
    Function(args);
    // The headers of Python 3.12 define Py_RETURN_NONE without the reference that 3.11 needs.
    Py_IncRef(Py_None);
    return Py_None;
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, "linstack's kernel could not allocate its working memory");
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <void (*Function)(PyObject* const*), Py_ssize_t Arity>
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

PyMethodDef methods[] = {method<attach_torch, 5>("attach_torch"),
                         method<product, 10>("product"),
                         method<outer_product, 10>("outer_product"),
                         method<reduce, 6>("reduce"),
                         method<reduce_backward, 10>("reduce_backward"),
                         {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
                         {}};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace linstack

#pragma GCC visibility push(default)
PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&linstack::definition); }
#pragma GCC visibility pop
