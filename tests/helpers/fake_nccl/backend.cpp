// A c10d backend for CPU tensors that acts as torch's two NCCL backends do. gloo carries its data. See __init__.py.

#include <pybind11/chrono.h>
#include <sys/stat.h>
#include <torch/csrc/utils/pybind.h>

#include <csignal>
#include <deque>
#include <fstream>
#include <map>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "device.h"

namespace {

using namespace c10d;
using namespace std::chrono_literals;
using WorkPtr = c10::intrusive_ptr<Work>;
using StorePtr = c10::intrusive_ptr<Store>;

constexpr int kGarbage = 0x4b;  // as a float it is finite, so no check for NaN sees it

struct Settings {
  std::atomic<bool> is_nccl2{false};
  std::atomic<bool> notes_errors{true};  // else a dead peer shows in nothing, as over NVLink
  std::atomic<bool> abort_hangs{false};
  std::atomic<bool> dies_in_next_init{false};
  std::string abort_marks;  // if set, a folder through which a peer's abort ends this rank's kernels too
};
Settings settings;

// One call. `start` hands copies of its tensors to gloo.
struct Operation {
  Tensors reads;
  Tensors writes;
  std::function<WorkPtr(Backend&, Tensors& reads, Tensors& writes)> start;
};
using Operations = std::vector<Operation>;

struct Communicator {
  std::string id;
  c10::intrusive_ptr<Backend> gloo;
  std::deque<std::pair<std::shared_ptr<Kernel>, Operations>> queue;
  bool is_aborted = false;
  bool has_failed = false;
  int graphs = 0;  // that have captured one of its calls
};
using CommunicatorPtr = std::shared_ptr<Communicator>;

struct Launch {
  const void* owner;
  CommunicatorPtr communicator;
  Operations operations;
};

struct Graph {
  std::vector<Launch> launches;

