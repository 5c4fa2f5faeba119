// Queues of asynchronous work that an instruction starts, and that is done only when the program
// insists.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

namespace fmha::emulator {

// PTX's commit groups.
template <class Work>
class GroupQueue {
 public:
  struct Entry {
    Work work;
    int64_t group;
  };

  void push(Work work) { entries_.push_back({std::move(work), committed_}); }
  void commit() { ++committed_; }

  const std::vector<Entry>& entries() const { return entries_; }
  // A mark for all that was pushed so far.
  int64_t pushed() const { return finished_ + entries_.size(); }

  // Leaves the last `running` groups, and what is not committed. `finish` gets a range of entries.
  template <class Finish>
  void wait(int running, Finish finish) {
    finish_until(finished_ + count_before(running), finish);
  }

  template <class Finish>
  void finish_until(int64_t mark, Finish finish) {
    if (mark <= finished_) return;
    const auto end = entries_.begin() + (mark - finished_);
    finish(entries_.begin(), end);
    entries_.erase(entries_.begin(), end);
    finished_ = mark;
  }

  // Visits what `wait` would finish, but keeps it.
  template <class Visit>
  void visit(int running, Visit visit) {
    std::for_each_n(entries_.begin(), count_before(running),
                    [&](Entry& entry) { visit(entry.work); });
  }

 private:
  size_t count_before(int running) const {
    return std::count_if(entries_.begin(), entries_.end(),
                         [&](const Entry& entry) { return entry.group < committed_ - running; });
  }

  std::vector<Entry> entries_;
  int64_t committed_ = 0, finished_ = 0;
};

// One lane's cp.async.
struct SmallCopy {
  uint8_t* target;
  const uint8_t* source;
  uint32_t bytes, source_bytes;
};

// A bulk copy out of shared memory, which reads and writes at different times.
struct BulkStore {
  const uint8_t* source;
  size_t bytes;
  std::function<void(const uint8_t*)> write;
  std::vector<uint8_t> staged;  // Empty until the source is read.
};

// One warp's share of a wgmma.
struct Product {
  const struct ProductForm* form;
  uint64_t left_descriptor, right_descriptor;
  bool keeps_sums;
};

}  // namespace fmha::emulator
