#include "counters.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

void Counter::raise_to(int64_t least) {
  int64_t seen = value;
  while (seen < least && !value.compare_exchange_weak(seen, least)) {
  }
}

static void require(bool succeeded, const char* path) {
  if (!succeeded) {
    perror(path);
    abort();
  }
}

static Counters* open_counters() {
  auto* zeros = new Counters;
  const char* path = getenv("CUDA_STANDIN_COUNTERS");
  if (!path) return zeros;

  int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  require(file >= 0, path);
  flock(file, LOCK_EX);  // ranks start together, and only the first may write the zeros
  if (lseek(file, 0, SEEK_END) == 0) require(write(file, zeros, sizeof *zeros) == sizeof *zeros, path);
  flock(file, LOCK_UN);
  void* shared = mmap(nullptr, sizeof *zeros, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  require(shared != MAP_FAILED, path);
  close(file);
  delete zeros;
  return static_cast<Counters*>(shared);
}

Counters& counters() {
  static Counters* opened = open_counters();
  return *opened;
}
