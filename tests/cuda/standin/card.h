// The GPU that is described, as the CUDA_STANDIN_* variables set it. By default, one H100.
#pragma once

#include <cuda.h>

#include <cstdint>

constexpr int64_t MIB = 1 << 20;
constexpr int64_t CONTEXT_BYTES = 520 * MIB;  // what the driver keeps of a card, before any allocation

struct Card {
  int visible_gpus;
  int driver_version;  // 1000 * major + 10 * minor of the newest CUDA that the driver runs
  int capability;      // 10 * major + minor
  int multiprocessors;
  int64_t memory_bytes;
  int64_t taken_bytes;       // by another program, from the start
  int64_t crowded_at_bytes;  // when a process would hold more, another program takes all that is left
  int64_t pinnable_bytes;    // what cudaHostRegister grants to one process

  // The runtime's cudaDeviceAttr has the same numbers as the driver's enum.
  int attribute(CUdevice_attribute which) const;
};

const Card& card();
