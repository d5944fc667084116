#include "ops/cache.h"

namespace peerd {
namespace {

Index pages_for(Index length) { return divide_up(length, kPagePositions); }

void grow(std::vector<Mapping<std::byte>>& pages, Index count, Index bytes) {
  while (bytes && Index(pages.size()) < count) pages.emplace_back(bytes).prefer_huge_pages();
}

void shrink(std::vector<Mapping<std::byte>>& pages, Index count) {
  while (Index(pages.size()) > count) pages.pop_back();
}

Mapping<std::byte> zeroed(Index bytes) {
  Mapping<std::byte> memory(bytes);
  memory.prefer_huge_pages();
  return memory;
}

}  // namespace

Cache::Cache(Range blocks, Index first_part, const std::vector<StateNeeds>& parts, Forgetting forgetting,
             const Adapter* adapter)
    : blocks_(blocks), first_part_(first_part), forgetting_(forgetting), adapter_(adapter) {
  for (const StateNeeds& part : parts) {
    const bool windowed = part.window <= forgetting.window;
    Index& page_bytes = windowed ? windowed_page_bytes_ : page_bytes_;
    places_.push_back({windowed, page_bytes, recurrent_bytes_});
    page_bytes += part.position_bytes * kPagePositions;
    recurrent_bytes_ += part.recurrent_bytes;
  }
  recurrent_ = zeroed(recurrent_bytes_);
}

Pages Cache::state(Index part) const {
  const Place& place = places_[part - first_part_];
  return {(place.windowed ? windowed_pages_ : pages_).data(), place.position_offset};
}

float* Cache::recurrent(Index part) const {
  return reinterpret_cast<float*>(recurrent_.data() + places_[part - first_part_].recurrent_offset);
}

Range Cache::settling(Range positions) const {
  return {positions.first == step_start_ ? settled_before_step_ : std::min(settled_, positions.first),
          std::min(settled_, positions.end)};
}

Range Cache::window_before(Index position) const {
  return {std::max<Index>(0, position - forgetting_.window) / kPagePositions, pages_for(position)};
}

bool Cache::continues_at(Index position) const {
  if (position < settled_ || position > length_) return false;
  const Range pages = window_before(position);
  for (Index page = pages.first; windowed_page_bytes_ && page < pages.end; ++page) {
    if (forgotten_[page]) return false;
  }
  return true;
}

void Cache::reserve(Range step) {
  const Index count = pages_for(step.end);
  grow(pages_, count, page_bytes_);
  if (!windowed_page_bytes_) return;
  forgotten_.resize(std::max<Index>(forgotten_.size(), count));
  grow(windowed_pages_, count, windowed_page_bytes_);
  if (count > pages_for(step.first)) forget_pages(step);
}

// The oldest go first, and no more than must, since a cache can go back as far as its pages reach.
void Cache::forget_pages(Range step) {
  const Index own = pages_for(step.first);
  Index held = pages_for(step.end) - std::count(forgotten_.begin(), forgotten_.begin() + own, true);
  for (Index page = 0; page < window_before(step.first).first && held > forgetting_.pages; ++page) {
    const auto needs_it = [&](const Snapshot& snapshot) {
      const Range pages = window_before(snapshot.length);
      return pages.first <= page && page < pages.end;
    };
    if (forgotten_[page] || std::any_of(snapshots_.begin(), snapshots_.end(), needs_it)) continue;
    windowed_pages_[page] = Memory(windowed_page_bytes_);
    windowed_pages_[page].avoid_huge_pages();
    forgotten_[page] = true;
    --held;
  }
}

void Cache::begin(Range step) {
  drop_snapshots_past(step.first);
  resize(step.end);
  if (windowed_page_bytes_) std::fill(forgotten_.begin() + pages_for(step.first), forgotten_.end(), false);
  if (!recurrent_bytes_ || step.first == step.end) return;
  step_start_ = step.first;
  settled_before_step_ = std::exchange(settled_, std::max(step.first, step.end - kUnsettledPositions));
}

void Cache::truncate(Index length) {
  length = std::min(length, length_);
  if (!continues_at(length)) {
    const Snapshot* snapshot = snapshot_within(length);
    restore(snapshot);
    length = snapshot ? snapshot->length : 0;
  }
  drop_snapshots_past(length);
  resize(length);
}

void Cache::copy_prefix(const Cache& source, Index length) {
  require(&source != this, "a cache cannot be copied to itself");
  require(source.blocks_.first == blocks_.first && source.blocks_.end == blocks_.end,
          "the two caches are for different blocks");
  require(source.adapter_ == adapter_, "the two caches are for different adapters");
  require(source.forgetting_.window == forgetting_.window, "the two caches have different windows");
  require(0 <= length && length <= source.length_, "the prefix is longer than its source, or negative");
  const bool direct = source.continues_at(length);
  const Snapshot* snapshot = source.snapshot_within(length);
  if (!direct) length = snapshot ? snapshot->length : 0;

  // All that can run out of memory comes while it is empty.
  truncate(0);
  const Index count = pages_for(length);
  grow(pages_, count, page_bytes_);
  grow(windowed_pages_, count, windowed_page_bytes_);
  forgotten_.assign(source.forgotten_.begin(), source.forgotten_.begin() + windowed_pages_.size());
  snapshots_ = source.snapshots_;
  drop_snapshots_past(length);

  length_ = length;
  for (std::size_t page = 0; page < windowed_pages_.size(); ++page) {
    if (forgotten_[page]) windowed_pages_[page].avoid_huge_pages();
  }
  for (std::size_t page = 0; page < pages_.size(); ++page) {
    std::copy_n(source.pages_[page].data(), page_bytes_, pages_[page].data());
  }
  for (std::size_t page = 0; page < windowed_pages_.size(); ++page) {
    if (forgotten_[page]) continue;
    std::copy_n(source.windowed_pages_[page].data(), windowed_page_bytes_, windowed_pages_[page].data());
  }
  if (direct) {
    std::copy_n(source.recurrent_.data(), recurrent_bytes_, recurrent_.data());
    settled_ = source.settled_;
  } else if (snapshot) {
    restore(snapshot);
  }
}

void Cache::keep_snapshots(const std::vector<Index>& lengths) {
  const auto wanted = [&](Index length) { return std::count(lengths.begin(), lengths.end(), length) > 0; };
  const auto unwanted = [&](const Snapshot& snapshot) { return !wanted(snapshot.length); };
  snapshots_.erase(std::remove_if(snapshots_.begin(), snapshots_.end(), unwanted), snapshots_.end());
  if (!wanted(length_) || (!snapshots_.empty() && snapshots_.back().length == length_)) return;
  const auto copy = std::make_shared<Memory>(zeroed(recurrent_bytes_));
  std::copy_n(recurrent_.data(), recurrent_bytes_, copy->data());
  snapshots_.push_back({length_, settled_, copy});
}

const Cache::Snapshot* Cache::snapshot_within(Index length) const {
  const auto fits = [&](const Snapshot& snapshot) { return snapshot.length <= length; };
  const auto found = std::find_if(snapshots_.rbegin(), snapshots_.rend(), fits);
  return found == snapshots_.rend() ? nullptr : &*found;
}

void Cache::restore(const Snapshot* snapshot) {
  if (snapshot) {
    std::copy_n(snapshot->recurrent->data(), recurrent_bytes_, recurrent_.data());
  } else {
    recurrent_ = zeroed(recurrent_bytes_);
  }
  settled_ = snapshot ? snapshot->settled : 0;
}

void Cache::drop_snapshots_past(Index length) {
  while (!snapshots_.empty() && snapshots_.back().length > length) snapshots_.pop_back();
}

void Cache::resize(Index length) {
  shrink(pages_, pages_for(length));
  shrink(windowed_pages_, pages_for(length));
  forgotten_.resize(windowed_pages_.size());
  length_ = length;
}

}  // namespace peerd