  void reset() {
    Lock lock(device().mutex);
    for (auto& launch : launches) {
      --launch.communicator->graphs;
    }
    launches.clear();
    device().changed.notify_all();
  }
  ~Graph() { reset(); }
};

thread_local Graph* capturing = nullptr;
// ncclGroupStart() nests, on each thread by itself. Nothing is launched before the outermost ncclGroupEnd().
thread_local int group_depth = 0;
thread_local std::vector<std::function<void()>> held_back;

void hang() {
  device().wait_until([] { return false; });
}

// Through its Python class, since torch ships no headers of gloo.
c10::intrusive_ptr<Backend> make_gloo(StorePtr store, int rank, int size) {
  pybind11::gil_scoped_acquire gil;
  auto made = pybind11::module::import("torch._C._distributed_c10d").attr("ProcessGroupGloo")(store, rank, size, 24h);
  return c10::intrusive_ptr<Backend>::reclaim_copy(made.cast<Backend*>());
}

// Under the lock. An aborted kernel has done a part of its work.
void end_with_garbage(const std::shared_ptr<Kernel>& kernel) {
  OnDevice guard;
  for (auto& tensor : kernel->writes) {
    std::memset(tensor.data_ptr(), kGarbage, tensor.nbytes() - tensor.numel() / 2 * tensor.itemsize());
  }
  device().end(kernel);
}

Tensors copies_of(const Tensors& tensors) {
  Tensors copies;
  for (const auto& tensor : tensors) {
    copies.push_back(tensor.clone());
  }
  return copies;
}

std::string mark_of(const Communicator& communicator) {
  return settings.abort_marks + "/aborted_" + communicator.id;
}

bool peer_has_aborted(const Communicator& communicator) {
  struct stat ignored;
  return !settings.abort_marks.empty() && stat(mark_of(communicator).c_str(), &ignored) == 0;
}

// Returns the results, or nothing if a connection has broken.
std::optional<Tensors> carry(Backend& gloo, Operations& copies) {
  Tensors results;
  try {
    std::vector<WorkPtr> works;
    for (auto& operation : copies) {
      works.push_back(operation.start(gloo, operation.reads, operation.writes));
      results.insert(results.end(), operation.writes.begin(), operation.writes.end());
    }
    for (auto& work : works) {
      work->wait();
    }
  } catch (const std::exception&) {
    return std::nullopt;
  }
  return results;
}

void run_kernels(CommunicatorPtr communicator) {
  ++device_depth;
  auto& queue = communicator->queue;
  auto gloo = std::move(communicator->gloo);
  Lock lock(device().mutex);
  while (true) {
    device().changed.wait(lock, [&] {
      return queue.empty() ? communicator->is_aborted : queue.front().first->has_ended || have_ended(queue.front().first->after);
    });
    if (queue.empty()) {
      break;
    }
    auto [kernel, operations] = std::move(queue.front());
    queue.pop_front();
    std::optional<Tensors> results;
    if (!communicator->is_aborted && !communicator->has_failed) {
      kernel->has_started = true;
      for (auto& operation : operations) {
        at::NoGradGuard no_grad;
        operation.reads = copies_of(operation.reads);
        operation.writes = copies_of(operation.writes);
      }
      lock.unlock();
      results = carry(*gloo, operations);
      lock.lock();
    }
    if (results && !kernel->has_ended) {
      OnDevice guard;
      for (size_t index = 0; index < results->size(); ++index) {
        kernel->writes[index].variable_data().copy_((*results)[index]);
      }
      device().end(kernel);
    }
    communicator->has_failed |= !results;
    while (!kernel->has_ended && !communicator->is_aborted && !peer_has_aborted(*communicator)) {
      device().changed.wait_for(lock, 2ms);
    }
    if (!kernel->has_ended) {
      end_with_garbage(kernel);
    }
    lock.unlock();
    kernel.reset();  // freeing a tensor may need the GIL
    operations.clear();
    lock.lock();
  }
  lock.unlock();
}

std::shared_ptr<Kernel> enqueue(const Launch& launch) {
  auto kernel = std::make_shared<Kernel>();
  kernel->owner = launch.owner;
  for (const auto& operation : launch.operations) {
    kernel->reads.insert(kernel->reads.end(), operation.reads.begin(), operation.reads.end());
    kernel->writes.insert(kernel->writes.end(), operation.writes.begin(), operation.writes.end());
  }
  Lock lock(device().mutex);
  device().launch(kernel);
  if (launch.communicator->is_aborted) {
    end_with_garbage(kernel);
  } else if (group_depth) {
    held_back.push_back([=] { launch.communicator->queue.emplace_back(kernel, launch.operations); });
  } else {
    launch.communicator->queue.emplace_back(kernel, launch.operations);
    device().changed.notify_all();
  }
  return kernel;
}

void group_end() {
  if (group_depth > 0 && --group_depth == 0) {
    Lock lock(device().mutex);
    for (auto& launch : held_back) {
      launch();
    }
    held_back.clear();
    device().changed.notify_all();
  }
}

class FakeWork : public Work {
 public:
  FakeWork(std::shared_ptr<Kernel> kernel, CommunicatorPtr communicator, Tensors results)
      : kernel_(std::move(kernel)), communicator_(std::move(communicator)), results_(std::move(results)) {}

  bool isCompleted() override {
    Lock lock(device().mutex);
    return kernel_->has_ended;
  }

  bool wait(std::chrono::milliseconds) override {
    join_stream();
    if (blocks_host) {
      device().wait_for({kernel_});
    }
    Lock lock(device().mutex);
    bool raises = settings.is_nccl2 && !kernel_->has_ended && has_error();
    TORCH_CHECK_WITH(DistBackendError, !raises, "NCCL operation failed");
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    join_stream();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
    future->markCompleted(results_);
    return future;
  }

  Tensors result() override { return results_; }

  void join_stream() {
    Lock lock(device().mutex);
    kernel_->is_in_stream = true;
  }

  bool blocks_host = false;

 private:
  bool has_error() const { return communicator_->is_aborted || (communicator_->has_failed && settings.notes_errors); }

  std::shared_ptr<Kernel> kernel_;
  CommunicatorPtr communicator_;
  Tensors results_;
};

class FakeNCCL : public Backend {
 public:
  FakeNCCL(StorePtr store, int rank, int size) : Backend(rank, size), store_(std::move(store)) {
    if (settings.is_nccl2) {
      communicator_for(kWholeGroup);
    }
  }

