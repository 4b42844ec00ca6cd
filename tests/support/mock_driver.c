// Stands in for libcuda under the real cuda-bindings, and prints the calls that it gets.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

static __thread intptr_t contexts[8];
static __thread int depth;

static int init(unsigned flags) { return 0; }
static int version(int* out) { return *out = 13000, 0; }
static int device_get(int* device, int ordinal) { return *device = ordinal, 0; }
static int retain(intptr_t* context, int device) { return *context = 100 + device, 0; }
int cuCtxPushCurrent_v2(intptr_t context) { return contexts[++depth] = context, 0; }
int cuCtxPopCurrent_v2(intptr_t* context) { return *context = contexts[depth--], 0; }

static int load(intptr_t* module, const char* image) {
  printf("load %.3s context=%ld\n", image + 1, contexts[depth]);
  return *module = 7, 0;
}

static int function(intptr_t* out, intptr_t module, const char* name) {
  return *out = 8, module == 7 && !strncmp(name, "kernel_", 7) ? 0 : 500;
}

int cuLaunchKernel(intptr_t f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                  unsigned shared, intptr_t stream, int64_t** parameters, void** extra) {
  printf("launch grid=%u,%u,%u block=%u,%u,%u shared=%u stream=%ld context=%ld depth=%d words=%ld,%ld,%ld,%ld\n", gx, gy,
         gz, bx, by, bz, shared, stream, contexts[depth], depth, parameters[0][0], parameters[0][1], parameters[0][2],
         parameters[0][3]);
  fflush(stdout);
  return f == 8 && !extra && stream != 666 ? 0 : 1;
}

int cuGetProcAddress_v2(const char* name, void** out, int release, uint64_t flags, int* status) {
  static const struct {
    const char* name;
    void* function;
  } known[] = {{"cuInit", init},
               {"cuDriverGetVersion", version},
               {"cuDeviceGet", device_get},
               {"cuCtxPushCurrent", cuCtxPushCurrent_v2},
               {"cuCtxPopCurrent", cuCtxPopCurrent_v2},
               {"cuDevicePrimaryCtxRetain", retain},
               {"cuModuleLoadData", load},
               {"cuModuleGetFunction", function}};
  *out = NULL;
  for (size_t i = 0; i < sizeof known / sizeof *known; ++i) {
    if (!strcmp(name, known[i].name)) *out = known[i].function;
  }
  return 0;
}
