// What the stand-in has seen. docs/stand-in.md gives each counter's meaning.
#pragma once

#include <atomic>
#include <cstdint>

// One record of the file that CUDA_STANDIN_COUNTERS names. The file carries the names, so readers need no list.
struct Counter {
  char name[56];
  std::atomic<int64_t> value;

  void add(int64_t amount = 1) { value += amount; }
  void raise_to(int64_t least);
};

struct Counters {
  Counter launches{"launches"};
  Counter captures{"captures"};
  Counter replays{"replays"};
  Counter collectives{"collectives"};
  Counter pinned_copies{"pinned_copies"};
  Counter pageable_copies{"pageable_copies"};
  Counter most_queued_copies{"most_queued_copies"};
  Counter syncs{"syncs"};
  Counter module_loads{"module_loads"};
  Counter violations{"violations"};
  Counter registered_host_bytes{"registered_host_bytes"};
  Counter peak_device_bytes{"peak_device_bytes"};
  Counter failed_allocations{"failed_allocations"};
  // Written from outside, to take memory away from a process that is running.
  Counter taken_device_bytes{"taken_device_bytes"};
};

// Shared by every process that names the same file. With no file, they are this process's own.
Counters& counters();