  ~FakeNCCL() override {
    if (!is_closed_ && Py_IsInitialized()) {
      std::cerr << "WARNING: destroy_process_group() was not called before program exit" << std::endl;
      abort();
    }
  }

  const std::string getBackendName() const override { return settings.is_nccl2 ? "nccl2" : "nccl"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  bool supportsCoalescing() const override { return true; }

  ErrorType getError() override {
    Lock lock(device().mutex);
    for (auto& [_, communicator] : communicators_) {
      if ((communicator->has_failed && settings.notes_errors) || (communicator->is_aborted && settings.is_nccl2)) {
        return ErrorType::COMM_ERROR;
      }
    }
    return ErrorType::SUCCESS;
  }

  void abort() override {
    if (settings.abort_hangs) {
      hang();
    }
    auto aborted = close();
    // Freeing a communicator's memory waits for the whole device, and freeing the communicator for its graphs.
    if (!aborted.empty()) {
      device().wait_for(device().select([](const Kernel&) { return true; }));
    }
    device().wait_until([&] { return std::none_of(aborted.begin(), aborted.end(), [](auto& c) { return c->graphs; }); });
  }

  void shutdown() override {
    device().wait_for(device().select([&](const Kernel& kernel) { return kernel.owner == this; }));
    close();
  }

  void startCoalescing() override {
    ++group_depth;
    batch_.emplace();
  }

  WorkPtr endCoalescing() override {
    auto operations = std::move(*batch_);
    batch_.reset();
    group_end();
    return launch(kWholeGroup, std::move(operations), true);
  }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    int to = peer_in_communicator(peer);
    return point_to_point(peer, {tensors, {}, [to](Backend& gloo, Tensors& in, Tensors&) { return gloo.send(in, to, 0); }});
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    int from = peer_in_communicator(peer);
    return point_to_point(peer, {{}, tensors, [from](Backend& gloo, Tensors&, Tensors& out) { return gloo.recv(out, from, 0); }});
  }

#define START [=](Backend & gloo, Tensors & in, Tensors & out)

  WorkPtr broadcast(Tensors& tensors, const BroadcastOptions& o) override {
    if (rank_ == o.rootRank) {
      return collective({tensors, {}, START { return gloo.broadcast(in, o); }}, o.asyncOp, tensors);
    }
    return collective({{}, tensors, START { return gloo.broadcast(out, o); }}, o.asyncOp);
  }

  WorkPtr allreduce(Tensors& tensors, const AllreduceOptions& o) override {
    return collective({{}, tensors, START { return gloo.allreduce(out, o); }}, o.asyncOp);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const AllreduceCoalescedOptions& o) override {
    return collective({{}, tensors, START { return gloo.allreduce_coalesced(out, o); }}, o.asyncOp);
  }

