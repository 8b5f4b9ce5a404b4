// The Python module: turns tensors into jobs. src/linstack/_native.pyi documents each function.
#include <Python.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <numeric>

#include "isa.h"
#include "schedule.h"
#include "tensor.h"
#include "threads.h"

namespace linstack {
namespace {

const std::vector<const Kernels*> kUsable = usable_kernels();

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

// The arguments that both primitives start with: the instruction set, the groups, and x.
class Call {
 public:
  const Kernels* kernels;
  Grouping grouping{};
  const Tensor x;

  explicit Call(PyObject* const* args) : x("x", args[2]) {
    const Index isa = to_index(args[0]);
    if (isa < 0 || isa >= static_cast<Index>(kUsable.size()))
      throw std::runtime_error("no instruction set has the number " + std::to_string(isa));
    kernels = kUsable[isa];

    const Index groups = to_index(PyTuple_GetItem(args[1], 0));
    const Index run = to_index(PyTuple_GetItem(args[1], 1));
    PyObject* index = PyTuple_GetItem(args[1], 2);
    if (!index) throw PythonError{};
    if (groups < 1) throw std::runtime_error("expected groups, got " + std::to_string(groups));
    const Index rows = x.sizes[0];
    grouping = x.rank == 3 ? Grouping{groups, rows, rows * groups, nullptr, nullptr}
                           : Grouping{groups, run, rows, nullptr, nullptr};
    if (index != Py_None) {
      sort_rows(Tensor("index", index, torch_names.int64));
    } else if (grouping.total > 2 * groups * grouping.run) {
      x.fail("have at most " + std::to_string(2 * groups * run) + " rows, got " + std::to_string(rows));
    }
  }

  // A tensor with the rows of x.
  Rows rows_of(const Tensor& tensor, Index columns) const {
    if (!tensor) return {};
    float* data = static_cast<float*>(tensor.data);
    const Index* strides = tensor.strides;
    if (x.rank != 3) {
      tensor.expect_shape({x.sizes[0], columns});
      return {data, grouping.run * strides[0], strides[0], columns > 1 ? strides[1] : 1};
    }
    const bool shared = tensor.sizes[1] == 1;
    tensor.expect_shape({x.sizes[0], shared ? 1 : grouping.groups, columns});
    return {data, shared ? 0 : strides[1], strides[0], columns > 1 ? strides[2] : 1};
  }

  // The weight's last two sizes are returned in `outputs` and `inputs`.
  Weights weights_of(const Tensor& weight, Index& outputs, Index& inputs) const {
    const int last = std::max(weight.rank, 2) - 1;
    outputs = weight.sizes[last - 1];
    inputs = weight.sizes[last];
    const bool shared = weight.rank != 3;
    shared ? weight.expect_shape({outputs, inputs})
           : weight.expect_shape({grouping.groups, outputs, inputs});
    return {static_cast<float*>(weight.data), shared ? 0 : weight.strides[0],
            weight.strides[last - 1], weight.strides[last], shared};
  }

