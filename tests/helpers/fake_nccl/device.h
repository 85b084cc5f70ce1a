// What a CUDA device does with NCCL's kernels: they run behind the host, in order, and only an abort ends a stuck one.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <Python.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>

using Tensors = std::vector<at::Tensor>;

// Runs a wait as a CUDA call does: other threads go on meanwhile, and Python's signal handlers do not.
inline void without_gil(const std::function<void()>& wait) {
  PyThreadState* state = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  wait();
  if (state) {
    PyEval_RestoreThread(state);
  }
}

// Its holder may need the GIL, to copy or free a tensor.
struct Lock : std::unique_lock<std::mutex> {
  explicit Lock(std::mutex& mutex) : std::unique_lock<std::mutex>(mutex, std::try_to_lock) {
    if (!owns_lock()) {
      without_gil([this] { lock(); });
    }
  }
};

struct Kernel {
  const void* owner = nullptr;  // its backend
  Tensors reads;
  Tensors writes;
  std::vector<std::shared_ptr<Kernel>> after;
  bool is_in_stream = false;  // the script's stream has been told to wait for it
  bool has_started = false;
  bool has_ended = false;

  bool touches(const at::Tensor& tensor) const {
    auto is_alias = [&](const at::Tensor& own) { return own.is_alias_of(tensor); };
    return std::any_of(reads.begin(), reads.end(), is_alias) || std::any_of(writes.begin(), writes.end(), is_alias);
  }
};
using Kernels = std::vector<std::shared_ptr<Kernel>>;

inline bool have_ended(const Kernels& kernels) {
  return std::all_of(kernels.begin(), kernels.end(), [](const auto& kernel) { return kernel->has_ended; });
}

// The operators that the device runs itself are not the host's, and must not wait.
inline thread_local int device_depth = 0;
struct OnDevice {
  OnDevice() { ++device_depth; }
  ~OnDevice() { --device_depth; }
  c10::InferenceMode any_tensor_may_be_written;
};

// It is never destroyed, since threads may wait on it while the process exits.
struct Device {
  std::mutex mutex;  // for everything in the test backend
  std::condition_variable changed;
  std::list<std::shared_ptr<Kernel>> queue;  // those that have not ended
  std::atomic<bool> is_busy{false};

  void wait_until(const std::function<bool()>& condition) {
    without_gil([&] {
      Lock lock(mutex);
      changed.wait(lock, condition);
    });
  }

  Kernels select(const std::function<bool(const Kernel&)>& is_wanted) {
    Kernels kernels;
    if (is_busy) {
      Lock lock(mutex);
      std::copy_if(queue.begin(), queue.end(), std::back_inserter(kernels), [&](auto& k) { return is_wanted(*k); });
    }
    return kernels;
  }

  void wait_for(const Kernels& kernels) {
    if (!kernels.empty()) {
      wait_until([&] { return have_ended(kernels); });
    }
  }

  // These two need the lock.

  void launch(const std::shared_ptr<Kernel>& kernel) {
    std::copy_if(queue.begin(), queue.end(), std::back_inserter(kernel->after), [](auto& k) { return k->is_in_stream; });
    queue.push_back(kernel);
    is_busy = true;
  }

  void end(const std::shared_ptr<Kernel>& kernel) {
    kernel->has_ended = true;
    kernel->after.clear();
    queue.remove(kernel);
    is_busy = !queue.empty();
    changed.notify_all();
  }
};

inline Device& device() {
  static auto* only = new Device();
  return *only;
}

inline bool needs_data(const at::RecordFunction& call) {
  auto name = call.operator_name();
  if (!name || name->name.rfind("aten::", 0) != 0) {
    return false;
  }
  const auto& returns = c10::Dispatcher::singleton().findSchema(*name)->schema().returns();
  bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  return !is_view;
}

// A CPU cannot queue an operator behind a kernel. So the host waits at it, as it does when CUDA's queue is full.
inline std::unique_ptr<at::ObserverContext> wait_for_inputs(const at::RecordFunction& call) {
  if (device_depth || !device().is_busy || !needs_data(call)) {
    return nullptr;
  }
  Tensors inputs;
  for (const auto& value : call.inputs()) {
    if (value.isTensor()) {
      inputs.push_back(value.toTensor());
    } else if (value.isTensorList()) {
      auto list = value.toTensorVector();
      inputs.insert(inputs.end(), list.begin(), list.end());
    }
  }
  auto lacks_storage = [](const at::Tensor& tensor) { return !tensor.defined() || !tensor.has_storage(); };
  inputs.erase(std::remove_if(inputs.begin(), inputs.end(), lacks_storage), inputs.end());
  device().wait_for(device().select([&](const Kernel& kernel) {
    return std::any_of(inputs.begin(), inputs.end(), [&](const at::Tensor& input) { return kernel.touches(input); });
  }));
  return nullptr;
}

inline void watch_operators() {
  at::addGlobalCallback(at::RecordFunctionCallback(wait_for_inputs).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  pthread_atfork(nullptr, nullptr, [] { device().is_busy = false; });  // a loader's worker has no device
}