  WorkPtr reduce(Tensors& tensors, const ReduceOptions& o) override {
    return collective({{}, tensors, START { return gloo.reduce(out, o); }}, o.asyncOp);
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs, const AllgatherOptions& o) override {
    auto start = START {
      std::vector<Tensors> lists{out};
      return gloo.allgather(lists, in, o);
    };
    return collective({inputs, outputs[0], start}, o.asyncOp);
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const AllgatherOptions& o) override {
    return collective({{input}, {output}, START { return gloo._allgather_base(out[0], in[0], o); }}, o.asyncOp);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const AllgatherOptions& o) override {
    return collective({inputs, outputs, START { return gloo.allgather_into_tensor_coalesced(out, in, o); }}, o.asyncOp);
  }

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs, const GatherOptions& o) override {
    auto start = START {
      std::vector<Tensors> lists(out.empty() ? 0 : 1, out);
      return gloo.gather(lists, in, o);
    };
    return collective({inputs, outputs.empty() ? Tensors() : outputs[0], start}, o.asyncOp);
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs, const ScatterOptions& o) override {
    auto start = START {
      std::vector<Tensors> lists(in.empty() ? 0 : 1, in);
      return gloo.scatter(out, lists, o);
    };
    return collective({inputs.empty() ? Tensors() : inputs[0], outputs, start}, o.asyncOp);
  }

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs, const ReduceScatterOptions& o) override {
    auto start = START {
      std::vector<Tensors> lists{in};
      return gloo.reduce_scatter(out, lists, o);
    };
    return collective({inputs[0], outputs, start}, o.asyncOp);
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const ReduceScatterOptions& o) override {
    return collective({{input}, {output}, START { return gloo._reduce_scatter_base(out[0], in[0], o); }}, o.asyncOp);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs, const ReduceScatterOptions& o) override {
    return collective({inputs, outputs, START { return gloo.reduce_scatter_tensor_coalesced(out, in, o); }}, o.asyncOp);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_sizes,
                        std::vector<int64_t>& input_sizes, const AllToAllOptions& o) override {
    auto start = START mutable { return gloo.alltoall_base(out[0], in[0], output_sizes, input_sizes, o); };
    return collective({{input}, {output}, start}, o.asyncOp);
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const AllToAllOptions& o) override {
    return collective({inputs, outputs, START { return gloo.alltoall(out, in, o); }}, o.asyncOp);
  }

  WorkPtr barrier(const BarrierOptions&) override {
    Tensors one{at::zeros({1}, at::kFloat)};
    auto work = allreduce(one, AllreduceOptions());
    static_cast<FakeWork&>(*work).blocks_host = true;
    return work;
  }

 private:
  static constexpr int kWholeGroup = -1;

  bool uses_pair() const { return !batch_ && !settings.is_nccl2; }
  int peer_in_communicator(int peer) const { return uses_pair() ? peer > rank_ : peer; }

  WorkPtr collective(Operation operation, bool is_async, Tensors results = {}) {
    ++collectives_;
    return launch(kWholeGroup, {std::move(operation)}, is_async, std::move(results));
  }

  WorkPtr point_to_point(int peer, Operation operation) {
    if (!batch_) {
      return launch(uses_pair() ? peer : kWholeGroup, {std::move(operation)}, true);
    }
    check_usable(*communicator_for(kWholeGroup));
    batch_->push_back(std::move(operation));
    return nullptr;
  }

  WorkPtr launch(int peer, Operations operations, bool is_async, Tensors results = {}) {
    for (auto& operation : operations) {
      std::for_each(operation.reads.begin(), operation.reads.end(), check_tensor);
      std::for_each(operation.writes.begin(), operation.writes.end(), check_tensor);
      results.insert(results.end(), operation.writes.begin(), operation.writes.end());
    }
    Launch launch{this, communicator_for(peer), std::move(operations)};
    check_usable(*launch.communicator);
    std::shared_ptr<Kernel> kernel;
    if (capturing) {
      Lock lock(device().mutex);
      ++launch.communicator->graphs;
      capturing->launches.push_back(launch);
      kernel = std::make_shared<Kernel>();
      kernel->has_ended = true;
    } else {
      kernel = enqueue(launch);
    }
    auto work = c10::make_intrusive<FakeWork>(kernel, launch.communicator, std::move(results));
    if (!is_async) {
      work->join_stream();
    }
    return work;
  }

  static void check_tensor(const at::Tensor& tensor) {
    TORCH_CHECK_VALUE(!tensor.is_sparse(), "Tensors must be CUDA and dense");
    TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
    TORCH_CHECK_TYPE(tensor.scalar_type() != at::kShort, "Input tensor data type is not supported for NCCL process group");
  }

  void check_usable(const Communicator& communicator) const {
    Lock lock(device().mutex);
    if (!settings.is_nccl2) {
      TORCH_CHECK_WITH(DistBackendError, !communicator.is_aborted, "NCCL communicator was aborted on rank ", rank_, ". ");
      return;
    }
    TORCH_CHECK(!communicator.is_aborted, "NCCL communicator was aborted after a previous error");
    TORCH_CHECK(!(communicator.has_failed && settings.notes_errors),
                "NCCL Async Error: remote process exited or there was a network error \nNCCL Last Error: ");
  }

  CommunicatorPtr communicator_for(int peer) {
    {
      Lock lock(device().mutex);
      if (auto found = communicators_.find(peer); found != communicators_.end()) {
        return found->second;
      }
    }
    auto communicator = connect(peer);
    std::thread(run_kernels, communicator).detach();
    Lock lock(device().mutex);
    return communicators_[peer] = communicator;  // until now, an abort finds nothing
  }

  CommunicatorPtr connect(int peer) {
    bool is_pair = peer != kWholeGroup;
    auto key = is_pair ? c10::str(std::min(rank_, peer), ":", std::max(rank_, peer)) : "0";
    int rank = is_pair ? rank_ > peer : rank_;
    auto communicator = std::make_shared<Communicator>();
    communicator->id = share_id(key, rank);
    if (settings.dies_in_next_init) {
      raise(SIGKILL);
    }
    try {
      communicator->gloo = make_gloo(c10::make_intrusive<PrefixStore>(key, store_), rank, is_pair ? 2 : size_);
    } catch (const std::exception&) {
      hang();  // ncclCommInitRank() uses sockets of its own, and waits for a rank that never comes
    }
    return communicator;
  }

  std::string share_id(const std::string& key, int rank) {
    try {
      if (rank == 0) {
        store_->set(key, c10::str(getpid(), "_", std::chrono::steady_clock::now().time_since_epoch().count()));
      }
      return store_->get_to_str(key);
    } catch (const std::exception& error) {
      C10_THROW_ERROR(DistBackendError, c10::str("[", rank_, "] is setting up NCCL communicator and retrieving ",
                      "ncclUniqueId from [0] via c10d key-value store by key '", key, "', but got error: ", error.what()));
    }
  }

  // Returns the communicators that were open. A kernel that is queued behind another group's has to wait for that.
  std::vector<CommunicatorPtr> close() {
    std::vector<CommunicatorPtr> closed;
    Lock lock(device().mutex);
    is_closed_ = true;
    for (auto& [_, communicator] : communicators_) {
      if (!std::exchange(communicator->is_aborted, true)) {
        closed.push_back(communicator);
        if (!settings.abort_marks.empty()) {
          std::ofstream mark(mark_of(*communicator));
        }
      }
    }
    for (auto kernel : Kernels(device().queue.begin(), device().queue.end())) {
      if (kernel->owner == this && kernel->has_started) {
        end_with_garbage(kernel);
      }
    }
    device().changed.notify_all();
    return closed;
  }

  StorePtr store_;
  std::map<int, CommunicatorPtr> communicators_;  // by peer
  std::optional<Operations> batch_;
  std::atomic<uint64_t> collectives_{0};
  bool is_closed_ = false;
};