 private:
  // A stable counting sort of the rows by their group.
  void sort_rows(const Tensor& index) {
    const Index rows = x.sizes[0], groups = grouping.groups;
    x.expect_shape({rows, x.sizes[1]});
    index.expect_shape({rows});
    const auto* values = static_cast<const Index*>(index.data);
    starts_.assign(groups + 2, 0);
    for (Index row = 0; row < rows; ++row) {
      const Index group = values[row * index.strides[0]];
      if (group < 0 || group >= groups)
        index.fail("lie below " + std::to_string(groups) + ", got " + std::to_string(group));
      ++starts_[group + 2];
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    order_.resize(rows);
    for (Index row = 0; row < rows; ++row) order_[starts_[values[row * index.strides[0]] + 1]++] = row;
    grouping.order = order_.data();
    grouping.starts = starts_.data();
  }

  std::vector<Index> order_, starts_;
};

template <class Job>
void run_without_gil(const Kernels& kernels, const Job& job) {
  const std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)> released(
      PyEval_SaveThread(), PyEval_RestoreThread);
  run(kernels, job);
}

void product(PyObject* const* args) {
  const Call call(args);
  const Tensor weight("weight", args[3]), input_scale("the input scale", args[5]),
      output_scale("the output scale", args[6]), bias("bias", args[7]), y("the result", args[8]),
      against("the folding factor", args[9]), folded("the folded result", args[10]);
  Product job{};
  job.grouping = call.grouping;
  job.weights = call.weights_of(weight, job.outputs, job.inputs);
  if (args[4] == Py_True) {
    std::swap(job.outputs, job.inputs);
    std::swap(job.weights.output_stride, job.weights.input_stride);
  }
  const Index groups = job.grouping.groups;
  job.x = call.rows_of(call.x, job.inputs);
  job.y = call.rows_of(y, job.outputs);
  job.against = call.rows_of(against, job.outputs);
  job.input_scale = input_scale.dense({groups, job.inputs});
  job.output_scale = output_scale.dense({groups, job.outputs});
  job.bias = bias.dense({groups, job.outputs});
  job.folded = folded.dense({groups, job.outputs});
  job.summed = y.rank == 3 && y.sizes[1] < groups;
  if (!call.x || !(y || folded) || !folded != !against || (folded && job.inputs == 0) ||
      (job.summed && bias))
    throw std::runtime_error("product() got a combination of operands that it does not compute");
  if (y.count() > 0 && job.y.column_stride != 1) y.fail("have contiguous rows");
  ask_for_huge_pages(y);
  run_without_gil(*call.kernels, job);
}

void outer_product(PyObject* const* args) {
  const Call call(args);
  const Tensor dy("the output's gradient", args[3]), weight("weight", args[4]), r("r", args[5]),
      s("s", args[6]), weight_grad("the gradient of weight", args[7]),
      r_grad("the gradient of r", args[8]), s_grad("the gradient of s", args[9]),
      bias_grad("the gradient of bias", args[10]);
  OuterProduct<float> job{};
  job.grouping = call.grouping;
  job.weights = call.weights_of(weight, job.outputs, job.inputs);
  const Index groups = job.grouping.groups;
  job.x = call.rows_of(call.x, job.inputs);
  job.dy = call.rows_of(dy, job.outputs);
  job.r = r.dense({groups, job.inputs});
  job.s = s.dense({groups, job.outputs});
  job.weight_grad = job.weights.shared ? weight_grad.dense({job.outputs, job.inputs})
                                       : weight_grad.dense({groups, job.outputs, job.inputs});
  job.r_grad = r_grad.dense({groups, job.inputs});
  job.s_grad = s_grad.dense({groups, job.outputs});
  job.bias_grad = bias_grad.dense({groups, job.outputs});
  if (!call.x || !dy || !r != !s || (r && !job.weights.shared) || (!r && (r_grad || s_grad)))
    throw std::runtime_error("outer_product() got a combination of operands that it does not compute");
  ask_for_huge_pages(weight_grad);
  run_without_gil(*call.kernels, job);
}

void attach_torch(PyObject* const* args) {
  const auto name = [](const char* text) { return owned(PyUnicode_InternFromString(text)).release(); };
  const ThreadPool pool{
      reinterpret_cast<decltype(ThreadPool::parallel_for)>(PyLong_AsVoidPtr(args[0])),
      reinterpret_cast<decltype(ThreadPool::thread_count)>(PyLong_AsVoidPtr(args[1]))};
  if (PyErr_Occurred()) throw PythonError{};
  attach(pool);
  Py_INCREF(args[2]);
  Py_INCREF(args[3]);
  torch_names = {name("dtype"),    name("is_cpu"), name("shape"), name("stride"),
                 name("data_ptr"), args[2],        args[3]};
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
    Py_RETURN_NONE;
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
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

PyMethodDef methods[] = {method<attach_torch, 4>("attach_torch"),
                         method<product, 11>("product"),
                         method<outer_product, 11>("outer_product"),
                         {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
                         {}};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace linstack

#pragma GCC visibility push(default)
PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&linstack::definition); }
#pragma GCC visibility pop
