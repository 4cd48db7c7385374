/* A stand-in for libnvidia-ml and libcuda, showing two RTX 4090s. The macros make it fail in chosen ways. */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#ifndef NVML_INIT
#define NVML_INIT 0
#endif
#ifndef CU_INIT
#define CU_INIT 0
#endif
#ifndef ON_MIG
#define ON_MIG 0
#endif
#ifndef COUNT
#define COUNT 2
#endif
/* The cards from this number on are L4s. */
#ifndef FIRST_L4
#define FIRST_L4 COUNT
#endif
/* A process uses card N while this folder has a file named N. It also makes the cards' UUIDs differ. */
#ifndef FOLDER
#define FOLDER "/nonexistent"
#endif
#define NUMBER(gpu) ((int)(long)(gpu) - 1)

int cuInit(unsigned flags) { return CU_INIT; }
int nvmlInitWithFlags(unsigned flags) { return NVML_INIT; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = COUNT; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) { *gpu = (void *)(index + 1L); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12100; return 0; }
int nvmlDeviceGetNumGpuCores(void *gpu, unsigned *cores) { *cores = 16384; return ON_MIG; }
int nvmlDeviceGetMemoryBusWidth(void *gpu, unsigned *bits) { *bits = 384; return ON_MIG; }
int nvmlDeviceGetMemoryInfo(void *gpu, unsigned long long *total) { *total = 24564ULL << 20; return 0; }

int nvmlDeviceGetName(void *gpu, char *name, unsigned size) {
  snprintf(name, size, NUMBER(gpu) < FIRST_L4 ? "NVIDIA GeForce RTX 4090" : "NVIDIA L4");
  return 0;
}

int nvmlDeviceGetUUID(void *gpu, char *uuid, unsigned size) {
  unsigned long digest = 0;
  for (const char *letter = FOLDER; *letter; letter++) digest = digest * 131 + *letter;
  snprintf(uuid, size, "GPU-%lx-%d", digest, NUMBER(gpu));
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *gpu, unsigned *count, void *processes) {
  const int insufficient_size = 7;
  char path[4096];
  snprintf(path, sizeof path, "%s/%d", FOLDER, NUMBER(gpu));
  *count = access(path, F_OK) == 0;
  return *count && !processes ? insufficient_size : 0;
}

int nvmlDeviceGetCudaComputeCapability(void *gpu, int *major, int *minor) {
  *major = 8;
  *minor = 9;
  return 0;
}

int nvmlDeviceGetMaxClockInfo(void *gpu, unsigned kind, unsigned *mhz) {
  const unsigned graphics_sm_memory_video[] = {3105, 3100, 10501, 2415};
  *mhz = graphics_sm_memory_video[kind];
  return 0;
}