struct Event {
  Kernels kernels;
};

}  // namespace

PYBIND11_MODULE(fake_nccl_backend, module) {
  namespace py = pybind11;
  using NoGil = py::call_guard<py::gil_scoped_release>;
  watch_operators();

  py::class_<FakeNCCL, c10::intrusive_ptr<FakeNCCL>, Backend>(module, "FakeNCCL").def("get_error", &FakeNCCL::getError, NoGil());
  module.def(
      "create",
      [](StorePtr store, int rank, int size) { return c10::make_intrusive<FakeNCCL>(std::move(store), rank, size); },
      NoGil());
  module.def("configure", [](bool is_nccl2, bool notes_errors, std::string abort_marks) {
    settings.is_nccl2 = is_nccl2;
    settings.notes_errors = notes_errors;
    settings.abort_marks = std::move(abort_marks);
  });
  module.def("make_aborts_hang", [] { settings.abort_hangs = true; });
  module.def("die_in_next_init", [] { settings.dies_in_next_init = true; });
  module.def("synchronize", [] { device().wait_for(device().select([](const Kernel&) { return true; })); });
  module.def("unfinished", [] { return device().select([](const Kernel&) { return true; }).size(); });

  py::class_<Event>(module, "Event")
      .def(py::init([] { return Event{device().select([](const Kernel& kernel) { return kernel.is_in_stream; })}; }))
      .def("synchronize", [](Event& event) { device().wait_for(event.kernels); })
      .def("query", [](Event& event) {
        Lock lock(device().mutex);
        return have_ended(event.kernels);
      });

  py::class_<Graph>(module, "Graph")
      .def(py::init())
      .def("begin", [](Graph& graph) { capturing = &graph; })
      .def("end", [](Graph&) { capturing = nullptr; })
      .def("reset", &Graph::reset)
      .def("replay", [](Graph& graph) {
        for (const auto& launch : graph.launches) {
          auto kernel = enqueue(launch);
          Lock lock(device().mutex);
          kernel->is_in_stream = true;
        }
      });
}
