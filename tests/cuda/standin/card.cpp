#include "card.h"

#include <cstdlib>

static int64_t setting(const char* variable, int64_t otherwise) {
  const char* text = getenv(variable);
  return text ? atoll(text) : otherwise;
}

static Card read_card() {
  constexpr int64_t NO_LIMIT_MIB = INT64_MAX / MIB;
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  bool hidden = visible && (visible[0] == '\0' || visible[0] == '-');
  Card card;
  card.visible_gpus = hidden ? 0 : setting("CUDA_STANDIN_GPUS", 1);
  card.driver_version = setting("CUDA_STANDIN_DRIVER", CUDA_VERSION);
  card.capability = setting("CUDA_STANDIN_CAPABILITY", 90);
  card.multiprocessors = setting("CUDA_STANDIN_MULTIPROCESSORS", 132);
  card.memory_bytes = setting("CUDA_STANDIN_MEMORY_MIB", 81079) * MIB;
  card.taken_bytes = setting("CUDA_STANDIN_TAKEN_MIB", 0) * MIB;
  card.crowded_at_bytes = setting("CUDA_STANDIN_CROWDED_AT_MIB", NO_LIMIT_MIB) * MIB;
  card.pinnable_bytes = setting("CUDA_STANDIN_PINNABLE_MIB", NO_LIMIT_MIB) * MIB;
  return card;
}

const Card& card() {
  static const Card described = read_card();
  return described;
}

int Card::attribute(CUdevice_attribute which) const {
  bool is_data_center = capability == 80 || capability == 90 || capability == 100;
  int shared_kib = !is_data_center ? 100 : capability == 80 ? 164 : 228;
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return capability % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return multiprocessors;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return is_data_center ? 2048 : 1536;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return is_data_center ? 32 : 16;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return (shared_kib - 1) << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return shared_kib << 10;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 * MIB;
    default: return 1;  // the rest are features, which it has, and clock rates, which nothing here uses
  }
}
