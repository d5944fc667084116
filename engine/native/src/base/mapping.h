// Memory straight from the operating system: zeroed, resident only once touched, and returned when dropped.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <utility>

#include "base/common.h"

namespace peerd {

template <typename T>
class Mapping {
 public:
  explicit Mapping(Index count) : bytes_(std::max<Index>(count, 1) * sizeof(T)) {
    void* start = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<T*>(start);
  }
  Mapping(Mapping&& other) noexcept : bytes_(other.bytes_), data_(std::exchange(other.data_, nullptr)) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    std::swap(data_, other.data_);
    return *this;
  }
  ~Mapping() {
    if (data_) munmap(data_, bytes_);
  }

  T* data() const { return data_; }

  // For memory that will all be touched: it then takes far fewer page faults.
  void prefer_huge_pages() {
#ifdef MADV_HUGEPAGE
    madvise(data_, bytes_, MADV_HUGEPAGE);
#endif
  }

  // For memory that will stay untouched, which a neighbour's huge page would make resident.
  void avoid_huge_pages() {
#ifdef MADV_NOHUGEPAGE
    madvise(data_, bytes_, MADV_NOHUGEPAGE);
#endif
  }

 private:
  std::size_t bytes_;
  T* data_;
};

// The same stretch of each of a sequence's pages, which hold kPagePositions positions each.
struct Pages {
  const Mapping<std::byte>* mappings;
  Index offset;

  std::byte* operator[](Index page) const { return mappings[page].data() + offset; }
};

}  // namespace peerd
