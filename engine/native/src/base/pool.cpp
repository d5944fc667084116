#include "base/pool.h"

#include <cfenv>
#include <chrono>

namespace peerd {
namespace {

// Longer than the gaps between the phases of a decoding pass, and far shorter than a time slice.
constexpr std::chrono::microseconds kLongestSpin{60};
constexpr Index kMostThreads = 1024;

// Of each expected stream. Together they stay well within a core's second-level cache.
constexpr Index kMostFetchedBytes = 32 << 10;
constexpr Index kLinesPerTurn = 4;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

Index require_threads(Index threads) {
  require(0 < threads && threads <= kMostThreads, "threads must be between 1 and 1024");
  return threads;
}

}  // namespace

Pool::Pool(Index threads) : shares_(require_threads(threads)) {
  try {
    for (Index thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

void Pool::stop() {
  stopping_ = true;
  wake(started_);
  for (std::thread& worker : workers_) worker.join();
}

void Pool::wake(std::condition_variable& sleepers) {
  // A thread between testing its condition and sleeping holds the mutex, and would miss the notice.
  { std::lock_guard lock(mutex_); }
  sleepers.notify_all();
}

template <typename Condition>
void Pool::spin_briefly_until(Index thread, const Condition& condition) {
  if (condition()) return;
  Share& share = shares_[thread];
  if (share.fetching != share.expected) share.fetched = 0;
  share.fetching = share.expected;
  const Index stride = share.expected_stride;
  const auto deadline = std::chrono::steady_clock::now() + kLongestSpin;
  while (share.fetching && share.fetched < kMostFetchedBytes && !condition()) {
    for (Index line = 0; line < kLinesPerTurn; ++line, share.fetched += kLineBytes) {
      for (Index stream = 0; stream < kPanelTiles; ++stream) {
        __builtin_prefetch(share.fetching + stream * stride + share.fetched, 0, 2);
      }
    }
  }
  while (!condition() && std::chrono::steady_clock::now() < deadline) {
    // A worker offers its core to any other peer's thread. The caller, whom all wait for, keeps its own.
    thread == 0 ? relax() : std::this_thread::yield();
  }
}

void Pool::run(Index count, const void* task, Invoke invoke) {
  if (count == 1 || workers_.empty()) {
    for (Index index = 0; index < count; ++index) invoke(task, index, 0);
    return;
  }
  task_ = task;
  invoke_ = invoke;
  unfinished_.store(count, std::memory_order_relaxed);
  for (Index thread = 0; thread < threads(); ++thread) {
    const std::uint64_t first = first_task(count, thread), end = first_task(count, thread + 1);
    shares_[thread].range.store(end << 32 | first, std::memory_order_release);
  }
  ++phase_;
  if (workers_asleep_ > 0) wake(started_);
  drain(0);

  const auto finished = [&] { return unfinished_ == 0; };
  spin_briefly_until(0, finished);
  if (finished()) return;
  // The last task's worker may have lost its core. Sleeping offers it this one.
  std::unique_lock lock(mutex_);
  caller_asleep_ = true;
  finished_.wait(lock, finished);
  caller_asleep_ = false;
}

void Pool::drain(Index thread) {
  Index done = 0;
  for (Index offset = 0; offset < threads(); ++offset) {
    std::atomic<std::uint64_t>& share = shares_[(thread + offset) % threads()].range;
    for (std::uint64_t range = share; std::uint32_t(range) < range >> 32;) {
      if (!share.compare_exchange_weak(range, range + 1)) continue;
      invoke_(task_, std::uint32_t(range), thread);
      ++done;
      range = share;
    }
  }
  if (done > 0 && (unfinished_ -= done) == 0 && caller_asleep_) wake(finished_);
}

void Pool::serve(Index thread) {
  std::fesetenv(FE_DFL_ENV);  // threads inherit their creator's rounding and flushing
  std::uint64_t seen = 0;
  const auto called = [&] { return phase_ != seen || stopping_; };
  while (!stopping_) {
    spin_briefly_until(thread, [&] { return called() || !busy_; });
    if (!called()) {
      std::unique_lock lock(mutex_);
      ++workers_asleep_;
      started_.wait(lock, called);
      --workers_asleep_;
    }
    seen = phase_;
    drain(thread);
  }
}

}  // namespace peerd
