// A thread pool that is polite to other processes on the same cores.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "base/common.h"

namespace peerd {

class Pool {
 public:
  // The caller of `run` counts as one of the threads.
  explicit Pool(Index threads);
  ~Pool() { stop(); }

  Index threads() const { return shares_.size(); }

  // While one of these exists, idle workers spin briefly for the next phase. Otherwise they sleep at once.
  class Busy {
   public:
    explicit Busy(Pool& pool) : pool_(pool) { pool_.busy_ = true; }
    ~Busy() { pool_.busy_ = false; }

   private:
    Pool& pool_;
  };

  // Where a thread starts, in a phase of `count` tasks.
  Index first_task(Index count, Index thread) const { return divide_up(count * thread, threads()); }

  // Names memory that `thread` reads soon, as kPanelTiles streams. It fetches that instead of just spinning.
  void expect(Index thread, const std::byte* start, Index stride) {
    shares_[thread].expected_stride.store(stride, std::memory_order_relaxed);
    shares_[thread].expected.store(start, std::memory_order_relaxed);
  }

  // One phase: calls `task(index, thread)` for each index below `count`. Tasks must not throw.
  // It returns when the tasks are done, and never waits for a worker that has not claimed one.
  template <typename Task>
  void run(Index count, const Task& task) {
    run(count, &task, [](const void* erased, Index index, Index thread) {
      (*static_cast<const Task*>(erased))(index, thread);
    });
  }

  // A phase that calls `task(item, thread)` for each item, `share` of them to a task.
  template <typename Task>
  void run(Range items, Index share, const Task& task) {
    run(divide_up(items.end - items.first, share), [&](Index index, Index thread) {
      const Index first = items.first + index * share;
      for (Index item = first; item < std::min(items.end, first + share); ++item) task(item, thread);
    });
  }

 private:
  using Invoke = void (*)(const void* task, Index index, Index thread);

  // What is unclaimed of one thread's consecutive tasks: the end in the high half, the next in the low.
  // Consecutive tasks read consecutive memory. A thread that runs out claims from the others.
  struct alignas(128) Share {
    std::atomic<std::uint64_t> range{0};
    // Only ever prefetched, so a stale or mismatched pair does no harm.
    std::atomic<const std::byte*> expected{nullptr};
    std::atomic<Index> expected_stride{0};
    // The thread's own record of how far it got.
    alignas(128) const std::byte* fetching = nullptr;
    Index fetched = 0;
  };

  void run(Index count, const void* task, Invoke invoke);
  template <typename Condition>
  void spin_briefly_until(Index thread, const Condition& condition);
  void drain(Index thread);
  void serve(Index thread);
  void wake(std::condition_variable& sleepers);
  void stop();

  std::vector<Share> shares_;
  // Read only after claiming a task, when the phase cannot end.
  const void* task_ = nullptr;
  Invoke invoke_ = nullptr;
  alignas(128) std::atomic<Index> unfinished_{0};
  alignas(128) std::atomic<std::uint64_t> phase_{0};
  std::atomic<bool> busy_{false}, stopping_{false}, caller_asleep_{false};
  std::atomic<Index> workers_asleep_{0};
  std::mutex mutex_;
  std::condition_variable started_, finished_;
  std::vector<std::thread> workers_;
};

}  // namespace peerd
